"""Times a few real steps, to predict how long training takes."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from transformers import TrainerCallback

from ..methods import load_method
from ..recipes import Recipe
from ..recipes.loading import with_overrides
from ..store.prepared import PreparedData
from ..store.records import StartingModel
from ..store.runs import Run
from .forecast import Forecast
from .jobs import Channel, TrainJob
from .train import VALIDATION_ROWS, training_setup

# The first only warms up. Short steps vary more, so more of them are taken.
_FEWEST_STEPS, _MOST_STEPS = 4, 30
_TOKENS_BY_PARAMETERS = 5e11  # about half a minute of a laptop's work


class _Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._began = 0.0

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._began = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.device.type != "cpu":
            torch.accelerator.synchronize()
        self.seconds.append(time.monotonic() - self._began)


def predict_seconds(
    recipe: Recipe, start: StartingModel, data: PreparedData, plan: Forecast, channel: Channel
) -> float:
    """What the run's `train_seconds` would be on one device of this machine. Nothing of the trial is kept."""
    method, typical = load_method(recipe.method), mean(plan.step_tokens)
    affordable = max(_FEWEST_STEPS, int(_TOKENS_BY_PARAMETERS / plan.total_parameters / typical))
    steps, watch = min(plan.steps, len(plan.step_tokens), _MOST_STEPS, affordable), _Stopwatch()
    with tempfile.TemporaryDirectory(prefix="tuneyard-trial-") as scratch:
        trial = with_overrides(recipe, [f"output_dir={scratch}", f"train.max_steps={steps}"])
        setup = training_setup(TrainJob(recipe=trial, start=start, data=data, run=Run(Path(scratch))), channel)
        trainer = method.trainer(replace(setup, validation_rows=[]))
        trainer.add_callback(watch)
        trainer.train()
    timed = slice(1 if steps > 1 else 0, steps)
    per_token = sum(watch.seconds[timed]) / sum(plan.step_tokens[timed])
    # What the trainer spent before its first step, as on DPO's reference, it spends once on each row.
    # KTO's reference scores other pairs in each epoch.
    rows, size = data.summary.rows, recipe.train.batch_size
    scored = plan.steps if method.reference_pass_per_epoch else min(plan.steps, rows.train / size)
    scored += min(rows.validation, VALIDATION_ROWS) / size
    return typical * (plan.steps * per_token + scored * trainer.cost.train_seconds / sum(plan.step_tokens[:steps]))
