"""The example's rewards. Each gets the model's answer, the reference (there is none here) and the row's columns."""

from typing import Any


def names_the_facts(prediction: str, reference: str, row: dict[str, Any]) -> float:
    """Half a point for the product, and half for the order number."""
    return sum(row[column] in prediction.lower() for column in ("product", "order")) / 2


def is_short(prediction: str, reference: str) -> float:
    """1 for one line of three to eight words, and less for each further word."""
    words = len(prediction.split())
    return 0.0 if words < 3 or "\n" in prediction.strip() else max(0.0, min(1.0, 1 - (words - 8) / 12))
