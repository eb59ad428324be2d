"""Applies metrics, slices and classes to answers that were generated earlier. It loads no model library."""

from collections import Counter
from collections.abc import Sequence

from ..data.chat.classes import answer_class, answer_of, find_classes, known_classes, row_class
from ..data.rows import WINDOW
from ..recipes import GRPORecipe, Recipe
from ..recipes.grpo import REWARD
from ..recipes.reward_models import NamedRewardModel
from ..store.records import CLASS, SOURCE, Classes, RowScore, Scores
from ..store.samples import SampleRow
from .answers import Answered, answered_row, final_messages, final_texts, full_prompt, has_malformed_call
from .built_in import TOOL_METRICS, has_unread_call
from .metrics import JUDGE, Metric, answer_metrics, with_parts
from .rewards import Rewards
from .scoring import mean_metrics
from .whole_metrics import WHOLE_METRICS, is_classified

# Tables show these after the metrics that were asked for.
_LAST = ("stop_rate", "answer_length")
_MALFORMED_CLASS = "(malformed call)"
PLAIN_TEXT = "The rows are read as plain text, so there is no prompt to answer."
_WHY_NO_VALUE = {
    "macro_f1": "The answers are no labels, tool calls, or JSON with a label in one field.",
    "json_match": "No reference is JSON.",
    REWARD: "No reward applies to these answers.",
    "math_match": "No reference holds a number or a formula.",
    **dict.fromkeys(TOOL_METRICS, "No row calls a tool, or the chat template's calls cannot be parsed."),
}


def needs_own_process(recipe: Recipe, names: Sequence[str] | None = None) -> bool:
    """A user's code may load any library or hang, and math-verify can be stopped only in a main thread."""
    names = with_parts(recipe, recipe.evaluate.metrics if names is None else names)
    return any(":" in name or name == "math_match" for name in names)


def apply_metrics(
    recipe: Recipe,
    raw: Scores,
    rows: Sequence[SampleRow],
    names: Sequence[str] | None = None,
    classes: Classes | None = None,
) -> Scores:
    """A copy of `raw` with every metric but the judge. `names` default to the recipe's, and `classes` to the rows'."""
    names = recipe.evaluate.metrics if names is None else names
    metrics, scores = answer_metrics(recipe, names), raw.model_copy(deep=True)
    classes = classes or find_classes(row.content for row in rows)
    if classes is None and WHOLE_METRICS.keys() & names:
        classes = _as_labels(rows)
    can_read = _can_read_calls(scores, rows)
    metrics = [metric for metric in metrics if can_read or metric.is_own or metric.name not in TOOL_METRICS]
    for score in scores.rows:
        _add_slices(score, rows[score.index], classes, can_read)
        if JUDGE in names and score.answer is not None:
            score.full_prompt = full_prompt(rows[score.index].content)
    add_metrics([(score, rows[score.index].content) for score in scores.rows], metrics)
    if REWARD in names:
        _add_rewards(recipe, scores, rows, keep_loss="loss" in names)
    classified = [score for score in scores.rows if is_classified(score)]
    whole = {name: WHOLE_METRICS[name](classified) for name in names if name in WHOLE_METRICS and classified}
    scores.metrics = _in_order(scores.metrics | mean_metrics(scores.rows) | whole)
    scores.lower_is_better += [metric.name for metric in metrics if metric.lower_is_better]
    scores.classes = known_classes(classes) if classes else []
    if any(score.answer_class == _MALFORMED_CLASS for score in scores.rows):
        scores.classes.append(_MALFORMED_CLASS)
    scores.warnings[:0] = _empty_metrics(names, scores)
    return scores


def unscorable(
    recipe: Recipe, rows: Sequence[SampleRow], names: Sequence[str], classes: Classes | None
) -> dict[str, str]:
    """The metrics among `names` for which no model could get a value on these rows, each with the reason."""
    if not recipe.info.generates:
        return {}
    if all(row.content.keys() - {WINDOW} == {"text"} for row in rows):
        return dict.fromkeys(names, PLAIN_TEXT)
    # These may need a process of their own.
    tried = [name for name in names if name in _WHY_NO_VALUE and name not in ("math_match", REWARD)]
    references = [answer_of(row.content) for row in rows]
    if not tried or not all(references):
        return {}
    perfect = [answered_row(index, rows[index], answer or {}, True) for index, answer in enumerate(references)]
    scored = apply_metrics(recipe, Scores(metrics={}, rows=perfect), rows, tried, classes).metrics
    return {name: _WHY_NO_VALUE[name] for name in tried if name not in scored}


def add_metrics(rows: Sequence[Answered], metrics: Sequence[Metric]) -> None:
    for metric in metrics:
        answers = [
            (score, content)
            for score, content in rows
            if score.answer is not None and (not metric.needs_reference or score.reference or answer_of(content))
        ]
        for (score, _), value in zip(answers, metric.scores(answers), strict=True):
            if value is not None:
                score.values[metric.name] = value


