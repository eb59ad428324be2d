"""Reads a recipe's rows onto the disk and decides their splits, before any is encoded."""

import json
import pickle
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import BadRow, UnusableRow
from ..recipes import Recipe
from ..recipes.base import DataSettings
from ..store.prepared import SPLITS, Hashes
from ..store.records import SOURCE, Classes
from .chat.classes import find_classes
from .feed import prompt_hash
from .files.sources import DataFile
from .mixture import Origins, classes_among, held_out_elsewhere, sample_sources
from .notes import RowWarnings
from .row_log import RowLog
from .rows import RowFormat, parse_rows
from .slices import SliceColumns, as_cell
from .splits import LEFT_OUT, TRAIN, Splits, assign_splits, text_hash

_CHUNK_ROWS = 500
_CHUNK_CHARACTERS = 4_000_000
_CHUNKS_THAT_SHOW_CLASSES = 40


class Staged(NamedTuple):
    index: int  # type: ignore[assignment]
    file: str
    line: int
    content: str
    slices: str | None
    opening: int


@dataclass
class Stage:
    """The readable rows, spilled to disk in chunks, with a few bytes a row in memory.

    A row's origin is the number of its entry in `data.train`. The two numbers after the last entry's stand for
    `data.validation` and `data.test`.
    """

    data: DataSettings
    chunks: dict[Path, range]  # each with the indexes of its rows
    groups: Hashes
    splits: Splits
    given: Splits  # the recipe key that each row's file came under
    origins: Origins
    unreadable: Counter[int]  # rows, by origin
    duplicates: NDArray[np.bool_]  # the rows that are left out because another source holds them out
    row_format: RowFormat
    slices: SliceColumns

    def rows(self, chunk: Path) -> list[Staged]:
        return pickle.loads(chunk.read_bytes())

    def contents(self, split: int = TRAIN, origin: int | None = None) -> Iterator[dict[str, Any]]:
        chosen = self.splits == split
        return self._contents(chosen if origin is None else chosen & (self.origins == origin))

    def classes(self) -> Classes | None:
        """What makes a row's class, by rows from all over the files. Its counts are those of that sample."""
        if not self.data.is_mixture:
            return find_classes(self._contents(self.given == self.given[0], _CHUNKS_THAT_SHOW_CLASSES))
        return classes_among(
            self.data, lambda number: self._contents(self.origins == number, _CHUNKS_THAT_SHOW_CLASSES)
        )

    def _contents(self, chosen: NDArray[np.bool_], most_chunks: int | None = None) -> Iterator[dict[str, Any]]:
        chunks = [chunk for chunk, rows in self.chunks.items() if chosen[rows.start : rows.stop].any()]
        for chunk in chunks[:: len(chunks) // most_chunks + 1] if most_chunks else chunks:
            yield from (json.loads(row.content) for row in self.rows(chunk) if chosen[row.index])


def stage_rows(
    recipe: Recipe, files: Mapping[str, Sequence[DataFile]], row_format: RowFormat, row_log: RowLog, folder: Path
) -> tuple[Stage, list[str]]:
    folder.mkdir()
    data, names = recipe.data, recipe.data.source_names
    chunks: dict[Path, range] = {}
    pending: list[Staged] = []
    groups, prompts, given, origins, characters = array("Q"), array("Q"), array("B"), array("I"), 0
    warnings, slices = RowWarnings(), SliceColumns(recipe.evaluate.slices)
    unreadable: Counter[int] = Counter()
    # Without a column of groups, one prompt has one split in every source.
    may_part = data.is_mixture and any("group" in data.for_source(number).columns for number in range(len(names)))
    # Two sources may make different prompts of one row, as the two directions of a translation do.
    readers = {(file.content_hash, file.source) for file in files.get("train", ())}
    shares_files = data.is_mixture and len(readers) > len({content for content, _ in readers})
    places = array("Q")

    def spill() -> None:
        chunks[chunk := folder / str(len(chunks))] = range(len(groups) - len(pending), len(groups))
        chunk.write_bytes(pickle.dumps(pending))
        pending.clear()

    for split, file in ((split, file) for split, name in enumerate(SPLITS) for file in files.get(name, ())):
        origin = (file.source or 0) if split == TRAIN else len(names) + split - 1
        own_slice = {SOURCE: names[origin]} if split == TRAIN and len(names) > 1 else {}
        last, place = None, 0
        for source, row in parse_rows([file], row_format, data, warnings, slices.names):
            last, place = source, place + (source is not last)
            if isinstance(row, BadRow):
                row_log.drop(source.file, source.line, row)
                unreadable[origin] += not isinstance(row, UnusableRow)
                continue
            cell = None
            if slices.names or own_slice:
                slices.note(source.fields, values := own_slice | (row.slices or {}))
                cell = as_cell(values)
            group, content = text_hash(row.group), json.dumps(row.content, default=str)
            opening = group if row.opening is None else text_hash(row.opening)
            pending.append(Staged(len(groups), source.file, source.line, content, cell, opening))
            groups.append(group)
            given.append(split)
            origins.append(origin)
            if may_part:
                prompts.append(prompt_hash(opening, row_format.exchange(row.content)))
            if shares_files:
                places.append(text_hash(f"{file.content_hash} {place}"))
            characters += len(content)
            if len(pending) >= _CHUNK_ROWS or characters >= _CHUNK_CHARACTERS:
                spill()
                characters = 0
    spill()
    hashes, keys, sources = np.asarray(groups, np.uint64), np.asarray(given, np.uint8), np.asarray(origins, np.uint32)
    # A mixture is sampled source by source, once its duplicates are out.
    unsampled = data.model_copy(update={"max_rows": None}) if data.is_mixture else data
    splits, split_warnings = assign_splits(hashes, keys, unsampled, recipe.seed)
    duplicates = np.zeros(len(splits), dtype=bool)
    for same in filter(None, (prompts, places)):
        duplicates |= held_out_elsewhere(np.asarray(same, np.uint64), splits, sources, len(names))
    splits[duplicates] = LEFT_OUT
    if data.is_mixture:
        sample_sources(splits, hashes, sources, data, recipe.seed)
    stage = Stage(data, chunks, hashes, splits, keys, sources, unreadable, duplicates, row_format, slices)
    return stage, [*warnings.lines(), *split_warnings]
