"""Works out the recipe that says how the models of a comparison are asked and scored."""

import os
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from ..data.files.readers import read_rows
from ..data.inputs import files_at
from ..data.rows import fitting_columns
from ..errors import UserError
from ..evaluation.judge import wants_judge
from ..integrations.chat_endpoint import Endpoint
from ..methods import row_format
from ..models.references import GGUFModel, LocalModel, trained_model
from ..recipes import Recipe
from ..recipes.chat import ChatDataSettings
from ..recipes.fields import anchored
from ..recipes.loading import WITHOUT_GATE, build_recipe, with_overrides
from ..recipes.methods import recipe_class
from ..recipes.secrets import sealed
from ..store.locations import address
from ..store.reward_models import with_pinned_reward_models
from ..store.runs import Run
from ..tasks.runtime.secrets import hub_token
from .parameters import RECIPE_DIR, flow_recipe

_ROWS_LOOKED_AT = 200


def comparison_recipe(
    models: Sequence[str], data: str | None, recipe: Recipe | Mapping[str, Any] | None, overrides: Sequence[str]
) -> Recipe:
    """The given one, else that of the first run among the models, else a default. `data` becomes its `data.test`."""
    changes = [*WITHOUT_GATE, *overrides]
    settings = flow_recipe(recipe, changes, None) if recipe else _implied(models, data, changes)
    if data is not None:
        folder = Path(os.environ.get(RECIPE_DIR, ".")).absolute()
        values = anchored({"data": {"test": [data]}}, type(settings), folder)
        settings.data.test, settings.evaluate.sets = values["data"]["test"], {}
        settings = sealed(settings)
        _fit_to_file(settings, overrides)
        if recipe and isinstance(own := settings.data, ChatDataSettings) and not _sets("data.system_prompt", overrides):
            own.system_prompt = own.for_source(own.main_source).system_prompt
    if not wants_judge(settings) and not _sets("evaluate.judge", overrides):
        # It served a metric or a set that is left out here.
        settings.evaluate.judge = None
    return with_pinned_reward_models(settings)


def first_run(models: Sequence[str]) -> Run | None:
    first = _first_trained(models)
    return first.run if first else None


def _first_trained(models: Sequence[str]) -> LocalModel | None:
    return next(filter(None, map(_trained, models)), None)


def _implied(models: Sequence[str], data: str | None, overrides: Sequence[str]) -> Recipe:
    first = _first_trained(models)
    methods = [override.partition("=")[2] for override in overrides if override.startswith("method=")]
    if first and first.run and methods[-1:] in ([], [first.recipe.method]):
        own = first.recipe
        own.output_dir = address(first.run.release_line.folder.parent)  # the run may have moved
        if data is not None and hasattr(own.data, "system_prompt"):
            own.data.system_prompt = None  # each run gets its own
        return sealed(with_overrides(own, overrides))
    if data is None:
        raise UserError("There are no rows to score on. Name a file with --data, or a recipe with --recipe.")
    values = {"model": {"name": "none"}, "data": {"train": "none"}}
    return sealed(build_recipe(recipe_class(methods[-1] if methods else "sft"), values, overrides))


def _trained(name: str) -> LocalModel | None:
    if gguf := GGUFModel.named_by(name):
        return trained_model(str(gguf.run.folder)) if gguf.run else None
    return None if Endpoint.named_by(name) else trained_model(name)


def _fit_to_file(recipe: Recipe, overrides: Sequence[str]) -> None:
    """The columns that a recipe names are those of its own data. They hold for a file that has them too."""
    data, rows_of = recipe.data, row_format(recipe.method)
    if not (data.columns or data.is_mixture or recipe.evaluate.slices):
        return
    try:
        files = files_at(recipe, data.test, "test", hub_token(recipe))
    except UserError as error:
        raise UserError(str(error).replace("data.test", "--data")) from None
    if not _sets("data.columns", overrides):
        data.columns = fitting_columns(files, rows_of, data)
    known = rows_of.known_columns(data.columns)
    rows = (row for file in files for row in islice(read_rows(file, known), _ROWS_LOOKED_AT))
    present = {str(key).lower() for row in rows for key in row.fields}
    data.columns = {
        ours: theirs
        for ours, theirs in data.columns.items()
        if theirs.lower() in present or any(_sets("data.columns", [one]) and theirs in one for one in overrides)
    }
    if not _sets("evaluate.slices", overrides):
        recipe.evaluate.slices = [name for name in recipe.evaluate.slices if name.lower() in present]


def _sets(key: str, overrides: Sequence[str]) -> bool:
    return any(override.startswith((f"{key}=", f"{key}.")) for override in overrides)
