"""Signs that a model is not learning from its rewards, or is learning something other than was meant."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from ..recipes.grpo import REWARD
from ..reports.wording import value
from ..store.records import Scores
from .statistics import Comparison, compare

# The columns of a training step that are read here.
EQUAL_GROUPS, CUT_OFF = "frac_reward_zero_std", "completions/clipped_ratio"
_MOST = 0.5


def of_training(steps: Mapping[str, Sequence[float]]) -> list[str]:
    """`steps` has each column's values, in the order of the steps."""
    equal, cut_off = (fmean(steps.get(name) or [0]) for name in (EQUAL_GROUPS, CUT_OFF))
    warnings = []
    if equal > _MOST:
        warnings.append(
            f"In {equal:.0%} of the groups all answers had the same reward, so they taught nothing. If the model is "
            "mostly wrong, run SFT first or give partial credit. If it is mostly right, use harder prompts."
        )
    if cut_off > _MOST:
        warnings.append(
            f"{cut_off:.0%} of the answers in training were cut off, so the rewards saw only their beginning. Raise "
            "grpo.max_new_tokens, or reward shorter answers."
        )
    return warnings


def of_scores(test: tuple[Scores, Scores], sets: Mapping[str, tuple[Scores, Scores]], confidence: float) -> list[str]:
    """Names what fell measurably while the reward rose. Each pair is the starting model's and the trained one's."""
    reward = compare(REWARD, test[1], test[0], confidence)
    if reward is None or reward.gain <= 0:
        return []
    places = {"": test} | {f" on the set {name}": both for name, both in sets.items()}
    fallen = [
        f"{found.metric}{place} got worse ({_change(found)})"
        for place, (before, after) in places.items()
        for metric in after.metrics
        if metric not in after.undirected and (found := compare(metric, after, before, confidence))
        if found.interval and found.interval[1] < 0
    ]
    if not fallen:
        return []
    return [
        f"The reward rose ({_change(reward)}), but {', and '.join(fallen)}. The model may be exploiting the reward, so "
        "read its sample answers. Tighten the reward, or raise grpo.beta."
    ]


def _change(found: Comparison) -> str:
    old, new = found.baseline_value, found.value
    return f"{value(found.metric, old, new)} to {value(found.metric, new, old)}"
