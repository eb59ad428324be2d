"""The step that prepares a recipe's data."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..data.inputs import prepared_folder
from ..data.preparation import prepare
from ..data.rows import Encoder
from ..errors import NewerFormat
from ..methods import encoding, row_format
from ..recipes import Recipe
from ..store.cache import drop_old_versions, mark_version
from ..store.files import is_locked, locked, remove_partials
from ..store.prepared import PreparedData, PreparedFiles
from ..store.records import Progress
from ..store.runs import runs_under
from .jobs import Channel, PrepareJob


def run(job: PrepareJob, channel: Channel) -> PreparedData:
    recipe, start, folder = job.recipe, job.start, prepared_folder(job.recipe, job.inputs_key)

    def open_encoder(training_rows: Callable[[], Iterator[dict[str, Any]]], saved: Path) -> tuple[Encoder, list[str]]:
        method = encoding(recipe.method)
        processor, warnings = method.build_processor(recipe, start, training_rows)
        processor.save_pretrained(saved)
        # Rows are encoded by the saved files, which are what a served model has.
        return method.encoder(recipe, method.load_processor(saved, recipe)), warnings

    def progress(done: int, total: int) -> None:
        channel.progress(Progress(label="Preparing data", done=done, total=total))

    with locked(PreparedFiles(folder).lock, "the same data"):
        remove_partials(folder.parent, of=folder.name)
        mark = mark_version(recipe, folder)
        found = PreparedData.find(folder, recipe.data.max_bad_fraction)
        data = found or prepare(recipe, job.files, row_format(recipe.method), open_encoder, job.inputs_key, progress)
    drop_old_versions(mark, _in_use(recipe))
    return data


def _in_use(recipe: Recipe) -> set[str]:
    """The data that a run is working on, and that of each current release, whose test rows `tuneyard eval` reads."""
    runs, current = runs_under(recipe.output_dir), set()
    for line in {run.release_line for run in runs}:
        with suppress(NewerFormat):
            current.add((line, line.registry().current))
    return {run.info().prepared_name for run in runs if is_locked(run.lock) or (run.release_line, run.id) in current}
