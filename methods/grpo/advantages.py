"""How much better each answer is than the others of its group, as TRL's GRPOTrainer works it out."""

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]  # (prompts, answers); NaN for an answer that no reward applies to

_SMALLEST_SPREAD = 1e-4


def advantages(rewards: Values, scale: str) -> Values:
    """Exactly 0 for a group whose rewards are equal, and for an answer without one."""
    known = np.ma.masked_invalid(rewards)
    centred = known - known.mean(axis=1, keepdims=True)
    if scale != "none":
        centred /= known.std(axis=1 if scale == "group" else None, ddof=1, keepdims=True) + _SMALLEST_SPREAD
    return np.where(are_equal(rewards)[:, None], 0.0, centred.filled(0.0))


def are_equal(rewards: Values) -> NDArray[np.bool_]:
    """For each group."""
    known = np.ma.masked_invalid(rewards)
    return np.ma.filled(known.max(axis=1) == known.min(axis=1), True)
