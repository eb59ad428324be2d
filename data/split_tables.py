"""Encodes staged rows and writes a table for each split, in flat memory and on every core."""

import hashlib
import json
import multiprocessing
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa

from ..errors import BadRow, UnusableRow, UserError
from ..recipes import Recipe
from ..store.cache import remembered_hash
from ..store.prepared import SPLITS, PreparedFiles
from ..store.records import Classes, RowCounts
from .cores import usable_cores
from .epoch import EncodedRows
from .feed import Feed, FeedPart
from .row_log import RowLog, describe
from .rows import Encoder, RowFormat
from .splits import LEFT_OUT, TEST, TRAIN, text_hash
from .staging import Stage

_ROWS_WORTH_FORKING = 4_000
_MOST_ENCODER_WARNINGS = 50
_OUR_COLUMNS = {
    "index": pa.int64(),
    "group": pa.uint64(),
    "order": pa.uint64(),
    "tokens": pa.int32(),
    "row": pa.string(),
    "slices": pa.string(),
}


@dataclass
class _EncodedChunk:
    tables: list[pa.Table] = field(default_factory=list)  # by split
    dropped: list[tuple[str, int, BadRow]] = field(default_factory=list)
    truncated: list[tuple[str, int, str]] = field(default_factory=list)
    digests: list[bytearray] = field(default_factory=lambda: [bytearray() for _ in SPLITS])  # one for each row
    test_slices: dict[str, None] = field(default_factory=dict)  # the columns in which a test row has a value
    feed: FeedPart = field(default_factory=FeedPart)
    trained_tokens: list[int] = field(default_factory=list)  # of each training row
    counts: Counter[str] = field(default_factory=Counter)  # what `Written` sums up
    warnings: dict[str, None] = field(default_factory=dict)
    bad: Counter[int] = field(default_factory=Counter)  # by origin


@dataclass
class Written:
    rows: RowCounts  # a long text counts by its windows
    epoch: EncodedRows  # the training rows
    kept: int  # rows, as they were read
    truncated_fraction: float  # of their tokens
    cut_texts: int  # the rows of plain text that were truncated
    test_key: str
    slices_key: str
    test_slices: list[str]  # the columns in which a test row has a value
    feed: Feed
    digests: list[str]  # of each split's rows, in order
    bad: Counter[int]  # the rows that the encoder refused, by origin
    warnings: list[str]


def write_splits(
    stage: Stage, encoder: Encoder, row_log: RowLog, out: Path, progress: Callable[[int, int], None]
) -> Written:
    counts, epoch, test_hash = [0, 0, 0], EncodedRows(), hashlib.sha256()
    bad, tally, digests = Counter[int](), Counter[str](), [hashlib.sha256() for _ in SPLITS]
    warnings: dict[str, None] = {}
    test_slices: dict[str, None] = {}
    slices_hash, classes = hashlib.sha256(), stage.classes()
    feed = Feed(len(stage.groups), classes)
    with ExitStack() as stack:
        writers = [
            stack.enter_context(pa.ipc.new_stream(PreparedFiles(out).table(name), _schema(encoder))) for name in SPLITS
        ]
        for done, chunk in enumerate(_encoded_chunks(stage, encoder, classes), 1):
            for file, line, problem in chunk.dropped:
                row_log.drop(file, line, problem)
            for file, line, detail in chunk.truncated:
                row_log.cut(file, line, detail)
            for split, table in enumerate(chunk.tables):
                writers[split].write_table(table)
                counts[split] += len(table)
                digests[split].update(chunk.digests[split])
            epoch.indexes.extend(chunk.tables[TRAIN]["index"].to_pylist())
            epoch.tokens.extend(chunk.tables[TRAIN]["tokens"].to_pylist())
            epoch.trained_tokens.extend(chunk.trained_tokens)
            test_hash.update(np.column_stack([chunk.tables[TEST][name] for name in ("order", "group")]).tobytes())
            slices_hash.update("".join(filter(None, chunk.tables[TEST]["slices"].to_pylist())).encode())
            test_slices |= chunk.test_slices
            feed.add(chunk.feed)
            tally += chunk.counts
            bad += chunk.bad
            if len(warnings) <= _MOST_ENCODER_WARNINGS:
                warnings |= chunk.warnings
            progress(done, len(stage.chunks))
    rows = RowCounts(**dict(zip(SPLITS, counts, strict=True)))
    shown = list(warnings)
    if len(shown) > _MOST_ENCODER_WARNINGS:
        shown[_MOST_ENCODER_WARNINGS:] = ["There are more warnings of this kind. Fix those above to see them."]
    return Written(
        rows=rows,
        epoch=epoch,
        kept=tally["kept"],
        truncated_fraction=tally["lost"] / max(tally["lost"] + tally["tokens"], 1),
        cut_texts=tally["cut texts"],
        test_key=test_hash.hexdigest()[:16],
        slices_key=slices_hash.hexdigest()[:16] if test_slices else "",
        test_slices=list(test_slices),
        feed=feed,
        digests=[one.hexdigest()[:16] for one in digests],
        bad=bad,
        warnings=shown,
    )


