"""What every experiment tracker offers. Nothing that a tracker does can fail a run."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

logger = logging.getLogger(__name__)


class Tracker(ABC):
    """One run of the tracker's for one of ours. Opening it again, after a retry or for the results, continues it."""

    name: ClassVar[str]

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._next_step = 0

    def log_steps(self, rows: list[dict[str, Any]]) -> None:
        """Send the rows of metrics.csv that the tracker does not have yet."""
        for row in rows:
            if row["step"] >= self._next_step:
                with self.harmless("stopped taking points"):
                    self._log(row["step"], {_name(key): value for key, value in row.items() if key != "step"})
                    self._next_step = row["step"] + 1

    @abstractmethod
    def _log(self, step: int, values: dict[str, float]) -> None: ...

    @abstractmethod
    def summarise(self, values: dict[str, Any]) -> None:
        """Send scores, which are floats, and other facts such as the verdict. The run has then ended."""

    @abstractmethod
    def close(self) -> None: ...

    @contextmanager
    def harmless(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # The error's own text is left out: it may quote an API key.
            self.warn(f"{what} ({type(error).__name__})")

    def warn(self, what: str) -> None:
        if (warning := f"{self.name} {what}.") not in self.warnings:
            logger.warning(warning)
            self.warnings.append(warning)


def _name(key: str) -> str:
    return f"eval/{key.removeprefix('eval_')}" if key.startswith("eval_") else f"train/{key}"
