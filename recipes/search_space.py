"""What a sweep may vary, and the recipe of one trial."""

import math
from dataclasses import dataclass
from itertools import islice, product
from typing import Any, TypeVar

from ..errors import UserError
from .base import Recipe
from .fields import flattened, is_by_place, nested
from .loading import build_recipe
from .secrets import secret_values, with_secret_values

R = TypeVar("R", bound=Recipe)

Choice = dict[str, Any]  # a value for each key of the space

_NO_EFFECT = "does not change the weights, so every trial would train the same model"
_OTHER_ROWS = "decides which rows are held out, so the trials' scores would not compare"
_REFUSED = {
    **dict.fromkeys(("name", "output_dir", "evaluate", "gate", "export", "hub", "compute", "sweep"), _NO_EFFECT),
    **dict.fromkeys(("wandb", "mlflow", "tensorboard", "data.max_bad_fraction", "data.max_age"), _NO_EFFECT),
    **dict.fromkeys(("train.logging_steps", "train.save_steps", "train.save_total_limit"), _NO_EFFECT),
    **dict.fromkeys(("data.validation", "data.validation_fraction", "data.test", "data.test_fraction"), _OTHER_ROWS),
    "data.columns": "decides what the rows say, so the trials' scores would not compare",
    "method": "decides what the scores mean, so they would not compare",
}
_COMBINATIONS_TRIED = 64


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool
    whole: bool  # its values are integers


Space = dict[str, Range | list[Any]]


def search_space(recipe: Recipe) -> Space:
    """Refuses keys that cannot be searched, and values that no trial could have."""
    rate = recipe.learning_rate
    default = {"train.learning_rate": {"low": float(f"{rate / 5:.3g}"), "high": float(f"{rate * 20:.3g}"), "log": True}}
    given = recipe.sweep.space or default
    ends = {key: own if isinstance(own, list) else [own["low"], own["high"]] for key, own in given.items()}
    space: Space = {}
    for key, values in ends.items():
        for value in values:
            _require_searchable(key, value)
        examples = [value_of(_with_any_others(recipe, key, value, ends), key) for value in values]
        if isinstance(given[key], list):
            space[key] = values
        elif all(type(example) in (int, float) for example in examples):
            # The recipe's own types say whether a range from 0 to 1 has anything between.
            low, high = examples
            space[key] = Range(low, high, bool(given[key]["log"]), whole=type(low) is type(high) is int)
        else:
            raise UserError(f"sweep.space: {key} is no number, so it has no range. Give a list of choices.")
    if size_of(space) < 2:
        raise UserError("sweep.space has only one setting to try. Add a choice, or use `tuneyard run`.")
    return space


def size_of(space: Space) -> float:
    """How many different settings it has."""
    return math.prod(
        len(own) if isinstance(own, list) else own.high - own.low + 1 if own.whole else math.inf
        for own in space.values()
    )


def with_choice(recipe: R, choice: Choice) -> R:
    """An ordinary recipe, without a `sweep` section."""
    values = recipe.model_dump(exclude={"sweep"})
    for key, value in choice.items():
        values = _merged(values, nested(key, value))
    return with_secret_values(build_recipe(type(recipe), values), secret_values(recipe))


def is_valid(recipe: Recipe, choice: Choice) -> bool:
    try:
        with_choice(recipe, choice)
    except UserError:
        return False
    return True


def own_choice(recipe: Recipe, space: Space) -> Choice | None:
    """The recipe's own values, if the space holds them. Its defaults have been filled in."""
    choice = {}
    for key, values in space.items():
        own = value_of(recipe, key)
        if isinstance(values, Range):
            same = [own] if type(own) in (int, float) and values.low <= own <= values.high else []
        else:
            valid = (value for value in values if is_valid(recipe, {key: value}))
            same = [value for value in valid if value_of(with_choice(recipe, {key: value}), key) == own]
        if not same:
            return None
        choice[key] = same[0]
    return choice


def value_of(recipe: Recipe, key: str) -> Any:
    values: Any = recipe.model_dump()
    for part in key.split("."):
        values = _by_place(values) if isinstance(values, list) else values
        values = values.get(part) if isinstance(values, dict) else None
    return values


def _by_place(sources: list[Any]) -> dict[str, Any]:
    """The entries of `data.train` as tables."""
    return {str(place): one if isinstance(one, dict) else {"path": one} for place, one in enumerate(sources)}


def _require_searchable(key: str, value: Any) -> None:
    for changed in (key, *flattened(nested(key, value))):
        for refused, reason in _REFUSED.items():
            if f"{changed}.".startswith(f"{refused}."):
                raise UserError(f"sweep.space: {changed} {reason}. Remove it.")


def _with_any_others(recipe: R, key: str, value: Any, ends: dict[str, list[Any]]) -> R:
    """A value may be valid only beside another key's, as label smoothing is beside some losses."""
    others = {other: values for other, values in ends.items() if other != key}
    combinations = (dict(zip(others, one, strict=True)) for one in product(*others.values()))
    choices = (rest | {key: value} for rest in ({}, *islice(combinations, _COMBINATIONS_TRIED)))
    try:
        return with_choice(recipe, next((choice for choice in choices if is_valid(recipe, choice)), {key: value}))
    except UserError as error:
        raise UserError(f"sweep.space: {error}") from None


def _merged(values: Any, change: Any) -> Any:
    if isinstance(values, list) and is_by_place(change):
        if unknown := change.keys() - _by_place(values).keys():
            raise UserError(f"the list has no entry {min(unknown)}. Its {len(values)} entries are counted from 0.")
        return list(_merged(_by_place(values), change).values())
    if not (change and isinstance(change, dict) and isinstance(values, dict)):
        return change
    return values | {key: _merged(values.get(key), own) for key, own in change.items()}