def _schema(encoder: Encoder) -> pa.Schema:
    return pa.schema([*encoder.schema, *(pa.field(name, kind) for name, kind in _OUR_COLUMNS.items())])


def _encode_chunk(stage: Stage, encoder: Encoder, classes: Classes | None, chunk: Path) -> _EncodedChunk:
    result = _EncodedChunk()
    records: list[list[dict[str, Any]]] = [[] for _ in SPLITS]
    free_text = [stage.data.source_names.index(name) for name in classes.free_sources] if classes else []
    for row in stage.rows(chunk):
        content, split, origin = json.loads(row.content), stage.splits[row.index], int(stage.origins[row.index])
        if stage.duplicates[row.index]:
            why = UnusableRow("held out in another source", "another source holds out this row or its prompt")
            result.dropped.append((row.file, row.line, why))
        try:
            encoded = None if split == LEFT_OUT else encoder.encode(content)
        except BadRow as problem:
            result.dropped.append((row.file, row.line, problem))
            result.bad[origin] += not isinstance(problem, UnusableRow)
            continue
        except UserError as error:
            raise UserError(describe(row.file, row.line, str(error))) from None
        exchange = stage.row_format.exchange(content)
        result.feed.add(row.index, row.opening, content, exchange, None if origin in free_text else classes)
        if encoded is None:
            continue
        result.warnings |= dict.fromkeys(encoded.warnings)
        if encoded.truncated:
            result.truncated.append((row.file, row.line, encoded.truncated))
            result.counts["cut texts"] += "text" in content
        result.counts["kept"] += 1
        if split == TEST and row.slices:
            result.test_slices |= dict.fromkeys(json.loads(row.slices))
        place = row.index if encoder.uses_index and split != TEST else None
        windows = [(json.dumps(window), own) for window, own in encoded.windows]
        for text, own in windows or [(row.content, encoded)]:
            ours: dict[str, Any] = {"index": row.index, "group": int(stage.groups[row.index]), "tokens": own.tokens}
            if split == TRAIN:
                result.trained_tokens.append(own.trained_tokens)
            else:
                ours |= {"order": text_hash(text), "row": text, "slices": row.slices}
            result.counts["tokens"] += own.tokens
            result.counts["lost"] += own.lost_tokens
            whole = json.dumps([text, own.record, ours["group"], place], default=list)
            result.digests[split] += hashlib.sha256(whole.encode()).digest()
            records[split].append(own.record | ours)
    result.tables = [pa.Table.from_pylist(rows, _schema(encoder)) for rows in records]
    return result


# Forked workers inherit the encoder through this name, so it need not be picklable.
_inherited: list[Callable[[Path], _EncodedChunk]] = []


def _encode_inherited(chunk: Path) -> _EncodedChunk:
    return _inherited[0](chunk)


def _encoded_chunks(stage: Stage, encoder: Encoder, classes: Classes | None) -> Iterator[_EncodedChunk]:
    encode = partial(_encode_chunk, stage, encoder, classes)
    cores = usable_cores()
    if not encoder.forks or cores == 1 or (stage.splits != LEFT_OUT).sum() < _ROWS_WORTH_FORKING:
        yield from map(encode, stage.chunks)
        return
    _inherited[:] = [encode]
    workers = min(cores, len(stage.chunks))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        # A window of chunks in flight keeps finished ones from piling up in memory.
        waiting = iter(stage.chunks)
        running = [pool.submit(_encode_inherited, chunk) for chunk in islice(waiting, 2 * workers)]
        while running:
            running += [pool.submit(_encode_inherited, chunk) for chunk in islice(waiting, 1)]
            yield running.pop(0).result()


def open_listing(folder: Path) -> TextIO:
    return PreparedFiles(folder).dropped_rows.open("w", encoding="utf-8", errors="backslashreplace", newline="")


def linked_files(recipe: Recipe, stage: Stage, row_format: RowFormat, split: int) -> list[str]:
    """The hashes of the files that a split's rows point at."""
    linked = row_format.linked_files
    paths = {path for content in stage.contents(split) for path in linked(content)} if linked else set()
    return [remembered_hash(path, recipe) for path in sorted(paths)]
