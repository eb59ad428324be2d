"""The registry of a line of releases: the current one and those before it."""

from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from pydantic import Field

from .files import locked
from .records import Record, StoredRecord


class Release(Record):
    run_id: str
    released_at: datetime


class Registry(StoredRecord):
    """registry.json. Runs are named by id, so the folder can move."""

    current: str | None = None
    releases: list[Release] = Field(default_factory=list)  # oldest first

    @classmethod
    def of(cls, line: Path) -> Self:
        return cls.read_if_present(line / "registry.json") or cls()

    def has_released(self, run_id: str) -> bool:
        return any(release.run_id == run_id for release in self.releases)


def deciding_releases(line: Path) -> AbstractContextManager[None]:
    """The lock under which the current release is compared with and replaced."""
    return locked(line / ".registry.lock", f"the releases of {line.name}")


def release(line: Path, run_id: str) -> Registry:
    """Make a run current, unless it has been released before. The caller holds `deciding_releases`."""
    registry = Registry.of(line)
    if not registry.has_released(run_id):
        registry.releases.append(Release(run_id=run_id, released_at=datetime.now(UTC)))
        registry.current = run_id
        registry.write(line / "registry.json")
    return registry
