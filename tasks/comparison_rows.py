"""Reads the rows of a comparison: a file, or the test rows and sets of a run or a recipe."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from ..data.inputs import data_files, prepared_folder
from ..data.sets import read_set
from ..errors import UserError
from ..evaluation.grading import PLAIN_TEXT, classes_of_set, unscorable
from ..evaluation.metrics import set_metrics
from ..evaluation.scoring import Answers
from ..methods import row_format
from ..models.sources import resolve_source, resolve_start
from ..recipes import Recipe
from ..recipes.base import SetSettings
from ..store.identity import models_named_in_scoring, rows_key
from ..store.prepared import SPLITS, PreparedData, PreparedSet
from ..store.runs import Run
from ..store.samples import read_sample
from ..worker.entrants import Part
from .prepare_data import prepare_data, prepare_sets
from .runtime.secrets import hub_token
from .runtime.task import pipeline_task

logger = logging.getLogger(__name__)


@pipeline_task
def read_file(recipe: Recipe) -> Part:
    """The rows of `data.test`, without a tokenizer."""
    data = recipe.data
    settings = SetSettings(data=data.test, columns=data.columns, system_prompt=getattr(data, "system_prompt", None))
    if settings.task:
        raise UserError("--data takes rows. Give a recipe as --recipe, and an lm-eval task in its evaluate.sets.")
    prepared = read_set(recipe, "data", settings, row_format(recipe.method), hub_token(recipe), keys="data")
    for warning in prepared.summary.warnings:
        logger.warning("%s", warning)
    part = _part(recipe, prepared, None, recipe.evaluate.metrics).model_copy(update={"takes_defaults": True})
    lost = unscorable(recipe, read_sample(prepared, recipe.evaluate.max_rows), part.metrics, part.classes)
    # The other reasons come with each model's scores.
    if names := [name for name, why in lost.items() if why == PLAIN_TEXT]:
        part.warnings.append(
            f"{' and '.join(names)} cannot be scored. {PLAIN_TEXT} If the file has prompts and answers, name them, "
            "as in data.columns.prompt=question data.columns.completion=answer."
        )
    return part


def run_parts(recipe: Recipe, run: Run) -> list[Part]:
    """The rows that the run was scored on, if the cache still has them. `recipe` is the run's, with any overrides."""
    if not _reads_alike(recipe, run.recipe()):
        return recipe_parts(recipe, run)
    if (data := _stored_data(run)) and _links_are_untouched(recipe, data):
        logger.info(f"Data: the {data.summary.rows.test:,} test rows of run {run.id}.")
        return _parts(recipe, data, run)
    try:
        data_files(recipe, hub_token(recipe))
    except UserError as error:
        raise UserError(
            f"The cache no longer has the test rows of run {run.id}, and its data cannot be read again. {error}\n"
            "Or name a file of rows with --data."
        ) from None
    return recipe_parts(recipe, run)


def recipe_parts(recipe: Recipe, run: Run | None = None) -> list[Part]:
    """The rows that a run of the recipe would be scored on today. They warn if `run` was scored on others."""
    files, start = data_files(recipe, hub_token(recipe)), resolve_start(recipe, hub_token(recipe), weights=False)
    return _parts(recipe, prepare_data(recipe, start, files), run)


def _reads_alike(*recipes: Recipe) -> bool:
    first, second = (
        (one.data_identity(), [getattr(one.data, split) for split in SPLITS], set(one.evaluate.slices))
        for one in recipes
    )
    return first == second


def _stored_data(run: Run) -> PreparedData | None:
    return PreparedData.find(prepared_folder(run.recipe_here(), run.info().inputs_key))


def _links_are_untouched(recipe: Recipe, data: PreparedData) -> bool:
    """The cache holds no copy of the pictures and recordings that rows point at."""
    if (linked := row_format(recipe.method).linked_files) is None:
        return True
    prepared = (data.folder / data.file_name).stat().st_mtime_ns
    paths = (path for row in read_sample(data, recipe.evaluate.max_rows) for path in linked(row.content))
    return all(path.is_file() and path.stat().st_mtime_ns <= prepared for path in paths)


def _differs_from(run: Run, rows: PreparedData | PreparedSet) -> bool:
    if isinstance(rows, PreparedSet):
        keys = run.evaluation().sets.get(rows.name)
        scores = run.scores(keys.after) if keys else None
        return scores is not None and scores.test_tokens != rows.test_tokens
    if rows.inputs_key == run.info().inputs_key:
        return False
    if own := _stored_data(run):
        return own.test_key != rows.test_key
    scores = run.scores(run.evaluation().after)
    return scores is None or scores.test_tokens != rows.test_tokens


def _parts(recipe: Recipe, data: PreparedData, run: Run | None) -> list[Part]:
    parts = [_part(recipe, data, None, recipe.evaluate.metrics)] if data.summary.rows.test else []
    for name, prepared in prepare_sets(recipe, data).items():
        parts.append(part := _part(recipe, prepared, name, set_metrics(recipe, name)))
        if not prepared.task:
            rows = read_sample(prepared, recipe.evaluate.max_rows)
            part.classes = classes_of_set(rows, data.classes, prepared.classes)
    if not parts:
        raise UserError("The recipe has no test rows and no sets. Name a file of rows with --data.")
    for part in parts:
        if run and _differs_from(run, part.prepared):
            part.warnings.append(
                f"These rows differ from those that run {run.id} was scored on: they are read from the data as it is "
                "today. Its scores here may not match its report."
            )
    return parts


def _part(recipe: Recipe, prepared: PreparedData | PreparedSet, set_name: str | None, metrics: Sequence[str]) -> Part:
    answers: Answers = "all" if metrics or not recipe.info.generates else "none" if set_name else "sample"
    columns = recipe.evaluate.sets[set_name].columns if set_name else recipe.data.columns
    return Part(
        set_name=set_name,
        prepared=prepared,
        metrics=list(metrics),
        classes=prepared.classes,
        answers=answers,
        rows_key=rows_key(recipe, prepared, _scoring_models(recipe)),
        grouped_by_column="group" in columns,
    )


def _scoring_models(recipe: Recipe) -> dict[str, str]:
    """A teacher's name may have come to mean other weights. One that is not found is reported if it is needed."""
    with suppress(UserError):
        return {
            key: resolve_source(key, name, None, recipe, hub_token(recipe), weights=False).commit
            for key, name in models_named_in_scoring(recipe).items()
        }
    return {}
