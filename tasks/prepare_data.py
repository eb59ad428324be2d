"""Reads, splits and encodes the rows, unless the cache has them."""

import logging

from ..data.files.snapshots import snapshot
from ..data.inputs import Files, inputs_key, prepared_folder, steady_inputs
from ..data.sets import SetSource, beside_training, set_warnings
from ..errors import TransientError
from ..launch.commands import plain_command
from ..methods import row_format
from ..recipes import Recipe
from ..store.cache import cache_folder, set_files
from ..store.prepared import PreparedData, PreparedFiles, PreparedSet
from ..store.records import StartingModel
from ..worker.jobs import PrepareJob, SetsJob
from ..worker.scorable_sets import require_scorable
from .runtime.jobs import run_jobs
from .runtime.secrets import hub_token
from .runtime.task import cached, pipeline_task

logger = logging.getLogger(__name__)


@pipeline_task
def prepare_data(recipe: Recipe, start: StartingModel, files: Files) -> PreparedData:
    if found := _find(recipe, inputs_key(recipe, start, files, row_format(recipe.method))):
        return cached(found)
    with steady_inputs(recipe, start, files, row_format(recipe.method)) as (copies, key):
        if found := _find(recipe, key):
            return cached(found)
        logger.info("Preparing the data.")
        folder, job = prepared_folder(recipe, key), PrepareJob(recipe=recipe, start=start, files=copies, inputs_key=key)
        run_jobs([job], plain_command(recipe), PreparedFiles(folder).log)
    prepared = PreparedData.find(folder)
    if prepared is None:
        raise TransientError(f"The prepared data in {folder} was deleted as it was made.")
    _announce(prepared)
    return prepared


def prepare_sets(recipe: Recipe, data: PreparedData) -> dict[str, PreparedSet]:
    """The rows of `evaluate.sets`, as the tokenizer of `data` encodes them."""
    return read_sets(recipe, data) if recipe.evaluate.sets else {}


@pipeline_task
def read_sets(recipe: Recipe, data: PreparedData) -> dict[str, PreparedSet]:
    sources = {name: SetSource.of(recipe, name, row_format(recipe.method)) for name in recipe.evaluate.sets}
    found = {name: source.files(hub_token(recipe)) for name, source in sources.items()}
    with snapshot(found, cache_folder(recipe)) as files:
        keys = {name: source.key(files[name], data.processor) for name, source in sources.items()}
        if missing := {
            name: keys[name] for name, one in sources.items() if one.settings.task or not one.find(keys[name])
        }:
            logger.info("Preparing the sets: %s.", ", ".join(missing))
            job = SetsJob(recipe=recipe, processor=data.processor, files=files, keys=missing)
            run_jobs([job], plain_command(recipe), set_files(recipe, next(iter(missing.values()))).log)
    sets = {}
    for name, key in keys.items():
        if (prepared := sources[name].find(key)) is None:
            raise TransientError(f"The prepared rows of the set {name} were deleted as they were made.")
        sets[name] = beside_training(prepared, data)
        for warning in set_warnings(sets[name], recipe):
            logger.warning("%s", warning)
        require_scorable(prepared, data, recipe)
    return sets if missing else cached(sets)


def _find(recipe: Recipe, key: str) -> PreparedData | None:
    if found := PreparedData.find(prepared_folder(recipe, key), recipe.data.max_bad_fraction):
        _announce(found)
    return found


def _announce(data: PreparedData) -> None:
    summary, rows = data.summary, data.summary.rows
    logger.info(
        f"Data: {rows.train:,} training, {rows.validation:,} validation and {rows.test:,} test rows, "
        f"of {summary.rows_read:,} read."
    )
    for warning in summary.warnings:
        logger.warning("%s", warning)
    if data.listed_rows:
        logger.info("Each dropped or cut row is listed in the run's %s.", data.files.dropped_rows.name)