def _add_rewards(recipe: Recipe, scores: Scores, rows: Sequence[SampleRow], keep_loss: bool) -> None:
    """Rewards make a model surer of its own wording, so a higher loss on the references is no reason to refuse it."""
    assert isinstance(recipe, GRPORecipe)
    rewards = Rewards(recipe)
    rewards.add_to([(score, rows[score.index].content) for score in scores.rows if score.answer is not None])
    scores.lower_is_better += [name for name, weight in rewards.weights.items() if weight < 0]
    if not (keep_loss or recipe.gates_on_loss):
        for values in (scores.metrics, *(score.values for score in scores.rows)):
            values.pop("loss", None)
    if any(REWARD in score.values for score in scores.rows):
        scores.metrics = {REWARD: mean_metrics(scores.rows)[REWARD]} | scores.metrics


def for_judge(scores: Scores) -> list[RowScore]:
    """A copy of each answered row, with the texts that metrics see. Of its values, the judge adds only to a reward."""
    return [
        row.model_copy(
            update=dict(zip(("answer", "reference"), final_texts(row), strict=True))
            | {"values": {name: value for name, value in row.values.items() if name == REWARD}}
        )
        for row in scores.rows
        if row.answer is not None
    ]


def with_grades(scores: Scores, graded: Sequence[RowScore]) -> Scores:
    """`graded` are the rows of `for_judge`, once the judge has seen them."""
    scores, grades = scores.model_copy(deep=True), {row.index: row.values for row in graded}
    for row in scores.rows:
        row.values |= grades.get(row.index, {})
    scores.metrics = _in_order(scores.metrics | mean_metrics(graded))
    return scores


def classes_of_set(rows: Sequence[SampleRow], trained: Classes | None, own: Classes | None) -> Classes | None:
    """A few must-pass cases cannot show that they are labels. They are, if most are among the training rows'."""
    known = sum(row_class(row.content, trained) in trained.counts for row in rows) if trained else 0
    is_text = trained and trained.kind == "tool" and not any(row.content.get("tools") for row in rows)
    return trained if 2 * known > len(rows) and not is_text else own


def _can_read_calls(scores: Scores, rows: Sequence[SampleRow]) -> bool:
    """If no reference's call was parsed, every answer would seem to call nothing."""
    answered = [(rows[row.index].content, final_messages(row)[1]) for row in scores.rows if row.answer is not None]
    return any("tool_calls" in parsed for _, parsed in answered) or not any(has_unread_call(*row) for row in answered)


def _as_labels(rows: Sequence[SampleRow]) -> Classes | None:
    """Asking for a metric of classes says that short answers are labels, however seldom they repeat."""
    labels = [row_class(row.content, Classes(kind="label")) for row in rows]
    return Classes(kind="label", counts=Counter(filter(None, labels))) if all(labels) else None


def _add_slices(score: RowScore, row: SampleRow, classes: Classes | None, can_read_calls: bool) -> None:
    score.slices = dict(row.slices)
    if classes is None:
        return
    if CLASS in score.slices:
        score.slices[f"{CLASS} column"] = score.slices.pop(CLASS)
    if row.slices.get(SOURCE) not in classes.free_sources and (label := row_class(row.content, classes)):
        score.slices[CLASS] = label
        answer, reference = final_messages(score)
        if score.answer is not None and can_read_calls and not has_unread_call(row.content, reference):
            is_malformed = classes.kind == "tool" and has_malformed_call(score, row.content)
            score.answer_class = _MALFORMED_CLASS if is_malformed else answer_class(answer, classes)


def _in_order(metrics: dict[str, float]) -> dict[str, float]:
    return dict(sorted(metrics.items(), key=lambda item: item[0] in _LAST))


def _empty_metrics(names: Sequence[str], scores: Scores) -> list[str]:
    answered = sum(row.answer is not None for row in scores.rows)
    warnings = []
    for reference in dict.fromkeys(names) if answered else ():
        name = reference.rpartition(":")[2]
        if name in scores.metrics:
            continue
        if NamedRewardModel.in_text(reference):
            warnings.append(f"The metric {name} has no value. {PLAIN_TEXT}")
        elif ":" in reference:
            warnings.append(
                f"The metric {name} returned None for all {answered:,} test answers, so it has no value. "
                "Have it return a number."
            )
        elif name in _WHY_NO_VALUE:
            warnings.append(f"The metric {name} has no value. {_WHY_NO_VALUE[name]}")
    if "tool_call_match" in names and "tool_call_match" in scores.metrics and "tool_call_parses" not in scores.metrics:
        warnings.append(
            "No row's last answer calls a tool, so tool_call_match only checks that none is called. "
            "To score a call, end its dialogue there."
        )
    return warnings
