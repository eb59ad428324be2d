"""Compares two models' scores on the same rows, and refuses one that is measurably worse. Loads no model library."""

from collections.abc import Collection
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ..recipes.base import GateSettings
from ..store.records import Scores, Verdict

STARTING_MODEL = "starting model"
FEWEST_GROUPS = 10
_RESAMPLES = 4000
_CONFIDENCE = 0.95


def judge(
    settings: GateSettings,
    candidate: Scores | None,
    baseline: Scores | None,
    baseline_name: str = STARTING_MODEL,
    trained_groups: Collection[str] = (),
) -> Verdict:
    """`trained_groups` are left out of the comparison: one of the two models has trained on them."""
    # Perplexity is the exponential of the mean loss, so both order two models alike.
    metric = "loss" if settings.metric == "perplexity" else settings.metric
    first = baseline_name == STARTING_MODEL
    against = "the starting model" if first else f"the current release ({baseline_name})"

    def not_judged(why: str, rows: int = 0) -> Verdict:
        outcome = "As a first release, it passes unjudged." if first else "It waits for `tuneyard promote`."
        verdict: Literal["passed", "waiting"] = "passed" if first else "waiting"
        reason = f"{why} {outcome}"
        return Verdict(verdict=verdict, judged=False, reason=reason, metric=metric, baseline=baseline_name, rows=rows)

    if candidate is None or baseline is None:
        return not_judged("There are no test rows to compare on.")
    per_token = any(metric in row.weights for row in candidate.rows)
    if per_token and candidate.vocabulary != baseline.vocabulary:
        return not_judged(f"Its tokenizer differs from that of {against}, so their {metric} cannot be compared.")
    rows, sums = _paired_sums(metric, candidate, baseline, trained_groups)
    if len(sums) < FEWEST_GROUPS:
        return not_judged(f"A comparison takes {FEWEST_GROUPS} distinct test rows, not {len(sums)}.", rows)

    sign = -1 if metric in candidate.lower_is_better else 1
    value, baseline_value = map(float, _means(sums.sum(axis=0)))
    draws = np.random.default_rng(0).multinomial(len(sums), np.full(len(sums), 1 / len(sums)), _RESAMPLES)
    gains = sign * np.subtract(*_means((draws @ sums).T))
    low, high = map(float, np.quantile(gains, [(1 - _CONFIDENCE) / 2, (1 + _CONFIDENCE) / 2]))
    finding = "measurably worse than" if high < 0 else "better than" if low > 0 else "not measurably different from"
    return Verdict(
        verdict="refused" if high < 0 else "passed",
        judged=True,
        reason=f"Its {metric} is {finding} that of {against}: {value:.4g} against {baseline_value:.4g} on {rows:,} rows.",
        metric=metric,
        baseline=baseline_name,
        rows=rows,
        baseline_value=baseline_value,
        value=value,
        gain=sign * (value - baseline_value),
        interval=(low, high),
        confidence=_CONFIDENCE,
    )


def _paired_sums(
    metric: str, candidate: Scores, baseline: Scores, left_out: Collection[str]
) -> tuple[int, NDArray[np.float64]]:
    """The rows compared, and (groups, 4): each model's weighted sum and weight. Rows of a group are drawn together."""
    theirs = {row.index: row for row in baseline.rows if metric in row.values}
    groups: dict[str, NDArray[np.float64]] = {}
    rows = 0
    for row in candidate.rows:
        if metric in row.values and row.index in theirs and row.group not in left_out:
            parts = [(one.values[metric], one.weights.get(metric, 1.0)) for one in (row, theirs[row.index])]
            if all(weight for _, weight in parts):
                sums = np.array([number for value, weight in parts for number in (value * weight, weight)])
                group = row.group or str(row.index)
                groups[group] = groups.get(group, 0) + sums
                rows += 1
    return rows, np.array(list(groups.values()))


def _means(sums: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    return sums[0] / sums[1], sums[2] / sums[3]
