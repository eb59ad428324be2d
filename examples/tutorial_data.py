"""Writes the tutorials' data into a new folder: `python -m tuneyard.examples.tutorial_data FOLDER`.

Every row is synthetic, and made from model-written phrasings.
"""

import argparse
import csv
import json
import random
from pathlib import Path
from typing import Any

from .grpo.make_messages import make_messages
from .sft.make_tickets import GREETINGS, PHRASINGS, SLOTS, make_tickets

SEED = 11
# The first week has few rows of this team, so that the first tutorial has a weak class to find.
RARE_TEAM, RARE_ROWS = "returns", 3
ROUTING_PROMPT = "Route the message to one team: billing, shipping, returns, account or product."

TOOLS = {
    "track_order": ("Find a parcel.", "order"),
    "cancel_order": ("Cancel an order.", "order"),
    "check_stock": ("Look up a product.", "item"),
}
REQUESTS: dict[str | None, list[str]] = {
    "track_order": [
        "where is order {order}?",
        "order {order} still hasn't arrived.",
        "has order {order} shipped yet?",
        "when will I get order {order}?",
        "can you track {order} for me?",
    ],
    "cancel_order": [
        "please cancel order {order}.",
        "I don't want order {order} any more.",
        "stop order {order}, it was a mistake.",
        "can I still cancel {order}?",
        "I changed my mind about order {order}.",
    ],
    "check_stock": [
        "is the {item} in stock?",
        "do you still have the {item}?",
        "can I buy the {item} today?",
        "is the {item} sold out?",
        "how many of the {item} are left?",
    ],
    None: [
        "where is my {item}?",
        "please cancel the {item} that I ordered.",
        "my {item} still hasn't arrived.",
        "I don't want the {item} any more.",
    ],
}


def write_tutorial_data(folder: Path) -> None:
    tickets = [(row["prompt"], json.loads(row["completion"])["team"]) for row in make_tickets()]
    by_team = {team: [ticket for ticket in tickets if ticket[1] == team] for team in PHRASINGS}

    def take(start: int, end: int) -> list[tuple[str, str]]:
        """These rows of each team, in the order of the shuffled list."""
        chosen = {ticket for own in by_team.values() for ticket in own[start:end]}
        return [ticket for ticket in tickets if ticket in chosen]

    checked, validation, train = take(0, 12), take(12, 16), take(16, 64)
    late = by_team[RARE_TEAM][16 + RARE_ROWS : 64]
    write_tickets(folder / "checked.csv", checked)
    write_tickets(folder / "tickets" / "week1.csv", [ticket for ticket in train if ticket not in late])
    write_tickets(folder / "week2.csv", late)
    for name, rows in {"train": train, "validation": validation, "test": checked}.items():
        write_rows(folder / "openai" / f"{name}.jsonl", [as_openai_row(*ticket) for ticket in rows])
    write_rows(folder / "calls.jsonl", make_calls(200))
    write_rows(folder / "messages.jsonl", make_messages())


def as_openai_row(message: str, team: str) -> dict[str, Any]:
    turns = {"system": ROUTING_PROMPT, "user": message, "assistant": team}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


def make_calls(count: int) -> list[dict[str, Any]]:
    """Requests with the tool call that answers each. Without an order number, the answer is a question."""
    rng, tools = random.Random(SEED), [tool_schema(name, *details) for name, details in TOOLS.items()]
    by_message: dict[str, dict[str, Any]] = {}
    while len(by_message) < count:
        tool = list(REQUESTS)[len(by_message) % len(REQUESTS)]
        values = {"order": str(rng.randrange(1000, 10_000)), "item": rng.choice(SLOTS["item"])}
        message = rng.choice(["", "", *GREETINGS[:3]]) + rng.choice(REQUESTS[tool]).format(**values)
        message = message[0].upper() + message[1:]
        answer: dict[str, Any] = {"content": "What is your order number?"}
        if tool:
            argument = TOOLS[tool][1]
            call = {"name": tool, "arguments": {argument: values[argument]}}
            answer = {"tool_calls": [{"type": "function", "function": call}]}
        turns = [{"role": "user", "content": message}, {"role": "assistant"} | answer]
        by_message[message] = {"messages": turns, "tools": tools}
    return list(by_message.values())


def tool_schema(name: str, description: str, argument: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def write_tickets(file: Path, tickets: list[tuple[str, str]]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([("Message", "Team"), *tickets])


def write_rows(file: Path, rows: list[dict[str, Any]]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Write the tutorials' synthetic data.")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a folder that does not exist yet")
    folder = parser.parse_args(arguments).folder
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        parser.error(f"{folder}: {error.strerror}. Name a new folder.")
    write_tutorial_data(folder)
    print(f"Wrote the tutorials' data to {folder}.")


if __name__ == "__main__":
    main()
