"""Writes questions.jsonl: everyday questions, without answers."""

import json
import random
from pathlib import Path

THINGS = (
    "compass thermometer ladder passport telescope umbrella battery dictionary helmet kettle lighthouse magnet map "
    "microscope parachute pillow printer radiator router saddle scale sieve stapler stethoscope tent tractor "
    "wallet wheelbarrow whistle anchor bridge calendar candle chimney dam envelope fence filter fuse greenhouse "
    "hammer keyboard lock mirror needle oven paddle rake satellite screwdriver shovel sponge suitcase toaster "
    "torch turbine vaccine violin windmill wrench"
)
QUESTIONS = ("What is {}?", "What is {} for?", "Why would I need {}?", "Tell me about {}.", "How does {} work?")


def make_questions() -> list[dict[str, str]]:
    """Questions about one thing are a group, so the test asks about things that training never saw."""
    rows = [
        {"prompt": question.format(f"{'an' if thing[0] in 'aeiou' else 'a'} {thing}"), "thing": thing}
        for thing in THINGS.split()
        for question in random.Random(thing).sample(QUESTIONS, 3)
    ]
    return random.Random(0).sample(rows, len(rows))


if __name__ == "__main__":
    lines = "".join(json.dumps(row) + "\n" for row in make_questions())
    Path(__file__).with_name("questions.jsonl").write_text(lines, encoding="utf-8")
