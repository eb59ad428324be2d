"""Decides when training logs, validates, saves and stops."""

import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import TrainerCallback

from ..store.checkpoints import best_step, out_of_patience
from ..store.records import Progress
from ..store.trials import step_after
from .order import validation_interval
from .trainer import StepTrainer

SECONDS_BETWEEN_SAVES = 300.0
# Between two saves lie at least this many times the last one's seconds, so saving takes under 5% of the time.
TRAINING_PER_SAVE = 24
# A save that is quicker than this is not worth leaving out at a validation.
QUICK_SAVE_SECONDS = 5.0


class Schedule(TrainerCallback):
    """Runs after the Trainer's own flow callback and overrules it."""

    def __init__(
        self, trainer: StepTrainer, stop_requested: Callable[[], bool], foreign: bool, pause_after: float | None = None
    ) -> None:
        self.pause_after = pause_after  # a share of the steps, after which a sweep looks at its trial
        self.foreign = foreign  # training continues from a checkpoint of another run
        self.trainer = trainer
        self.settings = trainer.setup.recipe.train
        self.stop_requested = stop_requested
        self.interrupted = self.paused = False
        self._step_began = self._saved = time.monotonic()
        self._loss: float | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.foreign:
            # Its validations were on other rows, and the best of them has no checkpoint here.
            state.log_history = [entry for entry in state.log_history if "eval_loss" not in entry]
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        self._report(state)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._step_began = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, last = state.global_step, state.global_step >= state.max_steps
        # All ranks must act alike, so they go by the first one's clock. Reading the result also waits for the GPU.
        by_clock = [wish and state.is_world_process_zero for wish in self._by_clock()]
        wishes = torch.tensor([self.stop_requested(), *by_clock], device=args.device).float()
        stop, overdue, too_soon = self.trainer.accelerator.reduce(wishes, "sum").tolist()
        self.trainer.cost.train_seconds += time.monotonic() - self._step_began
        at_interval = last or step % validation_interval(self.settings, state.max_steps) == 0
        asked = self.settings.save_steps and step % self.settings.save_steps == 0
        control.should_log = last or step % self.settings.logging_steps == 0
        control.should_evaluate = at_interval and self.trainer.eval_dataset is not None
        if self.pause_after and step >= step_after(self.pause_after, state.max_steps) and not last:
            self.paused = control.should_training_stop = True
        needed = bool(last or asked or overdue or stop or self.paused)
        control.should_save = needed or (at_interval and not too_soon)
        if stop and not last:
            self.interrupted = control.should_training_stop = True
        self._report(state)

    def _by_clock(self) -> tuple[bool, bool]:
        """Whether a checkpoint is overdue, and whether one would come too soon after the last."""
        since, cost = time.monotonic() - self._saved, self.trainer.seconds_to_save
        slow = cost > QUICK_SAVE_SECONDS
        too_soon = slow and (since < TRAINING_PER_SAVE * cost or self.trainer.is_saving())
        return since > SECONDS_BETWEEN_SAVES and not too_soon and not self.trainer.is_saving(), too_soon

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            self._loss = logs["loss"]
            self._report(state)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if out_of_patience(state.log_history, self.settings.early_stopping_patience):
            control.should_training_stop = control.should_save = True
        # Which weights become the model must not depend on the clock.
        if self.settings.keep == "best" and best_step(state.log_history) == state.global_step:
            control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved = time.monotonic()

    def _report(self, state: Any) -> None:
        progress = Progress(
            label="Training", is_training=True, done=state.global_step, total=state.max_steps, loss=self._loss
        )
        self.trainer.setup.progress(progress)
