"""Puts the gate's checks together into a verdict, and says when a stored one stands."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..recipes import Recipe
from ..store.files import value_hash
from ..store.records import Check, Scores, Verdict
from .gate import changed_answers, judge
from .margins import GATE_METRIC
from .rivals import STARTING_MODEL, Rival, title_of
from .safeguards import is_measurably_better, safeguard_checks, unchecked_best
from .set_checks import ScoredSet, set_checks

_REASONS_SHOWN = 3


@dataclass(frozen=True)
class Candidate:
    """A trained model before the gate."""

    gate_identity: list[Any]
    model_hash: str
    scores_key: str | None
    verdict: Verdict | None  # the stored one
    was_released: bool

    def verdict_key(self, verdict: Verdict) -> str:
        """New scores can end a wait for evidence. They cannot clear a model found worse, or fewer rows would."""
        if not _was_found_worse(verdict):
            return value_hash(*self.gate_identity, self.scores_key)
        return value_hash(*_behind(verdict, self.gate_identity), self.model_hash)

    def standing_verdict(self) -> Verdict | None:
        """A release is never judged again. Any other verdict stands while its key does."""
        if self.verdict is None or self.was_released:
            return self.verdict
        # A model that passed and was not released, because of a crash, is judged again: the release may have changed.
        return None if self.verdict.passed or self.verdict.key != self.verdict_key(self.verdict) else self.verdict


@dataclass(frozen=True)
class Baseline:
    """A model that a candidate is compared with."""

    name: str  # STARTING_MODEL, or the run id of a release
    scores: Scores | None  # on today's test rows
    scores_when_released: Scores | None = None
    # The groups of rows that it or the candidate trained on. They would flatter one of the two.
    trained_groups: Iterable[NDArray[np.uint64]] = ()
    damage: str | None = None  # why the release cannot be compared with
    setbacks: int = 0  # the models that were worse in total since it was released


def decide(
    recipe: Recipe,
    candidate: Candidate,
    scores: Scores | None,
    baseline: Baseline,
    best: Baseline | None = None,
    sets: Sequence[ScoredSet] = (),
    feed: Sequence[Check] = (),
) -> Verdict:
    """`best` is the best release, where that is not the baseline."""
    settings, refusal = recipe.gate, candidate.verdict if _is_refusal(candidate.verdict) else None
    if baseline.damage:
        # Without a key, the verdict lasts only until the run is next started.
        reason = f"It cannot be compared with {title_of(baseline.name)}. {baseline.damage}"
        return refusal or Verdict(
            verdict="waiting", judged=False, reason=reason, metric=settings.metric, baseline=baseline.name, rows=0
        )
    left_out = _leaked(scores, baseline)
    rivals = [Rival(baseline.name, baseline.scores, left_out)] if baseline.scores else []
    if rivals and best and best.scores:
        rivals.append(Rival(best.name, best.scores, _leaked(scores, best), is_best=True))

    checks = set_checks(sets, settings.confidence)
    breached = any(not check.passed and check.value is not None for check in checks)
    if settings.safeguards:
        checks += safeguard_checks(settings, scores, rivals, sets, baseline.setbacks)
        if scores and best and not best.scores:
            why = f"It cannot be compared with {title_of(best.name, is_best=True)}. {best.damage}"
            checks.append(unchecked_best(best.name, settings.metric, why))
        checks += feed
    # Test rows that are split from the feed go bad with it.
    if not recipe.data.test and (changed := changed_answers(baseline.scores_when_released, scores)):
        checks.append(changed)

    doubt, negligible = _objections(checks), GATE_METRIC if settings.safeguards else None
    verdict = judge(settings, scores, baseline.scores, baseline.name, left_out, doubt, negligible)
    if verdict.verdict == "refused" and doubt:
        verdict.reason += f" {doubt}"
    if breached:
        verdict.verdict, verdict.judged = "refused", True
    if refusal and not verdict.judged:
        return refusal
    verdict.checks += checks
    fallen = [check.reason for check in checks if check.kind == "slice" and check.passed and check.gain]
    verdict.reason = " ".join([verdict.reason, _blind_spot(verdict), *fallen])
    verdict.best = _best_after(recipe, scores, best or baseline, rivals)
    # What is missing here can be restored without a change in the candidate's own scores.
    lacks_evidence = any(map(_lacks_evidence, checks))
    verdict.key = "" if lacks_evidence and not _was_found_worse(verdict) else candidate.verdict_key(verdict)
    return verdict


def is_setback(verdict: Verdict) -> bool:
    """Whether the model was worse on all test rows than the current or the best release."""
    totals = (check for check in verdict.checks if check.kind in ("gate metric", "best release"))
    return any(not check.passed and (check.gain or 0) < 0 for check in totals)


def _is_refusal(verdict: Verdict | None) -> bool:
    return verdict is not None and verdict.verdict == "refused"


def _was_found_worse(verdict: Verdict) -> bool:
    return _is_refusal(verdict) or any(not check.passed and check.gain is not None for check in verdict.checks)


def _behind(verdict: Verdict, gate_identity: list[Any]) -> Iterator[Any]:
    """Without the slices and sets that the model did not fail on. They can only add checks, so they clear nothing."""
    failed = [(check.kind, check.subject) for check in verdict.checks if not check.passed]
    for part in gate_identity:
        match part:
            case ("slices", columns):
                slices = [subject for kind, subject in failed if kind == "slice"]
                if kept := [name for name in columns if any(one.startswith(f"{name}: ") for one in slices)]:
                    yield "slices", kept
            case ("sets", sets):
                if breached := {name: one for name, one in sets.items() if ("set", name) in failed}:
                    yield "sets", breached
            case _:
                yield part


def _lacks_evidence(check: Check) -> bool:
    return not check.passed and (not check.rows if check.kind == "feed" else check.value is None)


def _leaked(scores: Scores | None, baseline: Baseline) -> set[str]:
    tested = np.array([int(row.group, 16) for row in scores.rows] if scores else [], dtype=np.uint64)
    return {f"{group:016x}" for groups in baseline.trained_groups for group in tested[np.isin(tested, groups)]}


def _objections(checks: Sequence[Check]) -> str | None:
    # What refuses comes first, and then what names the cause most closely.
    order = ("set", "feed", "slice", "best release", "other metric")
    failed = sorted((check for check in checks if not check.passed), key=lambda check: order.index(check.kind))
    reasons = [check.reason for check in failed]
    if (more := len(reasons) - _REASONS_SHOWN) > 1:
        reasons[_REASONS_SHOWN:] = [f"{more:,} more checks failed."]
    return " ".join(reasons) or None


def _blind_spot(verdict: Verdict) -> str:
    if verdict.could_miss is None:
        return "These rows could hide a loss of any size."
    if not verdict.could_miss:
        return "On all test rows together, it is very unlikely to be worse."
    return f"On all test rows together, its {verdict.metric} could be worse by up to {verdict.could_miss:.2g}."


def _best_after(recipe: Recipe, scores: Scores | None, holder: Baseline, rivals: Sequence[Rival]) -> str | None:
    """The release that stays the best if this model is released. None where this model becomes it."""
    rival = next((rival for rival in rivals if rival.name == holder.name), None)
    if holder.name == STARTING_MODEL or (scores and rival and is_measurably_better(recipe.gate, scores, rival)):
        return None
    return holder.name
