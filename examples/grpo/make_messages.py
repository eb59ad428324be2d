"""Writes messages.jsonl: made-up customer messages, each with its order number and product. There are no answers."""

import json
import random
from pathlib import Path

PRODUCTS = (
    "kettle lamp blender backpack keyboard toaster helmet blanket monitor tent printer jacket camera mirror heater "
    "guitar suitcase drill mattress watch"
)
PROBLEMS = (
    "The {product} arrived with a crack in it.",
    "I am still waiting for my {product}, and the tracking page has not changed for a week.",
    "You charged me twice for the {product}.",
    "I asked for a black {product} and got a white one.",
    "The {product} fell apart after two days.",
    "I sent the {product} back last month, and I have no refund yet.",
    "Can I still cancel the {product}? I bought it by mistake.",
    "A part of the {product} was missing from the box.",
)
ORDERS = ("My order number is {order}.", "This is about order {order}.", "It was order {order}.")
OPENINGS = ("", "Hello.", "Hi there,", "Good morning.")
CLOSINGS = ("", "Thanks.", "Please help.", "What can you do?")


def make_messages(count: int = 240) -> list[dict[str, str]]:
    draw, rows = random.Random(0), []
    for order in draw.sample(range(1000, 10_000), count):
        facts = {"product": draw.choice(PRODUCTS.split()), "order": str(order)}
        middle = draw.sample([draw.choice(PROBLEMS), draw.choice(ORDERS)], 2)
        message = " ".join([draw.choice(OPENINGS), *middle, draw.choice(CLOSINGS)]).strip().format(**facts)
        rows.append({"prompt": message} | facts)
    return rows


if __name__ == "__main__":
    lines = "".join(json.dumps(row) + "\n" for row in make_messages())
    Path(__file__).with_name("messages.jsonl").write_text(lines, encoding="utf-8")
