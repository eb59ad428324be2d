"""Says which of a teacher's answers pass `distill.filter`."""

import gc
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import compress
from typing import Any, cast

import torch

from ...data.chat.messages import Message
from ...errors import UserError
from ...evaluation.answers import Answered, answered_row
from ...evaluation.built_in import LIBRARIES
from ...evaluation.metrics import JUDGE, Metric, load_metrics
from ...models.memory import scoring_tokens
from ...recipes import DistillRecipe
from ...store.samples import SampleRow
from ..grpo.judging import Judge
from ..reward.scorer import scorer_of


def filter_of(recipe: DistillRecipe) -> Metric | None:
    name = recipe.distill.filter or ""
    if name in LIBRARIES and not find_spec(LIBRARIES[name][0]):
        _, library, extra = LIBRARIES[name]
        raise UserError(f"distill.filter: {name} needs {library}. Install it: pip install 'tuneyard[{extra}]'")
    return next(iter(load_metrics([name], key="distill.filter")), None)


def refuse_filter_of_references(recipe: DistillRecipe) -> None:
    """For rows of which none has a reference."""
    if (metric := filter_of(recipe)) and metric.needs_reference:
        raise UserError(
            f"distill.filter: {metric.name} needs a reference answer, and no row has one. "
            "Name its column, as in data.columns: {completion: answer}, or choose another filter."
        )


def passes_filter(recipe: DistillRecipe, answers: Sequence[tuple[Message, dict[str, Any]]]) -> list[bool]:
    """Each answer comes with its row. One to which the filter does not apply passes."""
    passing = _passing(recipe, answers)
    # The student's memory plan counts neither a reward model nor a judge. Their patched layers refer back to them.
    scorer_of.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()
    return passing


def _passing(recipe: DistillRecipe, answers: Sequence[tuple[Message, dict[str, Any]]]) -> list[bool]:
    floor, metric = recipe.distill.filter_floor, filter_of(recipe)
    scored = [(answered_row(0, SampleRow(content), answer, True), content) for answer, content in answers]
    if recipe.distill.filter == JUDGE:
        Judge(cast(Any, recipe), scoring_tokens(recipe)).add_to(scored)
        return [score.values[JUDGE] >= floor for score, _ in scored]
    if metric is None:
        return [True] * len(answers)
    values = _values(metric, scored)
    return [value is None or (value <= floor if metric.lower_is_better else value >= floor) for value in values]


def _values(metric: Metric, answers: Sequence[Answered]) -> list[float | None]:
    applies = [not metric.needs_reference or "messages" in content for _, content in answers]
    try:
        found = iter(metric.scores(list(compress(answers, applies))))
        return [next(found) if is_scored else None for is_scored in applies]
    except UserError as error:
        raise UserError(str(error).replace("evaluate.metrics", "distill.filter", 1)) from None
