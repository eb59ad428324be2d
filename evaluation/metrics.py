"""Finds the metrics that a recipe names, built-in or the user's own, and calls them."""

import inspect
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

from ..data.chat.classes import without_reasoning
from ..errors import UserError
from ..recipes import Recipe
from ..recipes.reward_models import NamedRewardModel
from ..recipes.user_code import import_object
from ..store.records import RowScore
from .answers import MALFORMED_CALL, Answered, final_messages, final_texts, has_malformed_call
from .built_in import BUILT_IN, LIBRARIES, TOOL_METRICS
from .heartbeat import beat

logger = logging.getLogger(__name__)

JUDGE = "judge"
COLUMNS = "columns"  # the key under which a row's content may keep its file's columns
_FROM_0_TO_1 = {*BUILT_IN, JUDGE, "macro_f1", "stop_rate", "token_accuracy", "preference_accuracy"}
# A function gets each of these if it has a parameter of that name.
_ON_REQUEST = ("row", "parsed_prediction", "parsed_reference")
# By name, since it loads torch, and the flow's own process imports this module.
_LOAD_SCORER = "tuneyard.methods.reward.scorer:scorer_of"


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable[..., Any]  # (prediction, reference), and any of _ON_REQUEST
    is_own: bool = False  # the user wrote it

    @property
    def lower_is_better(self) -> bool:
        return bool(getattr(self.function, "lower_is_better", False))

    @property
    def needs_reference(self) -> bool:
        return not self.is_own and self.name in BUILT_IN and self.name != "valid_json"

    def arguments(self, score: RowScore, content: dict[str, Any]) -> tuple[Any, ...]:
        """What `call` and `score` take for an answered row."""
        parsed, texts = final_messages(score), final_texts(score)
        if has_malformed_call(score, content):
            parsed = parsed[0] | {MALFORMED_CALL: True}, parsed[1]
        # Users' functions have always been given tool calls as the model writes them.
        prediction, reference = (
            without_reasoning(own or "") if self.is_own and "tool_calls" in message else text
            for own, message, text in zip((score.answer, score.reference), parsed, texts, strict=True)
        )
        return prediction, reference, content[COLUMNS] | content if COLUMNS in content else content, *parsed

    def call(self, prediction: str, reference: str, *on_request: dict[str, Any]) -> Any:
        wanted = inspect.signature(self.function).parameters
        extras = {name: value for name, value in zip(_ON_REQUEST, on_request, strict=False) if name in wanted}
        return self.function(prediction, reference, **extras)

    def scores(self, answers: Sequence[Answered]) -> list[float | None]:
        """A value for each answer."""
        return [self.score(*self.arguments(score, content)) for score, content in answers]

    def score(self, prediction: str, reference: str, row: dict[str, Any], *parsed: dict[str, Any]) -> float | None:
        """`parsed` are the two texts as chat messages. None leaves the row out of this metric."""
        try:
            value = self.call(prediction, reference, row, *parsed)
            beat()
            if value is None or math.isfinite(value := float(value)):
                return value
            cause = f"it returned {value}"
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
        raise UserError(
            f"evaluate.metrics: {self.name} failed on the answer {prediction[:80]!r} ({cause}). "
            "It must return a number for any text. Fix it and run again; the work so far is kept, with the answers."
        )


class RewardModel(Metric):
    """It scores all answers together. Its `function` loads the model, which waits until there are answers."""

    def scores(self, answers: Sequence[Answered]) -> list[float | None]:
        return self.function()(answers) if answers else []


def set_metrics(recipe: Recipe, name: str) -> list[str]:
    """What a set has in place of `evaluate.metrics`: its metric, unless that is scored anyway."""
    settings = recipe.evaluate.sets[name]
    if settings.task or settings.metric in recipe.info.metrics:
        return []
    return [settings.metric or "loss", *(part for part in recipe.parts_of(settings.metric) if part == JUDGE)]


def named_metrics(recipe: Recipe) -> list[str]:
    """Those of the test rows and of the sets."""
    of_sets = (metric for name in recipe.evaluate.sets for metric in set_metrics(recipe, name))
    return list(dict.fromkeys([*recipe.evaluate.metrics, *of_sets]))


def with_parts(recipe: Recipe, names: Sequence[str]) -> list[str]:
    """These metrics, and those that they are made of."""
    return list(dict.fromkeys([*names, *(part for name in names for part in recipe.parts_of(name))]))


