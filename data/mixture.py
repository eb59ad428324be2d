"""Decides which rows of each source of `data.train` make an epoch, and how often each comes."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from ..recipes.base import DataSettings
from ..store.prepared import Hashes
from ..store.records import Classes, SourceSummary
from .chat.classes import find_classes, row_class
from .splits import LEFT_OUT, TEST, TRAIN, VALIDATION, Splits

Origins = NDArray[np.uint32]  # the number of each row's source
Rows = NDArray[np.intp]

_HELD_OUT_ROWS_KEPT = 100  # in each split, however small a source's `max_rows` is
_MANY_REPEATS = 4


def held_out_elsewhere(same: Hashes, splits: Splits, origins: Origins, sources: int) -> NDArray[np.bool_]:
    """The rows of which another source holds out a copy more strictly. `same` is equal for copies."""
    found = np.zeros(len(splits), dtype=bool)
    for number in range(sources):
        others = (origins != number) & (origins < sources)
        for split in (TRAIN, VALIDATION):
            own = (origins == number) & (splits == split)
            found[own] = np.isin(same[own], same[others & (splits > split)])
    return found


def sample_sources(splits: Splits, groups: Hashes, origins: Origins, data: DataSettings, seed: int) -> None:
    """Leave out the rows that a row limit has no room for, so that they are not even encoded."""
    for number, source in enumerate(data.sources):
        training_rows = np.count_nonzero((origins == number) & (splits == TRAIN))
        if not source.max_rows or training_rows <= source.max_rows:
            continue
        # Or a slice of a huge source would choose the checkpoint and the verdict. The seed has no say in held-out rows.
        for split in (VALIDATION, TEST):
            rows = np.flatnonzero((origins == number) & (splits == split))
            kept = max(math.ceil(len(rows) * source.max_rows / training_rows), _HELD_OUT_ROWS_KEPT)
            splits[rows[groups[rows].argsort(kind="stable")][kept:]] = LEFT_OUT
    training = np.flatnonzero(splits == TRAIN)
    splits[training] = LEFT_OUT
    for rows, _ in _parts(origins[training], data, seed):
        splits[training[rows[: data.max_rows]]] = TRAIN


def times_in_an_epoch(origins: Origins, data: DataSettings, seed: int) -> NDArray[np.intp]:
    """How often each encoded training row is trained on. Within a source, the counts differ by one at most."""
    parts = _parts(origins, data, seed)
    if not all(len(rows) for rows, _ in parts):
        names = data.source_names
        empty = next(name for number, name in enumerate(names) if not (origins == number).any())
        raise UserError(
            f"data.train: {empty} has no row to train on, so it cannot have its share. Its rows are missing, dropped "
            "or held out. Add rows to it, or take it out."
        )
    shares = np.array([share for _, share in parts]) / sum(share for _, share in parts)
    total = min(len(parts[0][0]) / shares[0], data.max_rows or math.inf)
    counts = np.maximum(np.diff(np.round(np.cumsum(shares) * total), prepend=0), 1).astype(int)
    times = np.zeros(len(origins), dtype=np.intp)
    for (rows, _), count in zip(parts, counts, strict=True):
        times[rows] = count // len(rows)
        times[rows[: count % len(rows)]] += 1
    return times


def _parts(origins: Origins, data: DataSettings, seed: int) -> list[tuple[Rows, float]]:
    """Shuffled rows with their share: those of all sources without a weight, and then of each other source.

    The first part is trained once, which sets the length of an epoch. Each source is shuffled by itself, so that its
    sample stays when another source grows.
    """
    sources = data.sources
    shuffled = [
        np.random.default_rng([seed, number]).permutation(np.flatnonzero(origins == number))[: source.max_rows]
        for number, source in enumerate(sources)
    ]
    parts = [(rows, source.weight) for rows, source in zip(shuffled, sources, strict=True) if source.weight]
    if plain := [rows for rows, source in zip(shuffled, sources, strict=True) if not source.weight]:
        rest = np.random.default_rng([seed, len(sources)]).permutation(np.concatenate(plain))
        parts.insert(0, (rest, 1 - sum(weight for _, weight in parts)))
    return parts


def classes_among(data: DataSettings, contents: Callable[[int], Iterable[dict[str, Any]]]) -> Classes | None:
    """Those of the first source that has any, the main one first. Free text beside labels must not hide them."""
    names = data.source_names
    own = [find_classes(contents(number)) for number in range(len(names))]
    classes = next(filter(None, [own[data.main_source], *own]), None)
    if classes is None:
        return find_classes(content for number in range(len(names)) for content in contents(number))
    for number, found in enumerate(own):
        if found and (found.kind, found.field) == (classes.kind, classes.field):
            continue
        # A few rows cannot show by themselves that they are labels.
        known = [row_class(content, classes) in classes.counts for content in contents(number)]
        if classes.kind != "tool" and 2 * sum(known) <= len(known):
            classes.free_sources.append(names[number])
    return classes


def mixture_warnings(data: DataSettings, sources: list[SourceSummary], held_out: NDArray[np.intp]) -> list[str]:
    """`held_out` counts each source's validation and test rows."""
    warnings, rows = [], sum(source.rows for source in sources)
    for source, own in zip(sources, held_out, strict=False):
        if not source.rows:
            warnings.append(f"The source {source.name} gives no training row.")
        elif source.rows > _MANY_REPEATS * source.available_rows:
            warnings.append(
                f"Each row of {source.name} is trained {source.rows / source.available_rows:,.1f} times an epoch, so "
                "the model may learn them by heart. Lower its weight, or add rows to it."
            )
        elif own > held_out.sum() * max(0.5, 2 * source.rows / rows):
            warnings.append(
                f"{source.name} has {source.rows / rows:.0%} of the training rows but {own / held_out.sum():.0%} of "
                "the held-out rows, so it decides the scores. Give it max_rows, or name data.validation and data.test."
            )
    main, usual = (getattr(data.for_source(number), "system_prompt", None) for number in (data.main_source, None))
    if main != usual and (keys := [f"data.{split}" for split in ("validation", "test") if getattr(data, split)]):
        warnings.append(
            f"The rows of {' and '.join(keys)} do not get the system prompt of {data.source_names[data.main_source]}. "
            "If they should, set it as data.system_prompt."
        )
    return warnings
