"""The gate's first rule: the recipe's metric against one baseline, and its floors. Loads no model library."""

from collections import defaultdict
from collections.abc import Collection

from ..recipes.base import GateSettings
from ..store.records import FEWEST_GROUPS, MATCHED_PAIR, Check, Scores, Verdict
from .margins import Margin
from .rivals import ALL_ROWS, STARTING_MODEL, title_of
from .statistics import compared_as, has_value, pair, same_units
from .whole_metrics import WHOLE_METRICS

_ROUNDING = 1e-9  # one row in 200 is 0.005, on whichever side of it a float falls


def judge(
    settings: GateSettings,
    candidate: Scores | None,
    baseline: Scores | None,
    baseline_name: str = STARTING_MODEL,
    trained_groups: Collection[str] = (),
    doubt: str | None = None,
    negligible: Margin | None = None,
) -> Verdict:
    """`trained_groups` are left out of the comparison. With a `doubt` about the test rows, a pass waits."""
    verdict = _compare(settings, candidate, baseline, baseline_name, trained_groups, negligible)
    floors = [
        floor_check(name, floor, candidate, "gate.floors") for name, floor in settings.floors.items() if candidate
    ]
    verdict.checks += floors
    if missed := [check.reason for check in floors if not check.passed and check.value is not None]:
        return verdict.model_copy(update={"verdict": "refused", "judged": True, "reason": " ".join(missed)})
    if verdict.verdict == "refused":
        return verdict
    if unknown := [name for name in settings.floors if not candidate or name not in candidate.metrics]:
        doubt = f"No test row gave {unknown[0]}, which gate.floors bounds. {doubt or ''}".rstrip()
    if candidate and candidate.rows and not any(has_value(row, verdict.metric) for row in candidate.rows):
        doubt = doubt or "Without it, nothing shows that the model is good enough."
    if settings.approval == "manual":
        doubt = doubt or "gate.approval is manual."
    unjudged_may_pass = baseline_name == STARTING_MODEL and settings.min_gain is None
    if doubt or not (verdict.judged or unjudged_may_pass):
        reason = " ".join(filter(None, [verdict.reason, doubt]))
        return verdict.model_copy(update={"verdict": "waiting", "reason": reason})
    if not verdict.judged:
        verdict.reason += " As a first release, it passes unjudged."
    return verdict


def floor_check(metric: str, floor: float, scores: Scores, key: str, where: str = "") -> Check:
    """`key` is the recipe's name for the floor. Without a value, the check fails and has none."""
    value, lower = scores.metrics.get(metric), metric in scores.lower_is_better
    rows = sum(has_value(row, compared_as(metric)) for row in scores.rows)
    if value is None:
        passed, reason = False, f"No test row gave {metric}{where}, which {key} bounds."
    else:
        passed = value <= floor if lower else value >= floor
        reason = f"Its {metric}{where} is {value:.4g}, and {key} asks for at {'most' if lower else 'least'} {floor:g}."
        if 0 < rows < len(scores.rows) and scores.unit(metric) != MATCHED_PAIR:
            reason += f" Only {rows:,} of the {len(scores.rows):,} rows have a value."
    return Check(kind="floor", subject=ALL_ROWS, metric=metric, rows=rows, value=value, passed=passed, reason=reason)


def changed_answers(earlier: Scores | None, now: Scores | None) -> Check | None:
    """A doubt, when most test rows that both have now hold other answers. Either set of answers may be the bad one."""
    old, new = (_answers_by_group(scores) for scores in (earlier, now))
    common = old.keys() & new.keys()
    changed = sum(not old[group] & new[group] for group in common)
    if len(common) < 5 or 2 * changed <= len(common):
        return None
    reason = f"{changed} of {len(common)} test rows have other answers than when the current release was scored."
    return Check(kind="feed", subject=ALL_ROWS, rows=changed, passed=False, reason=reason)


