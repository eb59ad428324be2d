"""Paired statistics on two models' scores: a bootstrap interval, and a sign-flip test of many claims at once."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..store.records import CLASS, FEWEST_GROUPS, Record, RowScore, Scores
from .whole_metrics import WHOLE_METRICS, is_classified

Floats = NDArray[np.float64]

CLASS_ACCURACY = "class accuracy"  # no stored metric: whether a row's answer is of the row's class
_RESAMPLES, _FLIPS = 4000, 10000
_WHOLE_RESAMPLES = 1000  # each calls the metric on all rows
_DRAWS_AT_ONCE = 2**22


class Comparison(Record):
    """Two models on the rows that both have a value for."""

    metric: str
    rows: int
    value: float
    baseline_value: float
    gain: float  # above 0 is better, whichever way the metric runs
    interval: tuple[float, float] | None  # of the gain; None with fewer than FEWEST_GROUPS distinct rows


def compare(metric: str, candidate: Scores, baseline: Scores, confidence: float = 0.95) -> Comparison | None:
    """None where they share no row with that metric, or count it by different tokens. Perplexity compares as loss."""
    paired = pair(metric, candidate, baseline)
    return paired.comparison(confidence) if paired.rows and same_units(metric, candidate, baseline) else None


def compared_as(metric: str) -> str:
    """Perplexity is the exponential of the mean loss, so both order two models alike."""
    return "loss" if metric == "perplexity" else metric


def same_units(metric: str, candidate: Scores, baseline: Scores) -> bool:
    per_token = any(compared_as(metric) in row.weights for row in candidate.rows)
    return not per_token or candidate.vocabulary == baseline.vocabulary


def has_value(row: RowScore, metric: str) -> bool:
    return is_classified(row) if metric in (CLASS_ACCURACY, *WHOLE_METRICS) else metric in row.values


@dataclass(frozen=True)
class Paired:
    """Two models' results on the same rows. The rows of a group count as one draw."""

    metric: str
    sign: int  # -1 where lower is better
    rows: Sequence[tuple[RowScore, RowScore]]  # the candidate's, and the baseline's

    @cached_property
    def groups(self) -> dict[str, list[tuple[RowScore, RowScore]]]:
        groups = defaultdict(list)
        for both in self.rows:
            groups[both[0].group or str(both[0].index)].append(both)
        return dict(groups)

    @cached_property
    def _parts(self) -> Floats:
        """(rows, 4), group after group: each model's value and weight."""
        rows = [row for members in self.groups.values() for both in members for row in both]
        if self.metric == CLASS_ACCURACY:
            return np.array([(row.answer_class == row.slices[CLASS], 1.0) for row in rows]).reshape(-1, 4)
        return np.array([(row.values[self.metric], row.weights.get(self.metric, 1.0)) for row in rows]).reshape(-1, 4)

    @cached_property
    def sums(self) -> Floats:
        """(groups, 4): each model's weighted sum and weight."""
        parts, sizes = self._parts.copy(), [len(members) for members in self.groups.values()]
        parts[:, ::2] *= parts[:, 1::2]
        return np.add.reduceat(parts, np.cumsum([0, *sizes[:-1]]))

    @property
    def size(self) -> str:
        """For a sentence, as in "120 rows"."""
        return f"{len(self.rows):,} {self.rows[0][0].unit(self.metric)}s"

    @property
    def is_whole(self) -> bool:
        return self.metric in WHOLE_METRICS

    @cached_property
    def is_share(self) -> bool:
        """Whether the metric runs from 0 to 1, as an accuracy does."""
        if self.is_whole or self.metric.endswith("loss"):
            return self.is_whole
        return bool(((self._parts[:, ::2] >= 0) & (self._parts[:, ::2] <= 1)).all())

    @cached_property
    def values(self) -> tuple[float, float]:
        """The candidate's, and the baseline's."""
        ours, theirs = self._whole(self.rows) if self.is_whole else _means(self.sums.sum(axis=0))
        return float(ours), float(theirs)

    @property
    def gain(self) -> float:
        return self.sign * (self.values[0] - self.values[1])

    def gains(self, margin: float = 0.0) -> Floats:
        """Each group's part in the gain, after the candidate is granted `margin`."""
        weights = (self.sums[:, 1] + self.sums[:, 3]) / 2
        return weights * (self.sign * np.subtract(*_means(self.sums.T)) + margin)

    @cached_property
    def spread(self) -> float:
        return float(np.square(self.gains()).mean())

    def interval(self, confidence: float) -> tuple[float, float]:
        low, high = np.quantile(self._resampled_gains, [(1 - confidence) / 2, (1 + confidence) / 2])
        return float(low), float(high)

    def comparison(self, confidence: float) -> Comparison:
        return Comparison(
            metric=self.metric,
            rows=len(self.rows),
            value=self.values[0],
            baseline_value=self.values[1],
            gain=self.gain,
            interval=self.interval(confidence) if len(self.groups) >= FEWEST_GROUPS else None,
        )

    def could_miss(self, confidence: float) -> float:
        """The largest loss that these rows are compatible with."""
        # A bootstrap draws only what it saw. Two models that agree on 20 rows may still differ on a sixth of all.
        unseen = 1 - ((1 - confidence) / 2) ** (1 / len(self.groups)) if self.is_share else 0.0
        return max(0.0, -self.interval(confidence)[0], unseen - self.gain)

    @cached_property
    def _resampled_gains(self) -> Floats:
        groups = list(self.groups.values())
        if not self.is_whole:
            totals = np.concatenate([counts @ self.sums for counts in _draws(len(groups))])
            return self.sign * np.subtract(*_means(totals.T))
        random = np.random.default_rng(0)
        samples = (random.integers(len(groups), size=len(groups)).tolist() for _ in range(_WHOLE_RESAMPLES))
        values = np.array([self._whole([both for at in sample for both in groups[at]]) for sample in samples])
        return self.sign * np.subtract(*values.T)

    def _whole(self, rows: Sequence[tuple[RowScore, RowScore]]) -> tuple[float, float]:
        function = WHOLE_METRICS[self.metric]
        return function([ours for ours, _ in rows]), function([theirs for _, theirs in rows])


