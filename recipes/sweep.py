"""The settings of `tuneyard sweep`."""

import math
import re
from typing import Any

from pydantic import Field, field_validator

from .fields import Settings, flattened

_RANGE_KEYS = ("low", "high", "log")
_OTHER_TOOLS_KEYS = ("min", "max", "values", "distribution")  # as in a W&B sweep
_EXAMPLE = "a list of choices such as [8, 32], or a range such as {low: 1e-5, high: 1e-3, log: true}"


class SweepSettings(Settings):
    trials: int = Field(8, ge=2, le=1000, description="The maximum number of trials.")
    space: dict[str, Any] = Field(
        default_factory=dict,
        description="The recipe keys to search. Each has a list of choices, or a range as `{low: 1e-5, high: 1e-3, "
        "log: true}`. Default: the learning rate, from a fifth of the recipe's to 20 times it.",
    )
    metric: str | None = Field(
        None, description="The metric that ranks the trials on the validation rows. Default: `gate.metric`."
    )
    prune: bool = Field(True, description="Stop the weaker trials after a quarter and after half of their steps.")

    @field_validator("space")
    @classmethod
    def _by_dotted_key(cls, given: dict[str, Any]) -> dict[str, Any]:
        """An override arrives as nested tables. It comes after the file's value, and replaces that."""
        space: dict[str, Any] = {}
        for key, value in flattened(given).items():
            above, _, last = key.rpartition(".")
            if above and last in _OTHER_TOOLS_KEYS:
                raise ValueError(f"{above} needs {_EXAMPLE}")
            if above and last in _RANGE_KEYS:
                space[above] = (space[above] if isinstance(space.get(above), dict) else {}) | {last: value}
            else:
                space[key] = value
        return {key: _checked(key, value) for key, value in space.items() if value is not None}


def _checked(key: str, values: Any) -> Any:
    if isinstance(values, dict):
        return _checked_range(key, values)
    if not isinstance(values, list) or not values:
        raise ValueError(f"{key} needs {_EXAMPLE}")
    if any(re.search(r"://\S*\?", str(value)) for value in values):
        raise ValueError(f"{key} has a URL with a ?, which may hold a secret. Download the file, and name its path")
    return [value for place, value in enumerate(values) if value not in values[:place]]


def _checked_range(key: str, given: dict[str, Any]) -> dict[str, Any]:
    low, high, log = _number(given.get("low")), _number(given.get("high")), given.get("log", False)
    if low is None or high is None or not isinstance(log, bool):
        raise ValueError(f"{key} needs {_EXAMPLE}")
    if low >= high:
        raise ValueError(f"the range of {key} is empty. Make low less than high")
    if log and low <= 0:
        raise ValueError(f"the range of {key} is logarithmic, so it cannot reach 0. Raise low, or remove log")
    return {"low": low, "high": high, "log": log}


def _number(value: Any) -> float | None:
    """Other YAML readers than ours take 1e-5 for text."""
    try:
        number = value if type(value) in (int, float) else float(str(value))
    except ValueError:
        return None
    return number if math.isfinite(number) else None
