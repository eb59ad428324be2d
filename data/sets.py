"""Reads the rows of one of `evaluate.sets`, or of any file that models are scored on, into the cache."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import UserError
from ..recipes import Recipe
from ..recipes.base import SetSettings
from ..store.cache import cache_folder, drop_old_versions, mark_set, set_files
from ..store.files import (
    file_sizes,
    folder_hash,
    locked,
    move_into_place,
    new_folder,
    remove_folder,
    scratch_folder,
    value_hash,
)
from ..store.identity import data_settings
from ..store.prepared import PreparedData, PreparedFiles, PreparedSet
from ..store.records import FEWEST_GROUPS, DataSummary, RowText
from .files.snapshots import snapshot
from .files.sources import DataFile
from .harness_tasks import write_task
from .inputs import files_at, linked_hashes, prepared_name
from .row_log import RowLog
from .rows import Encoded, Encoder, RowFormat
from .split_tables import linked_files, open_listing, write_splits
from .splits import TEST
from .staging import stage_rows

# A set's rows are read as a test file is, and the readers' messages name those keys.
_DATA_KEY = re.compile(r"(?<![\w/.-])data\.(test|columns|system_prompt)(?!\w|\.(?:json|csv|tsv|parquet))")
# Those messages also speak of training, and a set's rows are only scored.
_TRAINING_WORDS = re.compile(r"(?:(?<=\bis )|(?<=\bare )|(?<=\bbe )|(?<=\bthen )|(?<=\bnot ))trained\b|\btrain on\b")


@dataclass(frozen=True)
class SetSource:
    """A set, and the recipe that asks for it."""

    recipe: Recipe
    name: str
    settings: SetSettings
    row_format: RowFormat
    keys: str  # the recipe section that messages name

    @classmethod
    def of(cls, recipe: Recipe, name: str, row_format: RowFormat) -> "SetSource":
        return cls(recipe, name, recipe.evaluate.sets[name], row_format, f"evaluate.sets.{name}")

    @property
    def reading(self) -> Recipe:
        """The recipe with the set as its only data."""
        settings, data = self.settings, self.recipe.data
        own: dict[str, object] = {"train": [], "validation": [], "test": settings.data}
        own |= {"columns": settings.columns, "max_rows": None}
        own |= {"system_prompt": settings.system_prompt} if hasattr(data, "system_prompt") else {}
        return self.recipe.model_copy(update={"data": data.model_copy(update=own)})

    @property
    def whole(self) -> bool:
        """A floor is a promise about every row."""
        return self.settings.floor is not None

    def files(self, hub_token: str | None) -> list[DataFile]:
        if self.settings.task:
            return []
        with self._naming_its_keys():
            return files_at(self.recipe, self.settings.data, "test", hub_token)

    def key(self, files: Sequence[DataFile], processor: Path | None) -> str:
        """A hash of all that decides the prepared set. Only lm-eval can tell what a task holds, so that is its name."""
        recipe = self.reading
        if self.settings.task:
            return value_hash(self.name, self.settings.task, self.settings.metric, self.whole)
        with self._naming_its_keys():
            linked = list(linked_hashes(recipe, {"test": list(files)}, self.row_format))
        contents = [(file.content_hash, file.format) for file in files]
        tokenizer = processor and folder_hash(processor)
        return prepared_name(
            recipe, value_hash(self.name, self.keys, self.whole, data_settings(recipe), contents, linked, tokenizer)
        )

    def find(self, key: str) -> PreparedSet | None:
        return PreparedSet.find(set_files(self.recipe, key).folder, self.recipe.data.max_bad_fraction)

    def prepare(self, files: Sequence[DataFile], key: str, encoder: Callable[[], Encoder]) -> PreparedSet:
        """The set under `key` in the cache, where it is written if it is missing."""
        place = set_files(self.recipe, key)
        with locked(place.lock, "the same set"):
            mark = mark_set(self.recipe, self.name, place.folder)
            if self.settings.task:
                prepared = self._prepare_task(self.settings.task, key)
            elif found := self.find(key):
                prepared = found
            else:
                with self._naming_its_keys(), new_folder(place.folder) as out:
                    prepared = self._write(files, encoder, out)
        drop_old_versions(mark)
        return prepared.model_copy(update={"folder": place.folder})

    def _prepare_task(self, task: str, key: str) -> PreparedSet:
        folder, earlier = set_files(self.recipe, key).folder, self.find(key)
        with scratch_folder(folder) as out:
            prepared = write_task(self.name, task, self.settings.metric or "", self.whole, self.keys, out)
            if earlier is None or earlier.test_key != prepared.test_key:
                prepared.save_in(out)
                move_into_place(out, folder)
        return prepared

    def _write(self, files: Sequence[DataFile], encoder: Callable[[], Encoder], out: Path) -> PreparedSet:
        recipe = self.reading
        with open_listing(out) as listing:
            row_log = RowLog(listing)
            stage, warnings = stage_rows(recipe, {"test": files}, self.row_format, row_log, out / "stage")
            rows_read = len(stage.groups) + row_log.dropped.total()
            self._stop_if_rows_are_lost(row_log, rows_read)
            if self.keys == "data":
                stage.slices.require_all()
            written = write_splits(stage, encoder(), row_log, out, lambda done, total: None)
            self._stop_if_rows_are_lost(row_log, rows_read)
        linked = linked_files(recipe, stage, self.row_format, TEST)
        remove_folder(out / "stage")
        np.save(PreparedFiles(out).prompts, written.feed.prompts(stage.splits == TEST))
        prepared = PreparedSet(
            folder=Path(),
            name=self.name,
            whole=self.whole,
            test_key=value_hash(written.test_key, linked, self.whole),
            test_tokens=written.digests[TEST],
            slices_key=written.slices_key,
            classes=written.feed.classes(stage.splits == TEST),
            listed_rows=row_log.dropped.total() + row_log.truncated,
            summary=DataSummary(
                rows_read=rows_read,
                rows_kept=written.kept,
                rows=written.rows,
                dropped=dict(row_log.dropped),
                truncated=row_log.truncated,
                truncated_fraction=written.truncated_fraction,
                files={file.name: file.content_hash for file in files},
                warnings=[self._with_its_keys(text) for text in (*warnings, *written.warnings, *row_log.warnings())],
            ),
            bad_fraction=row_log.bad / rows_read,
            sizes=file_sizes(out),
        )
        prepared.save_in(out)
        return prepared

    def _stop_if_rows_are_lost(self, row_log: RowLog, rows: int) -> None:
        lost, examples = row_log.dropped.total(), row_log.examples()
        if not rows:
            raise UserError("data.test holds no rows. Name a file that has some.")
        if lost == rows:
            raise UserError(f"{examples}\nNone of the {rows:,} rows in data.test can be scored.")
        if lost and self.whole:
            raise UserError(
                f"{examples}\n{lost:,} of the {rows:,} rows in data.test cannot be scored, and a set with a floor "
                "must lose none. Fix or remove them."
            )
        row_log.stop_if_too_many_are_bad(row_log.bad, rows, self.recipe.data.max_bad_fraction, "test")

    def _with_its_keys(self, text: str) -> str:
        rows = "--data" if self.keys == "data" else f"{self.keys}.data"
        text = _TRAINING_WORDS.sub(lambda match: "scored" if match[0] == "trained" else "score", text)
        return _DATA_KEY.sub(lambda match: rows if match[1] == "test" else f"{self.keys}.{match[1]}", text)

    @contextmanager
    def _naming_its_keys(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(self._with_its_keys(str(error))) from None


class _NoEncoder:
    """For rows that each model will encode by itself."""

    schema = pa.schema([])
    forks = uses_index = False

    def encode(self, content: dict[str, Any]) -> Encoded:
        return Encoded({}, tokens=0, trained_tokens=0)

    def show(self, record: dict[str, Any]) -> RowText:
        return RowText(text=record["row"], trained=[])


def read_set(
    recipe: Recipe,
    name: str,
    settings: SetSettings,
    row_format: RowFormat,
    hub_token: str | None = None,
    keys: str | None = None,
) -> PreparedSet:
    """A file's rows, without a run or a tokenizer. `keys` is "data" for a file that the command line names."""
    source = SetSource(recipe, name, settings, row_format, keys or f"evaluate.sets.{name}")
    with snapshot({name: source.files(hub_token)}, cache_folder(recipe)) as steady:
        return source.prepare(steady[name], source.key(steady[name], None), _NoEncoder)


def beside_training(prepared: PreparedSet, data: PreparedData) -> PreparedSet:
    return prepared.model_copy(update={"trained_rows": prepared.rows_also_in(data)})


def set_warnings(prepared: PreparedSet, recipe: Recipe) -> list[str]:
    rows, most, warnings = prepared.summary.rows.test, recipe.evaluate.max_rows, prepared.summary.warnings.copy()
    if prepared.trained_rows:
        warnings.append(
            f"{prepared.trained_rows:,} of its {rows:,} rows share their prompt with a training or validation row, "
            "which flatters the scores. Remove them from one of the two."
        )
    settings = recipe.evaluate.sets.get(prepared.name)
    if settings and settings.tolerance is not None and min(rows, rows if prepared.whole else most) < FEWEST_GROUPS:
        warnings.append(
            f"Its tolerance takes {FEWEST_GROUPS} scored rows to check, so no model will pass the gate. "
            "Add rows, or give it a floor instead."
        )
    if rows > most and not prepared.whole:
        warnings.append(f"A fixed sample of {most:,} of its {rows:,} rows is scored. Raise evaluate.max_rows for more.")
    return [f"Set {prepared.name}: {warning}" for warning in warnings]
