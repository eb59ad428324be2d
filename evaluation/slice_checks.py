"""The safeguard that looks for a class, or a value of a column, on which the candidate is worse."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..recipes.base import GateSettings
from ..store.records import CLASS, Check, RowScore, Scores
from .margins import SLICE
from .rivals import STARTING_MODEL, Rival
from .statistics import CLASS_ACCURACY, Claim, Paired, corrected_p_values

# A slice that lost this much on this many rows is named, even where chance could explain it.
_FALLEN_BY, _FALLEN_ROWS = 0.5, 4


@dataclass(frozen=True)
class _Slice:
    column: str
    value: str
    rival: Rival
    claim: Claim


def slice_checks(settings: GateSettings, candidate: Scores, rivals: Sequence[Rival], level: float) -> list[Check]:
    """A failed check for each slice that is worse, and a passed one for each column without any.

    `level` is the chance that any fails where the models are equally good.
    """
    slices: list[_Slice] = []
    trials: list[tuple[Claim, Sequence[_Slice]]] = []  # each claim, with the slices that it is about
    for rival in rivals:
        for column, paired, tolerance in _columns(settings, candidate, rival):
            own = _slices(column, paired, rival, tolerance)
            slices += own.values()
            suspects = own
            if column == CLASS and rival.name == STARTING_MODEL:
                suspects = {value: own[value] for value in own.keys() - _guessed_classes(paired)}
            trials += [(one.claim, [one]) for one in own.values() if one.value in suspects]
            if column == CLASS:
                trials += _confused_pairs(paired, suspects)
    p_values = corrected_p_values([claim for claim, _ in trials])
    worse: dict[tuple[str, str], _Slice] = {}
    for (_, concerned), p_value in zip(trials, p_values, strict=True):
        for one in concerned if p_value <= level else ():
            if one.claim.paired.gain < -one.claim.margin:
                worse.setdefault((one.column, one.value), one)
    checks = [_failed(one, settings) for one in sorted(worse.values(), key=lambda one: one.claim.paired.gain)]
    for column in dict.fromkeys(one.column for one in slices):
        if not any(column == failed for failed, _ in worse):
            checks.append(_passed(column, [one for one in slices if one.column == column]))
    unproven = [one for _, (one, *more) in trials if not more and (one.column, one.value) not in worse]
    if fallen := [one for one in unproven if _has_fallen(one.claim)]:
        checks.append(_unproven(min(fallen, key=lambda one: one.claim.paired.gains().sum()), settings))
    return checks


def _has_fallen(claim: Claim) -> bool:
    paired = claim.paired
    return paired.is_share and len(paired.groups) >= _FALLEN_ROWS and paired.gain < -max(_FALLEN_BY, claim.margin)


def _columns(settings: GateSettings, candidate: Scores, rival: Rival) -> Iterator[tuple[str, Paired, float]]:
    """Each column, with each metric that judges its slices, and the tolerance in that metric."""
    own, accuracy = rival.paired(settings.metric, candidate), rival.paired(CLASS_ACCURACY, candidate)
    # Without metrics of the answer, only a few rows are answered.
    accuracy = accuracy if accuracy and (not own or 2 * len(accuracy.rows) > len(own.rows)) else None
    # gate.tolerance is in the gate's unit, which a loss or a cost does not share with an accuracy.
    of_accuracy = settings.tolerance if own and own.is_share else 0
    own = None if own is None or own.is_whole else own
    for column in dict.fromkeys(name for row in candidate.rows for name in row.slices):
        metrics = [own or accuracy]
        if column == CLASS and own and accuracy:
            # A class's loss moves with the seed while its answers stay right. And valid JSON can hold a wrong label.
            metrics = [own, accuracy] if own.is_share else [accuracy]
        yield from ((column, one, settings.tolerance if one is own else of_accuracy) for one in metrics if one)


def _slices(column: str, paired: Paired, rival: Rival, tolerance: float) -> dict[str, _Slice]:
    rows = defaultdict(list)
    for both in paired.rows:
        if column in both[0].slices:
            rows[both[0].slices[column]].append(both)
    parts = {value: replace(paired, rows=members) for value, members in rows.items()}
    return {
        value: _Slice(column, value, rival, Claim(part, max(tolerance, SLICE.on(part)), paired))
        for value, part in parts.items()
    }


def _confused_pairs(paired: Paired, classes: dict[str, _Slice]) -> Iterator[tuple[Claim, Sequence[_Slice]]]:
    """Two classes that are taken for each other are also tested as one, since each alone may have too few rows.

    Either model's mistakes count. A choice by the candidate's alone would favour pairs on which it was unlucky.
    """
    mistakes = Counter(
        (ours.slices.get(CLASS), answer)
        for ours, theirs in paired.rows
        for answer in {ours.answer_class, theirs.answer_class}
    )
    for (label, answer), count in mistakes.items():
        if label in classes and answer in classes and label < answer and min(count, mistakes[answer, label]) >= 2:
            one, other = classes[label].claim, classes[answer].claim
            both = replace(paired, rows=[*one.paired.rows, *other.paired.rows])
            yield Claim(both, max(one.margin, other.margin), paired), [classes[label], classes[answer]]


def _guessed_classes(paired: Paired) -> set[str]:
    """A model that gives one label to every row gets that class right, and knows nothing. Its F1 shows that."""

    def f1(rows: Sequence[RowScore]) -> dict[str, float]:
        labels = [(row.slices[CLASS], row.answer_class) for row in rows if CLASS in row.slices]
        seen, right = Counter(label for both in labels for label in both), Counter(a for a, b in labels if a == b)
        return {label: 2 * right[label] / seen[label] for label, _ in labels}

    ours, theirs = (f1(rows) for rows in zip(*paired.rows, strict=True))
    return {label for label, value in ours.items() if value > theirs.get(label, 0)}


def _failed(one: _Slice, settings: GateSettings) -> Check:
    paired = one.claim.paired
    where = f' on {one.column} "{one.value}"'
    check = one.rival.check("slice", f"{one.column}: {one.value}", paired, settings.confidence, False, where)
    instead = Counter(ours.answer_class for ours, _ in paired.rows if ours.answer_class not in (None, one.value))
    if one.column == CLASS and instead:
        ((label, count),) = instead.most_common(1)
        check.reason = f'{check.reason.removesuffix(".")}, and it answers "{str(label)[:80]}" on {count:,} of them.'
    return check


def _unproven(one: _Slice, settings: GateSettings) -> Check:
    check = one.rival.check("slice", f"{one.column}: {one.value}", one.claim.paired, settings.confidence, True)
    check.reason = (
        f'On {one.column} "{one.value}" its {check.metric} fell from {check.baseline_value:.2g} to {check.value:.2g}, '
        f"but {one.claim.paired.size} are too few to rule out chance."
    )
    return check


def _passed(column: str, slices: Sequence[_Slice]) -> Check:
    first = slices[0]
    alike = [one for one in slices if one.claim.among is first.claim.among]
    titles = " or ".join(dict.fromkeys(one.rival.title for one in slices))
    return Check(
        kind="slice",
        subject=f"each {column}",
        metric=first.claim.paired.metric,
        baseline=first.rival.name,
        rows=sum(len(one.claim.paired.rows) for one in alike),
        passed=True,
        reason=f"On none of the {len(alike):,} values of {column} is it measurably worse than {titles}.",
    )