def _answers_by_group(scores: Scores | None) -> dict[str, set[str]]:
    answers = defaultdict(set)
    for row in scores.rows if scores else ():
        if row.reference is not None:
            answers[row.group].add(row.reference)
    return answers


def _compare(
    settings: GateSettings,
    candidate: Scores | None,
    baseline: Scores | None,
    name: str,
    left_out: Collection[str],
    negligible: Margin | None,
) -> Verdict:
    metric, against = compared_as(settings.metric), title_of(name)

    def not_judged(why: str, rows: int = 0) -> Verdict:
        return Verdict(verdict="passed", judged=False, reason=why, metric=metric, baseline=name, rows=rows)

    if candidate is None or baseline is None:
        return not_judged("There are no test rows to compare on.")
    if not same_units(metric, candidate, baseline):
        return not_judged(f"Its tokenizer differs from that of {against}, so their {metric} cannot be compared.")
    paired = pair(metric, candidate, baseline, left_out)
    rows = len(paired.rows)
    if len(paired.groups) < FEWEST_GROUPS:
        if candidate.unit(metric) == MATCHED_PAIR:
            return not_judged(
                f"A comparison takes {FEWEST_GROUPS} distinct matched pairs, not {len(paired.groups)}. That needs "
                f"{FEWEST_GROUPS} test rows with a thumbs up and {FEWEST_GROUPS} with a thumbs down: raise "
                "data.test_fraction, or add data.test.",
                rows,
            )
        if cause := _why_unscored(metric, candidate, baseline):
            return not_judged(cause, rows)
        too_few = f"A comparison takes {FEWEST_GROUPS} distinct test rows, not {len(paired.groups)}"
        return not_judged(f"{too_few}: raise data.test_fraction, or add data.test.", rows)

    (value, baseline_value), (low, high) = paired.values, paired.interval(settings.confidence)
    finding = "measurably worse than" if high < 0 else "better than" if low > 0 else "not measurably different from"
    reason = f"Its {metric} is {finding} that of {against}: {value:.4g} against {baseline_value:.4g} on {paired.size}."
    passes = high >= -(settings.tolerance or (negligible.on(paired) + _ROUNDING if negligible else 0))
    if settings.min_gain is not None and not (low > 0 and paired.gain >= settings.min_gain):
        passes, reason = False, f"{reason} gate.min_gain asks for a measurable gain of {settings.min_gain:g}."
    elif passes and high < 0:
        within = f"That is within gate.tolerance ({settings.tolerance:g})."
        reason += f" {within if settings.tolerance else 'The part of that loss that is proven is too small to matter.'}"
    figures = paired.comparison(settings.confidence).model_dump() | {"baseline": name, "reason": reason}
    return Verdict(
        verdict="passed" if passes else "refused",
        judged=True,
        confidence=settings.confidence,
        checks=[Check(kind="gate metric", subject=ALL_ROWS, passed=passes, **figures)],
        could_miss=paired.could_miss(settings.confidence),
        **figures,
    )


def _why_unscored(metric: str, candidate: Scores, baseline: Scores) -> str | None:
    """The cause of too few rows to compare, when it is the metric and more test rows would not help."""
    for scores in (candidate, baseline):
        rows, scored = len(scores.rows), sum(has_value(row, metric) for row in scores.rows)
        answered = any(row.answer is not None for row in scores.rows)
        if rows and (not scored or (answered and scored < FEWEST_GROUPS <= rows)):
            whose = "" if scores is candidate else " of the model it is compared with"
            if not answered:
                return f"No answer was generated, so there is no {metric}{whose}. Set gate.metric: loss."
            if metric in WHOLE_METRICS:
                return f"The answers are no labels or tool names, so there is no {metric}. Choose another gate.metric."
            return (
                f"The metric {metric} returned None for {rows - scored:,} of the {rows:,} test rows{whose}. "
                "Have it return a number, or choose another gate.metric."
            )
    return None
