"""A model that the candidate is compared with, and the check that such a comparison leaves."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ..store.records import FEWEST_GROUPS, Check, Scores
from .statistics import Paired, pair, same_units

STARTING_MODEL = "starting model"
ALL_ROWS = "all test rows"


@dataclass(frozen=True)
class Rival:
    name: str  # STARTING_MODEL, or the run id of a release
    scores: Scores
    left_out: Collection[str] = ()  # the groups that it or the candidate trained on
    is_best: bool = False  # the best release, where that is not the current one

    @property
    def title(self) -> str:
        return title_of(self.name, self.is_best)

    def paired(self, metric: str, candidate: Scores) -> Paired | None:
        paired = pair(metric, candidate, self.scores, self.left_out)
        return paired if paired.rows and same_units(metric, candidate, self.scores) else None

    def obstacle(self, metric: str, candidate: Scores) -> str | None:
        """Why no interval can be drawn, if there is a reason."""
        if not same_units(metric, candidate, self.scores):
            return f"Its tokenizer differs from that of {self.title}, so their {metric} cannot be compared."
        groups = len(pair(metric, candidate, self.scores, self.left_out).groups)
        if groups < FEWEST_GROUPS:
            needed = f"{FEWEST_GROUPS} distinct {candidate.unit(metric)}s with {metric}"
            return f"A comparison with {self.title} takes {needed}, not {groups}."
        return None

    def check(self, kind: Any, subject: str, paired: Paired, confidence: float, passed: bool, where: str = "") -> Check:
        """`where` follows the metric's name in the sentence."""
        found = paired.comparison(confidence)
        if not passed:
            finding = "measurably worse than"
        elif found.interval and found.interval[0] > 0:
            finding = "better than"
        else:
            finding = "not worse, beyond chance and its margin, than"
        reason = (
            f"Its {found.metric}{where} is {finding} that of {self.title}: "
            f"{found.value:.4g} against {found.baseline_value:.4g} on {paired.size}."
        )
        return Check(kind=kind, subject=subject, baseline=self.name, passed=passed, reason=reason, **found.model_dump())


def title_of(name: str, is_best: bool = False) -> str:
    if name == STARTING_MODEL:
        return "the starting model"
    return f"the {'best earlier' if is_best else 'current'} release ({name})"
