"""How a recipe names a reward model's run as a metric or a reward: `reward-model:RUN`."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple, Self

PREFIX = "reward-model:"
_PARTS = re.compile(r"(?s)(?P<location>.*?)(@(?P<weights>[0-9a-f]{16}))?(:(?P<name>[^:/]+))?")
_BELOW_THE_NAME = re.compile(r"(/[0-9a-f]{10}(-\d+)?(/model)?|/current)$")


class NamedRewardModel(NamedTuple):
    """Written in full, it is `reward-model:LOCATION@WEIGHTS:NAME`. So it ends as `module:function` does."""

    location: str  # a recipe's name, a run id, a folder or a URL
    weights: str | None  # their hash, once the location is pinned to one run
    name: str  # under which its scores are filed

    @classmethod
    def in_text(cls, reference: str) -> Self | None:
        if not reference.startswith(PREFIX):
            return None
        parts = _PARTS.fullmatch(reference.removeprefix(PREFIX))
        assert parts
        location = parts["location"].rstrip("/")
        return cls(location, parts["weights"], parts["name"] or PurePosixPath(_BELOW_THE_NAME.sub("", location)).name)

    @property
    def is_path(self) -> bool:
        return "/" in self.location

    def __str__(self) -> str:
        weights = f"@{self.weights}" if self.weights else ""
        return PREFIX + self.location + (f"{weights}:{self.name}" if weights or self.name != self.location else "")
