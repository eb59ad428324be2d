"""Turns the encoded training rows into one epoch of their mixture, and sums up what each source gives to it."""

import hashlib
from array import array
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..recipes import Recipe
from ..store.records import SourceSummary
from .mixture import mixture_warnings, times_in_an_epoch
from .splits import TEST, VALIDATION
from .staging import Stage


@dataclass
class EncodedRows:
    """Three numbers for each row of the training table."""

    indexes: "array[int]" = field(default_factory=lambda: array("q"))
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    trained_tokens: "array[int]" = field(default_factory=lambda: array("i"))


@dataclass(frozen=True)
class Epoch:
    times: NDArray[np.intp]  # how often each encoded row comes
    key: str  # a hash of that; empty where each comes once
    unused: NDArray[np.int64]  # the indexes of the rows that were read and encoded, and of which nothing comes
    sources: list[SourceSummary]
    warnings: list[str]


def mix_epoch(recipe: Recipe, stage: Stage, rows: EncodedRows, table: Path) -> Epoch:
    """Writes the table again where rows are repeated or left out. Training then shuffles and resumes as always.

    This comes after encoding, so that the shares hold whatever was dropped, and count the windows of a long text.
    """
    data, indexes = recipe.data, np.asarray(rows.indexes)
    origins, names = stage.origins[indexes], data.source_names
    times, key = times_in_an_epoch(origins, data, recipe.seed), ""
    if (times != 1).any():
        key = hashlib.sha256(times.astype("<i8").tobytes()).hexdigest()[:16]
        _repeat_rows(table, times)
    counted = {
        "rows": times,
        "available_rows": None,
        "tokens": times * np.asarray(rows.tokens),
        "trained_tokens": times * np.asarray(rows.trained_tokens),
    }
    sums = {what: np.bincount(origins, weights, len(names)) for what, weights in counted.items()}
    sources = [
        SourceSummary(name=name, **{what: int(values[number]) for what, values in sums.items()})
        for number, name in enumerate(names)
    ]
    held_out = np.bincount(stage.origins[np.isin(stage.splits, (VALIDATION, TEST))], minlength=len(names))
    warnings = mixture_warnings(data, sources, held_out) if data.is_mixture else []
    return Epoch(times, key, np.setdiff1d(indexes[times == 0], indexes[times > 0]), sources, warnings)


def _repeat_rows(table: Path, times: NDArray[np.intp]) -> None:
    """A batch at a time, in flat memory."""
    once, done = table.rename(table.with_suffix(".once")), 0
    with once.open("rb") as file, pa.ipc.open_stream(file) as batches, pa.ipc.new_stream(table, batches.schema) as out:
        for batch in batches:
            rows = np.repeat(np.arange(len(batch)), times[done : done + len(batch)])
            for start in range(0, len(rows), max(len(batch), 1)):
                out.write_batch(batch.take(rows[start : start + len(batch)]))
            done += len(batch)
    once.unlink()
