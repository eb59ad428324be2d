"""Sends a run's course, its results and its release to the trackers that its recipe names."""

import csv
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..recipes import Recipe
from ..store.files import value_hash, write_text
from ..store.records import RunResult
from ..store.runs import ReleaseLine, Run
from ..store.trials import TrialOutcome
from .mlflow_log import MlflowLog, check_mlflow
from .tensorboard_log import TensorBoardLog
from .tracker import Tracker
from .wandb_log import WandbLog, check_wandb


def check_trackers(recipe: Recipe) -> None:
    check_wandb(recipe.wandb)
    check_mlflow(recipe.mlflow)


def open_trackers(recipe: Recipe, run: Run, wandb_key: str | None = None) -> list[Tracker]:
    return [
        *([WandbLog(recipe, run, wandb_key)] if recipe.wandb.project else []),
        *([MlflowLog(recipe, run)] if recipe.mlflow.experiment else []),
        *([TensorBoardLog(run)] if recipe.tensorboard else []),
    ]


def send_results(recipe: Recipe, run: Run, result: RunResult, wandb_key: str | None) -> None:
    """Send the test metrics, the verdict, and any steps that a tracker lacks. Once for each result."""
    _send_once(recipe, run, _summary(result), run.tracked_results, wandb_key)
    if recipe.mlflow.experiment:
        _move_alias(recipe, run.release_line)


def send_trial(sweep: Recipe, run: Run, outcome: TrialOutcome, wandb_key: str | None) -> None:
    """Send what became of a sweep's trial. A loser gets no result, so MLflow would show it as running for ever."""
    score = {} if outcome.score is None else {f"sweep/{outcome.metric}": outcome.score}
    # TensorBoard's log is written anew each time, and would lose any test metrics.
    recipe = run.recipe().model_copy(update={"wandb": sweep.wandb, "mlflow": sweep.mlflow, "tensorboard": False})
    _send_once(recipe, run, score | {"trial": outcome.status}, run.tracked_trial, wandb_key)


def _send_once(recipe: Recipe, run: Run, summary: dict[str, Any], mark: Path, wandb_key: str | None) -> None:
    others = recipe.model_dump(include={"mlflow", "tensorboard"}, exclude_defaults=True)
    key = value_hash(summary, recipe.wandb.model_dump(), *others.items())
    if not (mark.is_file() and mark.read_text() == key) and (trackers := open_trackers(recipe, run, wandb_key)):
        for tracker in trackers:
            _send(tracker, run, summary)
        if not any(tracker.warnings for tracker in trackers):
            write_text(mark, key)


def follow_release(releases: ReleaseLine) -> None:
    """During `promote` or `rollback`. The new release's recipe says which MLflow to tell, or else the old one's."""
    registry = releases.registry()
    for run_id in filter(None, (registry.current, registry.change.replaced if registry.change else None)):
        with suppress(UserError):
            if (recipe := releases.run(run_id).recipe()).mlflow.experiment:
                return _move_alias(recipe, releases, with_results=True)


def _move_alias(recipe: Recipe, releases: ReleaseLine, with_results: bool = False) -> None:
    if (current := releases.registry().current) is None or releases.run(current).damage(needs_scores=False):
        return
    run = releases.run(current)
    log = MlflowLog(run.recipe().model_copy(update={"mlflow": recipe.mlflow}), run)
    if with_results and (result := run.result()):
        _send(log, run, _summary(result))
    log.make_current()


def _summary(result: RunResult) -> dict[str, Any]:
    scores = {"before": result.metrics.before, "after": result.metrics.after}
    values = {f"test/{name}_{side}": value for side, metrics in scores.items() for name, value in metrics.items()}
    return values | {"verdict": result.gate.verdict, "released": result.released}


def _send(tracker: Tracker, run: Run, summary: dict[str, Any]) -> None:
    with tracker.harmless("did not get the steps"), run.metrics.open(encoding="utf-8", newline="") as file:
        rows = [{name: float(cell) for name, cell in row.items() if cell} for row in csv.DictReader(file)]
        tracker.log_steps([row | {"step": int(row["step"])} for row in rows])
    tracker.summarise(summary)
    tracker.close()
