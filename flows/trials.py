"""Makes a sweep's trials: ordinary runs that share their model and prepared data, and whose scores compare."""

import logging
from dataclasses import dataclass, field
from typing import Any

from ..data.inputs import Files
from ..errors import ModelTooLarge, UserError
from ..evaluation.grading import unscorable
from ..evaluation.ranking import (
    answer_metrics_for,
    is_absolute,
    other_scale,
    ranking_metric,
    require_one_scale,
    scale_of,
)
from ..recipes import Recipe
from ..recipes.search_space import Choice, is_valid, own_choice, search_space, with_choice
from ..store.files import value_hash
from ..store.identity import open_run, run_identity
from ..store.prepared import PreparedData
from ..store.records import FEWEST_GROUPS, StartingModel
from ..store.reward_models import with_pinned_reward_models
from ..store.runs import Run
from ..store.trials import Divergence, TrialScores, tokens_key, validation_sample, without_system_turns
from ..tasks.preflight import preflight
from ..tasks.prepare_data import prepare_data, prepare_sets
from ..tasks.resolve_model import resolve_model
from ..tasks.runtime.server import log_through_prefect
from ..worker.jobs import Failure

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Entry:
    """A trial while its sweep is at work."""

    number: int
    choice: Choice
    recipe: Recipe
    # A trial that failed while it was made has none of these three.
    start: StartingModel | None = None
    data: PreparedData | None = None
    run: Run | None = None
    scores: dict[float, TrialScores] = field(default_factory=dict)  # by the share of its steps
    divergence: Divergence | None = None
    failure: Failure | None = None
    trained: bool = False  # it took steps this time

    @property
    def is_out(self) -> bool:
        return bool(self.divergence or self.failure)


class TrialMaker:
    def __init__(self, recipe: Recipe) -> None:
        """Refuses what is wrong with the sweep's settings before anything is fetched."""
        log_through_prefect()
        # Once for all trials, which a new release must not come between.
        recipe = with_pinned_reward_models(recipe)
        self.recipe, self.space, self.metric = recipe, search_space(recipe), ranking_metric(recipe)
        require_one_scale(recipe, self.space, self.metric)
        self.loss_compares = True  # so that it may break a tie
        self._files: dict[str, Files] = {self._files_key(recipe): preflight(recipe)}
        self._models: dict[str, tuple[Recipe, StartingModel] | ModelTooLarge] = {}
        self._data: dict[str, PreparedData] = {}
        self._made: list[tuple[Choice, Recipe, StartingModel, PreparedData]] = []
        self._entries: list[Entry] = []
        self._opened = 0

    def own_choice(self) -> Choice | None:
        """The recipe's own settings, if the space holds them."""
        models = {key: values for key, values in self.space.items() if key == "model.name"}
        if own_choice(self.recipe, models) is None:
            return None  # without fetching a model that no trial has
        try:
            return own_choice(self._resolved(with_choice(self.recipe, {}))[0], self.space)
        except ModelTooLarge:
            return None

    def add(self, choice: Choice) -> bool:
        """Prepares a trial's model and data. False for settings that cannot be combined, or that repeat a run."""
        if not is_valid(self.recipe, choice):
            return False
        entry = Entry(len(self._entries) + 1, choice, with_choice(self.recipe, choice))
        try:
            recipe, start = self._resolved(entry.recipe)
            data = self._prepared(recipe, start)
            if run_identity(recipe, start, data) in (run_identity(*made[1:]) for made in self._made):
                return False
            if self._made:
                self._require_comparable(choice, recipe, data)
            else:
                self._require_scorable(recipe, data)
        except UserError as error:
            # Until a trial has trained, a mistake in the space costs nothing to correct.
            if not (isinstance(error, ModelTooLarge) or (self._opened and type(error) is UserError)):
                raise
            entry.failure = Failure(kind=UserError.__name__, message=str(error))
        else:
            entry.recipe, entry.start, entry.data = recipe, start, data
            self._made.append((choice, recipe, start, data))
        self._entries.append(entry)
        return True

    def open_added(self) -> list[Entry]:
        """Gives the new trials their runs. Until then, a refusal leaves no folder behind."""
        new, self._opened = self._entries[self._opened :], len(self._entries)
        for entry in new:
            if entry.start and entry.data:
                entry.run = open_run(entry.recipe, entry.start, entry.data)
        return new

    def _resolved(self, recipe: Recipe) -> tuple[Recipe, StartingModel]:
        key = value_hash(recipe.model_dump(exclude={"train"}), recipe.train.optim)  # its state decides what fits
        if key not in self._models:
            try:
                self._models[key] = resolve_model(recipe)
            except ModelTooLarge as error:
                self._models[key] = error
        if isinstance(known := self._models[key], ModelTooLarge):
            raise known
        filled, start = known
        filled = filled.model_copy(update={"train": recipe.train}).model_copy(deep=True)
        filled.train.learning_rate = filled.learning_rate
        return filled, start

    def _prepared(self, recipe: Recipe, start: StartingModel) -> PreparedData:
        files = self._files_key(recipe)
        key = value_hash(files, recipe.data_identity(), recipe.model.tokenizer.name, start.model_dump(mode="json"))
        if files not in self._files:
            self._files[files] = preflight(recipe)
        if key not in self._data:
            self._data[key] = prepare_data(recipe, start, self._files[files])
        return self._data[key]

    @staticmethod
    def _files_key(recipe: Recipe) -> str:
        return value_hash(recipe.data.model_dump(include={"train", "long_text"}))

    def _require_scorable(self, recipe: Recipe, data: PreparedData) -> None:
        rows = validation_sample(data, recipe.evaluate.max_rows)
        if not rows:
            raise UserError(
                "A sweep compares its trials on validation rows, and there are none. Raise data.validation_fraction, "
                "or name a file in data.validation."
            )
        if len(rows) < FEWEST_GROUPS:
            logger.warning("With so few validation rows, chance may pick the winner. Raise data.validation_fraction.")
        for metric, why in unscorable(recipe, rows, answer_metrics_for(recipe, self.metric), data.classes).items():
            raise UserError(f"sweep.metric: {metric} would have no value. {why} Choose another metric.")
        # Only the winner is scored on them, but a mistake in one should not be found out after all the trials.
        prepare_sets(recipe, data)

    def _require_comparable(self, choice: Choice, recipe: Recipe, data: PreparedData) -> None:
        first_choice, first_recipe, _, first_data = self._made[0]
        keys = [key for key in choice if choice[key] != first_choice[key]]
        keys = [key for key in keys if not key.startswith(("train.", "lora."))] or keys
        both = ((recipe, data), (first_recipe, first_data))
        if data is not first_data and _validation_rows(*both[0]) != _validation_rows(*both[1]):
            raise UserError(
                f"sweep.space: {' or '.join(keys)} changes the validation rows, so the trials' scores would "
                "not compare. Name a file in data.validation whose rows suit every trial, or remove the key."
            )
        if _scale(*both[0], self.metric) != _scale(*both[1], self.metric):
            raise other_scale(recipe, keys, self.metric)
        self.loss_compares &= _scale(*both[0], "loss") == _scale(*both[1], "loss")


def _validation_rows(recipe: Recipe, data: PreparedData) -> list[dict[str, Any]]:
    return [without_system_turns(row.content) for row in validation_sample(data, recipe.evaluate.max_rows)]


def _scale(recipe: Recipe, data: PreparedData, metric: str) -> Any:
    return None if is_absolute(recipe, metric) else (scale_of(recipe, metric), tokens_key(data))
