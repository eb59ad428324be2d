"""Pins each reward model that a recipe names to one run and its weights."""

from functools import cache
from pathlib import Path
from typing import TypeVar

from ..errors import UserError
from ..recipes import Recipe
from ..recipes.chat import TEXT_GENERATION
from ..recipes.fields import Anchor, with_locations
from ..recipes.reward import SCORES_TEXT
from ..recipes.reward_models import NamedRewardModel
from ..recipes.secrets import secret_values, with_secret_values
from .files import value_hash
from .locations import address
from .runs import Run, find_run

R = TypeVar("R", bound=Recipe)


def with_pinned_reward_models(recipe: R) -> R:
    """A name stands for a current release, which may change while this recipe runs. So it is looked up once."""
    found = cache(lambda location: _find(location, recipe.output_dir))

    def pin(key: str, value: str, _: Anchor) -> str:
        if (named := NamedRewardModel.in_text(value)) is None:
            return value
        if recipe.info.task != TEXT_GENERATION:
            raise UserError(f"{key}: a reward model scores chat answers, and {recipe.method} gives none. Leave it out.")
        try:
            run = found(named.location)
        except UserError as error:
            raise UserError(f"{key}: {error}") from None
        return str(named._replace(location=address(run.folder), weights=weights_of(run)))

    values = recipe.model_dump()
    pinned = with_locations(values, type(recipe), pin)
    return (
        recipe if pinned == values else with_secret_values(type(recipe).model_validate(pinned), secret_values(recipe))
    )


def weights_of(run: Run) -> str:
    return value_hash(run.finished_training().model_hash, run.info().start.base.commit)[:16]


def _find(location: str, output_dir: str) -> Run:
    # A stored recipe names the run where it was then. The two may have been moved together.
    beside = "/".join(Path(location).parts[-2:])
    run = find_run(location, output_dir) or (find_run(beside, output_dir) if Path(location).is_absolute() else None)
    if run is None:
        raise UserError(
            f"{location} is not a run. Train the reward model first, and give its recipe's name in this output_dir, "
            "or its run's folder."
        )
    if (recipe := run.recipe()).info.task != SCORES_TEXT:
        raise UserError(f"{location} is a run of {recipe.method}, which gives no score. Name one of the method reward.")
    if not any(name.startswith("chat_template") for name in run.finished_training().files):
        raise UserError(
            f"{location} has no chat template, so it cannot score a dialogue. Train it on pairs that have a prompt."
        )
    return run
