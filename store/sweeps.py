"""The result of a sweep, and the folder that holds it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from ..recipes import Recipe
from .files import path_in_folder, value_hash
from .locations import PortablePath, local_path
from .mirror import upload_loose
from .records import Record, RunResult, StoredRecord

TrialStatus = Literal["won", "lost", "pruned", "diverged", "failed"]


class Trial(Record):
    number: int
    run_id: str | None  # None if it failed before it had a run
    settings: dict[str, Any]
    status: TrialStatus
    steps: int  # those that it took
    unpruned_steps: int
    score: float | None  # the last of `scores` that it reached; None if it diverged or failed
    scores: list[float | None]  # at each of the sweep's `stages`
    # Against the winner, at the last stage at which both were scored. Above 0 is better.
    gain: float | None = None
    interval: tuple[float, float] | None = None  # of the gain; None on too few rows
    within_noise: bool | None = None  # the validation rows do not show that it differs from the winner


class Search(Record):
    """What a sweep found on the validation rows."""

    name: str
    metric: str
    lower_is_better: bool
    rows: int  # validation rows
    confidence: float
    stages: list[float]  # the shares of their steps after which trials were scored
    trials: list[Trial]
    winner: int  # its number
    baseline: int | None  # the number of the trial that has the recipe's own settings
    steps: int
    unpruned_steps: int
    warnings: list[str]
    recipe: PortablePath  # the winner's
    report: PortablePath


class SweepResult(Search, StoredRecord):
    """What `sweep_flow` returns."""

    file_name = "sweep.json"

    result: RunResult  # the winner's


@dataclass(frozen=True)
class SweepFolder:
    folder: Path

    report = path_in_folder("report.html")
    winning_recipe = path_in_folder("winner.yaml")

    @classmethod
    def of(cls, recipe: Recipe, *identity: Any) -> Self:
        return cls(local_path(recipe.output_dir) / "sweeps" / f"{recipe.release_name}-{value_hash(*identity)[:10]}")

    def upload(self) -> None:
        for file in (self.winning_recipe, self.report, self.folder / SweepResult.file_name):
            if file.is_file():
                upload_loose(file)