def names_reward_model(recipe: Recipe) -> bool:
    return any(map(NamedRewardModel.in_text, with_parts(recipe, named_metrics(recipe))))


def check_metric_names(recipe: Recipe) -> None:
    """Each metric must be installed. Scores are filed by name, so no two may share one.

    This is no part of the recipe's own checks, so that a stored run with such a metric still opens.
    """
    info, named = recipe.info, _with_companions(named_metrics(recipe))
    # A part may have the name of its sum, and is then filed under another.
    listed = [name for name in with_parts(recipe, named) if name in named or not recipe.parts_of(_short(name))]
    keys = {name: "evaluate.metrics" if name in named else f"{recipe.method}.rewards" for name in listed}
    for name, (module, library, extra) in LIBRARIES.items():
        if name in listed and not find_spec(module):
            raise UserError(f"{keys[name]}: {name} needs {library}. Install it: pip install 'tuneyard[{extra}]'")
    if recipe.evaluate.judge and JUDGE not in listed:
        raise UserError("evaluate.judge is set, but nothing uses it. Add judge to evaluate.metrics, or remove it.")
    # Those that a method scores without being asked.
    automatic = {"stop_rate", *info.own_metrics} & set(info.optional_metrics)
    built_in = (*info.metrics, *info.lower_is_better, *info.undirected, *automatic)
    taken = dict.fromkeys((*built_in, *(name for name in listed if ":" not in name)), "a built-in metric")
    taken |= {name.removesuffix("loss") + "accuracy": taken[name] for name in built_in if name.endswith("_loss")}
    for reference in (name for name in listed if ":" in name):
        name = _short(reference)
        if name in taken:
            model = NamedRewardModel.in_text(reference)
            fix = f"Give it another name, as in {model._replace(name='NAME')}" if model else "Rename the function"
            raise UserError(f'{keys[reference]}: {reference} is called "{name}", and so is {taken[name]}. {fix}.')
        taken[name] = reference
    _warn_of_floors_out_of_reach(recipe)


def _short(reference: str) -> str:
    return reference.rpartition(":")[2]


def _warn_of_floors_out_of_reach(recipe: Recipe) -> None:
    """The tables show percentages, so 95 is easily written for 0.95."""
    floors = [(f"gate.floors.{metric}", metric, floor) for metric, floor in recipe.gate.floors.items()]
    floors += [
        (f"evaluate.sets.{name}.floor", one.metric, one.floor or 0) for name, one in recipe.evaluate.sets.items()
    ]
    for key, metric, floor in floors:
        if metric in _FROM_0_TO_1 and floor > 1:
            message = "%s is %g, but %s goes from 0 to 1, so every model will be refused. For %g%%, write %g."
            logger.warning(message, key, floor, metric, floor, floor / 100)


def _with_companions(names: Sequence[str]) -> list[str]:
    """A wrong call is told from one that does not parse, and from one of the wrong tool."""
    return list(dict.fromkeys([*names, *(TOOL_METRICS if "tool_call_match" in names else ())]))


def answer_metrics(recipe: Recipe, names: Sequence[str]) -> list[Metric]:
    """The functions among `names`, and those that come with them."""
    info = recipe.info
    names = list(dict.fromkeys([*_with_companions(names), *(info.unasked_metrics() if names else ())]))
    own = {name: import_object(code, "method") for name, code in info.own_metrics.items() if name in names}
    return load_metrics(names, {**BUILT_IN, **own})


def load_metrics(
    names: Sequence[str], built_in: Mapping[str, Callable[..., Any]] = BUILT_IN, key: str = "evaluate.metrics"
) -> list[Metric]:
    """The metrics among `names` that are functions of an answer. `key` is the recipe key that names them."""
    metrics = [Metric(name, built_in[name]) for name in names if name in built_in]
    for reference in (name for name in names if ":" in name):
        if named := NamedRewardModel.in_text(reference):
            metrics.append(RewardModel(named.name, partial(import_object(_LOAD_SCORER, key), named), is_own=True))
            continue
        function = import_object(reference, key)
        try:
            signature = inspect.signature(function)
            signature.bind("", "", **{name: {} for name in _ON_REQUEST if name in signature.parameters})
        except (TypeError, ValueError):
            raise UserError(f"{key}: {reference} must be a function of (prediction, reference).") from None
        metrics.append(Metric(_short(reference), function, is_own=True))
    return metrics
