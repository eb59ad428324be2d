"""Which metric ranks a sweep's trials, and what must be equal for two trials' values of it to compare."""

from typing import Any

from ..errors import UserError
from ..recipes import Recipe
from ..recipes.distill import TEACHER_LOSS, TEACHER_MATCH
from ..recipes.grpo import REWARD
from ..recipes.search_space import Range, Space, is_valid, with_choice
from .metrics import JUDGE
from .scoring import Answers


def ranking_metric(recipe: Recipe) -> str:
    metric = (recipe.sweep.metric or recipe.gate.metric).rpartition(":")[2]
    scored = dict.fromkeys((*recipe.info.metrics, *map(_short, recipe.evaluate.metrics)))
    choices = [name for name in scored if name not in recipe.info.undirected]
    if metric not in choices:
        raise UserError(
            f'sweep.metric: "{metric}" is not scored, or has no better side. Add it to evaluate.metrics, or choose '
            f"from {', '.join(choices)}."
        )
    return metric


def answer_metrics_for(recipe: Recipe, metric: str) -> list[str]:
    """What a trial has in place of `evaluate.metrics`. Nothing is generated for a metric that needs no answers."""
    if metric in recipe.info.metrics:
        return []
    named = [name for name in recipe.evaluate.metrics if _short(name) == metric]
    return [*named, *(part for part in recipe.parts_of(metric) if part == JUDGE)]


def answers_for(recipe: Recipe, metric: str) -> Answers:
    if answer_metrics_for(recipe, metric):
        return "all"
    # With no answers at all, the teacher is not asked either.
    return "sample" if metric == TEACHER_LOSS else "none"


def is_absolute(recipe: Recipe, metric: str) -> bool:
    """Whether it only asks if the model is right, and so means the same under any tokenizer, loss or teacher."""
    of_answers = recipe.info.generates and metric not in (*recipe.info.metrics, REWARD, TEACHER_MATCH)
    return of_answers or metric == "preference_accuracy"


def scale_of(recipe: Recipe, metric: str) -> dict[str, Any]:
    """The settings that change the metric's value for one and the same model."""
    if is_absolute(recipe, metric):
        return {}
    scale = recipe.scoring_identity() | recipe.other_models()
    if recipe.info.generates and any(name.startswith("reward_") for name in recipe.info.metrics):
        # A preference method's loss and rewards are measured from the starting model.
        scale["start"] = recipe.model.model_dump(include={"name", "revision", "adapter"})
    if metric == "reward_accuracy":
        scale.pop("beta", None)  # it changes no reward's sign
    return scale


def require_one_scale(recipe: Recipe, space: Space, metric: str) -> None:
    for key, own in space.items():
        values = [own.low, own.high] if isinstance(own, Range) else own
        recipes = [with_choice(recipe, {key: value}) for value in values if is_valid(recipe, {key: value})]
        if any(scale_of(one, metric) != scale_of(recipes[0], metric) for one in recipes[1:]):
            raise other_scale(recipe, [key], metric)


def other_scale(recipe: Recipe, keys: list[str], metric: str) -> UserError:
    known = (*recipe.info.metrics, *map(_short, recipe.evaluate.metrics))
    absolute = next((name for name in known if is_absolute(recipe, name)), None)
    fix = f"Set sweep.metric to {absolute}, or remove" if absolute else "Remove"
    if absolute is None and recipe.info.generates:
        fix = "Rank by a metric of the answers, such as exact_match, or remove"
    return UserError(
        f"sweep.space: {' or '.join(keys)} changes how {metric} is measured, so the trials' scores would not "
        f"compare. {fix} the key."
    )


def _short(reference: str) -> str:
    return reference.rpartition(":")[2]
