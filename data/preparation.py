"""Reads, splits and encodes a recipe's rows into a prepared data set, in flat memory and on every core."""

import hashlib
import json
import multiprocessing
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from ..reports.wording import percent
from ..store.cache import remembered_hash
from ..store.feed import FeedDigest
from ..store.files import file_sizes, new_folder, remove_folder, value_hash
from ..store.prepared import SPLITS, PreparedData, PreparedFiles
from ..store.prompt_defaults import shared_by
from ..store.records import Classes, DataSummary, RowCounts
from .cores import usable_cores
from .epoch import EncodedRows, mix_epoch
from .feed import Feed, FeedPart
from .files.sources import DataFile
from .inputs import prepared_folder
from .row_log import RowLog, describe
from .rows import Encoder, RowFormat
from .splits import LEFT_OUT, TEST, TRAIN, text_hash
from .staging import Stage, stage_rows

# Given a way to go through the training rows and a folder to save the tokenizer in: the encoder, and warnings.
OpenEncoder = Callable[[Callable[[], Iterator[dict[str, Any]]], Path], tuple[Encoder, list[str]]]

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


def prepare(
    recipe: Recipe,
    files: Mapping[str, Sequence[DataFile]],
    row_format: RowFormat,
    open_encoder: OpenEncoder,
    inputs_key: str,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> PreparedData:
    """Write the prepared data set to the cache."""
    folder = prepared_folder(recipe, inputs_key)
    with new_folder(folder) as out, open_listing(out) as listing:
        row_log = RowLog(listing)
        stage, warnings = stage_rows(recipe, files, row_format, row_log, out / "stage")
        rows_read = len(stage.groups) + row_log.dropped.total()
        _stop_if_bad(recipe, row_log, stage, Counter())
        _stop_if_empty(recipe, row_log, rows_read, int((stage.splits == TRAIN).sum()))
        stage.slices.require_all()
        encoder, encoder_warnings = open_encoder(stage.contents, PreparedFiles(out).processor)
        written = write_splits(stage, encoder, row_log, out, progress)
        bad_fraction = _stop_if_bad(recipe, row_log, stage, written.bad)
        _stop_if_empty(recipe, row_log, rows_read, written.rows.train)
        epoch = mix_epoch(recipe, stage, written.epoch, PreparedFiles(out).table("train"))
        stage.splits[epoch.unused] = LEFT_OUT
        linked = [linked_files(recipe, stage, row_format, split) for split in range(len(SPLITS))]
        prompt_defaults = shared_by(stage.contents(origin=recipe.data.main_source if recipe.data.is_mixture else None))
        remove_folder(out / "stage")
        listing.close()

        np.save(PreparedFiles(out).trained_groups, stage.groups[stage.splits < TEST])
        np.save(PreparedFiles(out).prompts, written.feed.prompts(stage.splits < TEST))
        _feed_digest(stage, written.feed).save_in(out)
        encoder_warnings = [*encoder_warnings, *written.warnings]
        left_out = int(((stage.splits == LEFT_OUT) & ~stage.duplicates).sum())
        sample = "outside its source's sample" if recipe.data.is_mixture else "outside the data.max_rows sample"
        lengths = np.percentile(np.repeat(written.epoch.tokens, epoch.times), [0, 50, 95, 100], method="nearest")
        summary = DataSummary(
            rows_read=rows_read,
            rows_kept=written.kept - len(epoch.unused),
            rows=written.rows.model_copy(update={"train": int(epoch.times.sum())}),
            dropped=dict(row_log.dropped) | ({sample: left_out} if left_out else {}),
            truncated=row_log.truncated,
            truncated_fraction=written.truncated_fraction,
            tokens=sum(source.tokens for source in epoch.sources),
            trained_tokens=sum(source.trained_tokens for source in epoch.sources),
            lengths=dict(zip(("min", "median", "p95", "max"), map(int, lengths), strict=True)),
            files={file.name: file.content_hash for split in SPLITS for file in files[split]},
            sources=epoch.sources if len(epoch.sources) > 1 else [],
            warnings=[
                *(*warnings, *encoder_warnings, *row_log.warnings(), *_lost_text(recipe, files["train"], written)),
                *(*epoch.warnings, *_empty_splits(recipe, written)),
            ],
        )
        prepared = PreparedData(
            folder=Path(),
            inputs_key=inputs_key,
            training_key=value_hash(written.digests[:TEST], linked[:TEST], *filter(None, [epoch.key])),
            training_files=[file.content_hash for split in SPLITS[:TEST] for file in files[split] if not any(linked)],
            prompt_defaults=prompt_defaults,
            test_key=value_hash(written.test_key, linked[TEST]),
            test_tokens=written.digests[TEST],
            slices_key=written.slices_key,
            classes=written.feed.classes(stage.splits == TRAIN),
            listed_rows=row_log.dropped.total() + row_log.truncated,
            summary=summary,
            bad_fraction=bad_fraction,
            sizes=file_sizes(out),
        )
        prepared.save_in(out)
    return prepared.model_copy(update={"folder": folder})


def open_listing(folder: Path) -> TextIO:
    return PreparedFiles(folder).dropped_rows.open("w", encoding="utf-8", errors="backslashreplace", newline="")


def linked_files(recipe: Recipe, stage: Stage, row_format: RowFormat, split: int) -> list[str]:
    """The hashes of the files that a split's rows point at."""
    linked = row_format.linked_files
    paths = {path for content in stage.contents(split) for path in linked(content)} if linked else set()
    return [remembered_hash(path, recipe) for path in sorted(paths)]


def _stop_if_bad(recipe: Recipe, row_log: RowLog, stage: Stage, refused: Counter[int]) -> float:
    """Each recipe key counts alone, as does each source of a mixture: a large file must not hide a broken one.

    `refused` are the rows that the encoder found bad, by origin. Returns the worst share.
    """
    data = recipe.data
    keys = [f"train ({name})" if data.is_mixture else "train" for name in data.source_names] + list(SPLITS[1:])
    shares = []
    for key in dict.fromkeys(keys):
        origins = [origin for origin, own in enumerate(keys) if own == key]
        read = np.isin(stage.origins, origins)
        unreadable, bad = (sum(counts[origin] for origin in origins) for counts in (stage.unreadable, refused))
        # Only the sample of a row limit is encoded, so it stands for the rest.
        bad = round(bad * int(read.sum()) / max(int((read & (stage.splits != LEFT_OUT)).sum()), 1)) + unreadable
        rows = int(read.sum()) + unreadable
        row_log.stop_if_too_many_are_bad(bad, rows, data.max_bad_fraction, key)
        shares.append(bad / max(rows, 1))
    return max(shares)


def _feed_digest(stage: Stage, feed: Feed) -> FeedDigest:
    """The unused rows of a large source would water down a change in the others, so they are not compared."""
    is_mixture = stage.data.is_mixture
    digest = feed.digest(stage.given == TRAIN, compared=(stage.splits != LEFT_OUT) | (not is_mixture))
    if is_mixture:
        digest.sources = {name: feed.rows(stage.origins == at) for at, name in enumerate(stage.data.source_names)}
    return digest


def _stop_if_empty(recipe: Recipe, row_log: RowLog, rows_read: int, training_rows: int) -> None:
    if not training_rows and row_log.dropped:
        raise row_log.nothing_left(rows_read)
    if not training_rows:
        paths = ", ".join(source.path for source in recipe.data.sources)
        raise UserError(f"data.train holds no rows ({paths}). Name a file that has some.")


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


def _lost_text(recipe: Recipe, files: Sequence[DataFile], written: Written) -> list[str]:
    """Suggests `data.long_text: split`, where it would help."""
    if not recipe.splits_text or recipe.data.long_text == "split":
        return []
    warnings = []
    if written.cut_texts:
        warnings.append(
            f"Truncation loses {percent(written.truncated_fraction)} of the tokens. "
            "To train on all of a long text, in windows, set data.long_text: split."
        )
    by_source = Counter(file.source for file in files if file.format == "text" and ".txt" in file.name.lower())
    if count := sum(count for count in by_source.values() if count > 1):
        warnings.append(
            f"{count:,} .txt files are read as one row a line. If each is one document, set data.long_text: split."
        )
    return warnings


def _empty_splits(recipe: Recipe, written: Written) -> list[str]:
    data, rows, warnings = recipe.data, written.rows, []
    if not rows.validation and (data.validation or data.validation_fraction):
        warnings.append("No row fell to validation, so the last step's weights are kept. Add rows, or data.validation.")
    if not rows.test and (data.test or data.test_fraction):
        warnings.append("No row fell to the test split, so the model is not evaluated. Add rows, or data.test.")
    for name in dict.fromkeys(recipe.evaluate.slices):
        if rows.test and name not in written.test_slices:
            warnings.append(f'No test row has a value in "{name}", so it gives no slices. Add it to the test rows.')
    return warnings
