"""Turns a recipe's files into a prepared data set, with a summary of what became of the rows."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError
from ..recipes import Recipe
from ..reports.wording import percent
from ..store.feed import FeedDigest
from ..store.files import file_sizes, new_folder, remove_folder, value_hash
from ..store.prepared import SPLITS, PreparedData, PreparedFiles
from ..store.prompt_defaults import shared_by
from ..store.records import DataSummary
from .epoch import mix_epoch
from .feed import Feed
from .files.sources import DataFile
from .inputs import prepared_folder
from .row_log import RowLog
from .rows import Encoder, RowFormat
from .split_tables import Written, linked_files, open_listing, write_splits
from .splits import LEFT_OUT, TEST, TRAIN
from .staging import Stage, stage_rows

# Given a way to go through the training rows and a folder to save the tokenizer in: the encoder, and warnings.
OpenEncoder = Callable[[Callable[[], Iterator[dict[str, Any]]], Path], tuple[Encoder, list[str]]]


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
