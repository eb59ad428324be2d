"""Rows of random words, for the checks and for benchmarks that lack their data."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

Values = dict[str, Any]
Lengths = tuple[int, int]  # the fewest words, and the most
WORDS = """the my a your card parcel order refund account price week still again never late wrong new old small blue
arrived charged missing changed broken asked said want need can please help why when where and but so to for"""


def text(rng: random.Random, fewest: int, most: int) -> str:
    """A token a word, for most tokenizers."""
    return " ".join(rng.choices(WORDS.split(), k=rng.randint(fewest, most)))


def made(folder: Path, count: int, rows: Callable[[random.Random], list[Values]], seed: int = 0) -> str:
    rng = random.Random(seed)
    lines = [json.dumps(row) + "\n" for _ in range(count) for row in rows(rng)]
    (folder / "made.jsonl").write_text("".join(lines), encoding="utf-8")
    return str(folder / "made.jsonl")


def answered(prompt: Lengths, answer: Lengths) -> Callable[[random.Random], list[Values]]:
    return lambda rng: [{"prompt": text(rng, *prompt), "completion": text(rng, *answer)}]


def preferred(prompt: Lengths, answer: Lengths) -> Callable[[random.Random], list[Values]]:
    return lambda rng: [{"prompt": text(rng, *prompt), "chosen": text(rng, *answer), "rejected": text(rng, *answer)}]


def system_prompt(words: int) -> str:
    return text(random.Random(0), words, words)