def pair(metric: str, candidate: Scores, baseline: Scores, left_out: Collection[str] = ()) -> Paired:
    """The rows that both models have a value for, without the groups in `left_out`."""
    metric, left_out = compared_as(metric), set(left_out)

    def scored(scores: Scores) -> dict[int, RowScore]:
        return {row.index: row for row in scores.rows if has_value(row, metric) and row.weights.get(metric, 1.0)}

    theirs = scored(baseline)
    rows = [(row, theirs[at]) for at, row in scored(candidate).items() if at in theirs and row.group not in left_out]
    return Paired(metric, -1 if metric in candidate.lower_is_better else 1, rows)


@dataclass(frozen=True)
class Claim:
    """That the candidate is worse on these rows by more than `margin`."""

    paired: Paired
    margin: float
    among: Paired | None = None  # all the rows, where `paired` is a slice of them


def corrected_p_values(claims: Sequence[Claim]) -> Floats:
    """For each claim, how often chance alone would support any of the claims as well as the rows support this one.

    If two models are equally good, either could have had the other's result on any row. So we exchange them at random
    (Westfall and Young's step-down test). That is exact on any number of rows. Claims that move together, or that
    have too few disagreements to prove anything, cost the others no power.
    """
    places: dict[str, int] = {}
    members = [np.array([places.setdefault(group, len(places)) for group in one.paired.groups]) for one in claims]
    losses = [_standardised_losses(claim) for claim in claims]
    observed = np.array([loss.sum() for loss in losses])
    if not (observed > 0).any():
        return np.ones(len(claims))
    order, reached = np.argsort(observed), np.zeros(len(claims))
    losses = [loss.astype(np.float32) for loss in losses]
    for signs in _signs(len(places)):
        strongest = np.full(signs.shape[1], -np.inf)
        for at in order:
            strongest = np.maximum(strongest, losses[at] @ signs[members[at]])
            reached[at] += np.count_nonzero(strongest >= observed[at] - 1e-4)  # a tie counts, however it was rounded
    p_values = (reached + 1) / (_FLIPS + 1)
    p_values[order[::-1]] = np.maximum.accumulate(p_values[order[::-1]])
    return np.where(observed > 0, p_values, 1.0)


def are_proven(claims: Sequence[Claim], level: float) -> list[bool]:
    """Where the models are equally good, the chance that any is proven is at most `level`."""
    level = max(level, 1 / _FLIPS)  # no p-value is smaller
    means = [claim for claim in claims if not claim.paired.is_whole]
    p_values = iter(corrected_p_values(means))

    def is_proven(claim: Claim) -> bool:
        if not claim.paired.is_whole:
            return bool(next(p_values) <= level * len(means) / len(claims))
        # No row has a value whose sign could be flipped.
        high = claim.paired.interval(1 - 2 * level / len(claims))[1]
        return len(claim.paired.groups) >= FEWEST_GROUPS and high < -claim.margin

    return list(map(is_proven, claims))


def _standardised_losses(claim: Claim) -> Floats:
    losses = -claim.paired.gains(claim.margin)
    # A few rows say little about their own spread, so that of all rows counts as much.
    usual = (claim.among or claim.paired).spread
    return losses / (np.sqrt(np.square(losses).sum() + len(losses) * usual) or 1.0)


def _means(sums: Floats) -> tuple[Floats, Floats]:
    return sums[0] / sums[1], sums[2] / sums[3]


def _block_sizes(total: int, groups: int) -> list[int]:
    """Drawing in blocks bounds the memory."""
    block = max(1, _DRAWS_AT_ONCE // groups)
    return [min(block, total - done) for done in range(0, total, block)]


def _draws(groups: int) -> Iterator[NDArray[Any]]:
    """(resamples, groups): how often each bootstrap sample holds each group."""
    random, sizes = np.random.default_rng(0), _block_sizes(_RESAMPLES, groups)
    for size in sizes:
        yield _all_draws(groups) if len(sizes) == 1 else random.multinomial(groups, np.full(groups, 1 / groups), size)


@lru_cache(maxsize=3)
def _all_draws(groups: int) -> Floats:
    """Most of a verdict's comparisons are on the same rows, and drawing takes most of their time."""
    return np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), _RESAMPLES).astype(float)


def _signs(groups: int) -> Iterator[NDArray[np.float32]]:
    """(groups, flips) of 1 and -1."""
    random = np.random.default_rng(0)
    for size in _block_sizes(_FLIPS, groups):
        bits = np.unpackbits(random.integers(256, size=(groups, -(-size // 8)), dtype=np.uint8), axis=1, count=size)
        yield (2 * bits.view(np.int8) - 1).astype(np.float32)
