"""What a release line records: its releases, and the model that each Hub repository holds."""

from datetime import UTC, datetime, timedelta
from typing import Literal

from pydantic import Field

from ..errors import UserError
from ..recipes.base import HubSettings
from .records import Record, StoredRecord


class Release(Record):
    run_id: str
    released_at: datetime
    rolled_back_at: datetime | None = None
    model_hash: str | None = None  # None in the first release's files
    best: str | None = None  # the best release while this one is current; None means itself


class Change(Record):
    """The newest change of release, until all that follows from it is done: the link, the results, the Hub, the event.

    It is written in one step with `current`, so a command that is killed has either changed nothing or left this.
    """

    kind: Literal["passed", "promoted", "rolled back"]
    replaced: str | None  # the run that was current
    hubs: list[HubSettings]  # the repositories that must hold the current model
    began: datetime = Field(default_factory=lambda: datetime.now(UTC))
    announced: bool = False
    # "failed": a push failed. "done": a rollback whose result was not shown. Its repeat must not go further back.
    state: Literal["started", "failed", "done"] = "started"

    def awaits_its_repeat(self) -> bool:
        """Whether a `rollback` now is this one again. A day after it was finished, it is meant as a new one."""
        is_old = self.state == "done" and datetime.now(UTC) - self.began > timedelta(days=1)
        return self.kind == "rolled back" and not is_old


class Registry(StoredRecord):
    """The current release and those before it. Runs are named by id, so the folder can move."""

    file_name = "registry.json"

    current: str | None = None
    releases: list[Release] = Field(default_factory=list)  # oldest first
    change: Change | None = None

    @property
    def standing(self) -> list[str]:
        """The runs whose release has not been rolled back, oldest first. The last is current."""
        return [release.run_id for release in self.releases if release.rolled_back_at is None]

    @property
    def best(self) -> str | None:
        """The release that a new model is also compared with, so that small losses cannot add up."""
        current = next((release for release in reversed(self.releases) if release.rolled_back_at is None), None)
        return current.best if current and current.best in self.standing else self.current

    def has_released(self, run_id: str) -> bool:
        return any(release.run_id == run_id for release in self.releases)

    def is_rolled_back(self, run_id: str) -> bool:
        return self.has_released(run_id) and run_id not in self.standing

    def rollback_target(self, run_id: str | None = None) -> str:
        """The release before the current one, or `run_id` if it is an earlier one."""
        earlier = self.standing[:-1]
        none = "There is no earlier release to go back to."
        if run_id is not None and run_id not in earlier:
            if self.is_rolled_back(run_id):
                raise UserError(f"Run {run_id} was rolled back. `tuneyard promote {run_id}` releases it again.")
            what = "the current release" if run_id == self.current else "no earlier release"
            choices = f"Choose from {', '.join(reversed(earlier))}." if earlier else none
            raise UserError(f"Run {run_id} is {what}. {choices}")
        if not earlier:
            raise UserError(f"{none} `tuneyard promote RUN` releases any run.")
        return run_id or earlier[-1]

    def release(
        self,
        run_id: str,
        model_hash: str,
        kind: Literal["passed", "promoted"],
        hub: HubSettings,
        best: str | None = None,
    ) -> None:
        """`best` is the earlier release that stays the best. Without it, this one is."""
        self.change = Change(kind=kind, replaced=self.current, hubs=[hub] if hub.repo_id else [])
        self.releases.append(Release(run_id=run_id, released_at=datetime.now(UTC), model_hash=model_hash, best=best))
        self.current = run_id

    def roll_back(self, run_id: str, pushes: "Pushes") -> None:
        """Withdraw every release after that of `run_id`, which becomes the best."""
        later = self.standing[self.standing.index(run_id) + 1 :]
        for release in self.releases:
            if release.run_id in later:
                release.rolled_back_at = release.rolled_back_at or datetime.now(UTC)
            elif release.run_id == run_id:
                release.best = None
        hubs = [push.hub for push in pushes.repos.values() if self.is_rolled_back(push.run_id) or not push.url]
        self.change = Change(kind="rolled back", replaced=self.current, hubs=hubs)
        self.current = run_id


class Push(Record):
    run_id: str
    gguf: str | None = None  # the type of the GGUF file that went with it
    hub: HubSettings
    url: str | None = None  # None while the push is under way, or after it failed: the repository may hold either model


class Pushes(StoredRecord):
    """What each Hub repository holds now."""

    file_name = "hub.json"

    repos: dict[str, Push] = Field(default_factory=dict)
