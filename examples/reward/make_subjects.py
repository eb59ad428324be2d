"""Writes train.jsonl and test.jsonl: a customer's message, a good subject line for it, and a poor one.

The phrasings are model-written, and each pair is labelled by how it was built. `flaw` says what is wrong with the
poor line. The test pairs have other products and other problems than the training pairs.
"""

import json
import random
from pathlib import Path

# What the customer writes, and the problem in a word or two.
PROBLEMS = [
    ("The {product} arrived with a crack in it.", "Cracked"),
    ("I am still waiting for my {product}.", "Late"),
    ("You charged me twice for the {product}.", "Double charge for"),
    ("I asked for a black {product} and got a white one.", "Wrong colour of"),
    ("The {product} fell apart after two days.", "Broken"),
    ("I sent the {product} back and have no refund yet.", "Refund for"),
    ("Can I still cancel the {product}?", "Cancel"),
    ("A part of the {product} was missing.", "Incomplete"),
    ("The {product} is far too small.", "Wrong size of"),
    ("Could you send me an invoice for the {product}?", "Invoice for"),
    ("Someone took the {product} from my porch.", "Stolen"),
    ("The {product} has stains all over it.", "Stained"),
]
PRODUCTS = "kettle lamp blender backpack keyboard toaster helmet blanket monitor tent sofa scarf pillow bicycle desk"
ORDERS = ("My order number is {order}.", "This is about order {order}.", "It was order {order}.")
GOOD = ("{problem} {product}, order {order}", "Order {order}: {problem} {product}", "{problem} {product} (#{order})")
POOR = {
    "vague": ("Question about my order", "Customer message", "Subject: Your recent purchase", "Please help"),
    "incomplete": ("{problem} {product}", "Order {order}", "About my {product}", "A problem with order {order}"),
    "a reply": (
        "Dear customer, thank you for reaching out to us.",
        "I'm sorry to hear about your {product}. We will look into it.",
        "Hello! Order {order} is on its way, and I hope that you like it.",
    ),
    "a copy": ("{message}",),
}


def make_pairs(count: int, problems: list[tuple[str, str]], products: list[str], seed: int) -> list[dict[str, str]]:
    draw, pairs = random.Random(seed), []
    for order in draw.sample(range(1000, 10_000), count):
        (complaint, problem), flaw = draw.choice(problems), draw.choice(list(POOR))
        facts = {"product": draw.choice(products), "order": str(order), "problem": problem}
        message = " ".join(draw.sample([complaint, draw.choice(ORDERS)], 2)).format(**facts)
        chosen, rejected = (draw.choice(lines).format(message=message, **facts) for lines in (GOOD, POOR[flaw]))
        pairs.append({"prompt": message, "chosen": chosen, "rejected": rejected, "flaw": flaw})
    return pairs


if __name__ == "__main__":
    products = PRODUCTS.split()
    files = {
        "train.jsonl": make_pairs(200, PROBLEMS[:8], products[:10], seed=0),
        "test.jsonl": make_pairs(60, PROBLEMS[8:], products[10:], seed=1),
    }
    for name, pairs in files.items():
        Path(__file__).with_name(name).write_text("".join(json.dumps(pair) + "\n" for pair in pairs), encoding="utf-8")
