"""Records the course of training: in metrics.csv, in the trackers, and as checkpoints on the Hub."""

import csv
import io
import logging
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ..integrations.hub_checkpoints import CheckpointUploader
from ..integrations.tracking import open_trackers
from ..recipes import Recipe
from ..store.checkpoints import History
from ..store.files import write_text
from ..store.runs import Run

logger = logging.getLogger(__name__)

_FIRST_COLUMNS = ("step", "epoch", "loss", "grad_norm", "learning_rate", "eval_loss")
_SECONDS_BETWEEN_WRITES = 10


def by_step(history: History) -> list[dict[str, Any]]:
    rows: dict[int, dict[str, Any]] = {}
    for entry in history:
        if "train_runtime" not in entry:
            rows.setdefault(entry["step"], {}).update(entry)
    return list(rows.values())


def write_metrics(path: Path, history: History) -> None:
    """Written whole from the Trainer's log, so the steps that a crash undid are not in it twice."""
    rows = by_step(history)
    text = io.StringIO()
    # Sorted, since a log that was read back from a checkpoint has its keys in another order.
    others = sorted({name for row in rows for name in row} - set(_FIRST_COLUMNS))
    writer = csv.DictWriter(text, [*_FIRST_COLUMNS, *others])
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())


class Tracking(TrainerCallback):
    """For the main process only."""

    def __init__(self, recipe: Recipe, run: Run) -> None:
        self.run = run
        self.trackers = open_trackers(recipe, run)
        self.uploader = CheckpointUploader(recipe.hub, run.id, run.staged_uploads) if recipe.hub.checkpoints else None
        self._written = 0.0

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "eval_loss" in logs:
            # Where there is a reward, the loss is only its negative.
            name = "reward" if "eval_reward" in logs else "loss"
            logger.info("Step %d: validation %s %.4f", state.global_step, name, logs[f"eval_{name}"])
        # A step that is about to be validated goes to a tracker once, with both.
        if "eval_loss" in logs or not control.should_evaluate:
            self._send(state.log_history[-3:])
        if time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES:
            write_metrics(self.run.metrics, state.log_history)
            self._written = time.monotonic()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._send(state.log_history)

    def _send(self, history: History) -> None:
        for tracker in self.trackers:
            tracker.log_steps(by_step(history))

    def upload(self, checkpoint: Path) -> None:
        if self.uploader:
            self.uploader.submit(checkpoint)

    def close(self, history: History, wait_for_uploads: bool) -> list[str]:
        """Returns warnings."""
        write_metrics(self.run.metrics, history)
        for tracker in self.trackers:
            tracker.close()
        warnings = [warning for tracker in self.trackers for warning in tracker.warnings]
        return warnings + (self.uploader.close() if self.uploader and wait_for_uploads else [])
