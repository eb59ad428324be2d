"""The registry of a line of releases: the current one and those before it."""

import logging
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from pydantic import Field

from ..errors import UserError
from .files import link_to, locked
from .records import Record, StoredRecord

logger = logging.getLogger(__name__)


class Release(Record):
    run_id: str
    released_at: datetime
    rolled_back_at: datetime | None = None


class Registry(StoredRecord):
    """registry.json. Runs are named by id, so the folder can move."""

    can_be_made_again = False

    current: str | None = None
    releases: list[Release] = Field(default_factory=list)  # oldest first

    @classmethod
    def of(cls, line: Path) -> Self:
        return cls.read_if_present(line / "registry.json") or cls()

    @property
    def standing(self) -> list[str]:
        """The runs whose release has not been rolled back, oldest first. The last is current."""
        return [release.run_id for release in self.releases if release.rolled_back_at is None]

    def has_released(self, run_id: str) -> bool:
        return any(release.run_id == run_id for release in self.releases)

    def is_rolled_back(self, run_id: str) -> bool:
        return self.has_released(run_id) and run_id not in self.standing

    def rollback_target(self, run_id: str | None = None) -> str:
        """The release before the current one, or `run_id` if it is an earlier one."""
        earlier = self.standing[:-1]
        if not earlier:
            raise UserError("There is no earlier release to go back to. `tuneyard promote RUN` releases any run.")
        if run_id not in (None, *earlier):
            raise UserError(f"Run {run_id} is no earlier release. Choose from {', '.join(reversed(earlier))}.")
        return run_id or earlier[-1]


def deciding_releases(line: Path) -> AbstractContextManager[None]:
    """The lock under which the current release is compared with and replaced."""
    return locked(line / ".registry.lock", f"the releases of {line.name}")


def release(line: Path, run_id: str) -> Registry:
    """Make a run current. The caller holds `deciding_releases`."""
    registry = Registry.of(line)
    registry.releases.append(Release(run_id=run_id, released_at=datetime.now(UTC)))
    return _with_current(line, registry, run_id)


def roll_back(line: Path, run_id: str) -> Registry:
    """Withdraw every release after that of `run_id`. The caller holds `deciding_releases`."""
    registry = Registry.of(line)
    for entry in reversed(registry.releases):
        if entry.rolled_back_at is None:
            if entry.run_id == run_id:
                break
            entry.rolled_back_at = datetime.now(UTC)
    return _with_current(line, registry, run_id)


def link_current(line: Path, registry: Registry) -> None:
    """Point `current` at the current model. A kill may have come between the registry and the link."""
    if registry.current:
        try:
            link_to(Path(registry.current) / "model", line / "current")
        except OSError as error:
            logger.warning("%s cannot be linked (%s). registry.json names the current run.", line / "current", error)


def _with_current(line: Path, registry: Registry, run_id: str) -> Registry:
    registry.current = run_id
    registry.write(line / "registry.json")
    link_current(line, registry)
    return registry
