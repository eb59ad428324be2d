"""Everything that is said about a finished run, gathered for the report, the terminal and the model card."""

from dataclasses import dataclass
from pathlib import Path

from ..recipes import Recipe
from .records import DataSummary, RunResult, Scores, StartingModel, Training


@dataclass(frozen=True)
class RunSummary:
    result: RunResult
    recipe: Recipe
    start: StartingModel
    data: DataSummary
    training: Training
    before: Scores | None  # None when the run has no test rows
    after: Scores | None
    # Columns: step, epoch, loss, grad_norm, learning_rate, eval_loss and a method's own; a cell may be empty.
    metrics_csv: Path
    release: Scores | None = None  # of the release that the gate compared it with
