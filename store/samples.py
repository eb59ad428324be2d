"""The rows that models are scored on."""

import json
from dataclasses import dataclass, field
from typing import Any

from .prepared import PreparedRows


@dataclass(frozen=True)
class SampleRow:
    content: dict[str, Any]  # as the method read it
    group: str = ""  # the hash that decided its split
    slices: dict[str, str] = field(default_factory=dict)  # its value in each column of `evaluate.slices`


def read_sample(rows: PreparedRows, count: int) -> list[SampleRow]:
    """The test rows that are scored. A score's `index` is its row's place in this list."""
    return list(map(sample_row, rows.held_out(count)))


def sample_row(row: dict[str, Any]) -> SampleRow:
    """From a row of a held-out split's table."""
    return SampleRow(json.loads(row["row"]), f"{row['group']:016x}", json.loads(row["slices"] or "{}"))
