"""Checks on this device that our trainers end where plain training does, and that a resumed run ends the same."""

import csv
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from ..errors import Interrupted
from ..launch.commands import training_command
from ..launch.launcher import launch
from ..models.devices import compute_dtype, current_device
from ..store.checkpoints import all_checkpoints
from ..worker import train
from ..worker.jobs import TrainJob
from .jobs import LocalChannel, scratch_recipe, training_job
from .made_rows import answered, made, preferred, system_prompt
from .plain_training import Course, change_of, saved_weights, train_plainly
from .random_models import save_with_adapter
from .results import Finding

# Without clipping, since Adam or clipping would hide a wrongly scaled gradient.
_SGD = ("train.optim=sgd", "train.max_grad_norm=0", "train.lr_scheduler_type=constant", "train.max_steps=2")
_FLOAT32_ERROR = 1e-3
# In 16 bits, we may be this many times as far from float32 as plain training in 16 bits is.
_TIMES_PLAIN = 3
# A loss is one number, whose rounding errors can cancel by luck. So in 16 bits its limit is at least this.
_LOSS_ERROR = 0.02
_RESUMED_GPU_ERROR = 0.05


@dataclass(frozen=True)
class Case:
    overrides: tuple[str, ...] = ()
    prompt_words: int = 40
    rows: int = 7
    method: str = "sft"
    several_gpus: bool = False


CASES = {
    "sharing": Case(),
    "long-prompt": Case(prompt_words=1100, rows=6),
    "all-weights": Case(
        (
            *("lora.enabled=false", "model.adapter=null", "train.learning_rate=0.01"),
            *("compute.activation_checkpointing=true", "compute.micro_batch_tokens=200"),
        )
    ),
    "dpo": Case(("train.learning_rate=0.002",), method="dpo"),
    "qlora": Case(("model.quantization=4bit",)),
    "ddp": Case(("compute.processes=auto", "compute.strategy=ddp"), rows=19, several_gpus=True),
    "fsdp": Case(("compute.processes=auto", "compute.strategy=fsdp"), rows=19, several_gpus=True),
}


def against_plain_training(scratch: Path, name: str, *overrides: str) -> Finding:
    case, device = CASES[name], current_device()
    if name == "qlora" and device.type == "mps":
        return Finding("skipped", "Apple's GPU trains no quantised model.")
    job = small_job(scratch, case, "compute.share_prefixes=true", *_SGD, *case.overrides, *overrides)
    if case.several_gpus:
        _launch(job)
    else:
        train.run(job, LocalChannel())
    training, ours = job.run.finished_training(), _course(job)
    dtype, exact = compute_dtype(job.recipe.model, device), train_plainly(job, torch.float32)
    loss_error, error = _loss_distance(ours, exact), _distance(ours, exact)
    loss_limit = limit = _FLOAT32_ERROR
    if dtype != torch.float32:
        rounded = train_plainly(job, dtype)
        loss_limit = max(_LOSS_ERROR, _TIMES_PLAIN * _loss_distance(rounded, exact))
        limit = _TIMES_PLAIN * _distance(rounded, exact)
    detail = (
        f"In {training.precision}, the loss is within {loss_error:.0e} and the gradients within {error:.0e} of the "
        f"padded batch's (limits {loss_limit:.0e} and {limit:.0e}), from {training.computed_tokens:,} of "
        f"{training.tokens:,} tokens."
    )
    figures = {"loss_error": loss_error, "loss_limit": loss_limit, "gradient_error": error, "gradient_limit": limit}
    shared = training.computed_tokens < training.tokens
    return Finding("ok" if loss_error <= loss_limit and error <= limit and shared else "failed", detail, "", figures)


def resume(scratch: Path, *overrides: str) -> Finding:
    """With the default optimizer and dropout, so that lost moments or random state would show."""
    settings = ("train.max_steps=4", "train.batch_size=3", "train.learning_rate=0.003", "lora.dropout=0.2", *overrides)
    whole, stopped = (small_job(scratch, Case(), *settings) for _ in range(2))
    train.run(whole, LocalChannel())
    with suppress(Interrupted):
        train.run(stopped, LocalChannel(stop_after=2))
    train.run(stopped, LocalChannel())
    if not (step := stopped.run.finished_training().resumed_from_step):
        return Finding("failed", "A run that was asked to stop did not continue from a checkpoint.")
    # A GPU sums in an order that changes from run to run.
    error, limit = _distance(_course(stopped), _course(whole)), _RESUMED_GPU_ERROR * (current_device().type != "cpu")
    how = f"within {error:.0e} of the same update (limit {limit:g})" if error else "bit for bit the same"
    detail = f"Stopped after step {step} and resumed, a run ends {how}."
    return Finding("ok" if error <= limit else "failed", detail, figures={"error": error, "limit": limit})


def small_job(scratch: Path, case: Case, *overrides: str) -> TrainJob:
    folder, (base, adapter) = Path(tempfile.mkdtemp(dir=scratch)), save_with_adapter(scratch / "small")
    rows = (preferred if case.method == "dpo" else answered)((2, 30), (3, 25))
    values = {
        "method": case.method,
        "model": {"name": str(base), "adapter": str(adapter)},
        "data": {"train": made(folder, case.rows, rows), "system_prompt": system_prompt(case.prompt_words)},
        "train": {"batch_size": case.rows, "learning_rate": 0.03},
    }
    return training_job(scratch_recipe(folder, values, *overrides))


def _launch(job: TrainJob) -> None:
    try:
        with training_command(job.recipe) as command:
            launch([job], command, job.run.log, {}, lambda progress: None)
    finally:
        print(job.run.log.read_text(errors="replace") if job.run.log.exists() else "")


def _course(job: TrainJob) -> Course:
    with job.run.metrics.open(encoding="utf-8") as metrics:
        losses = [float(row["loss"]) for row in csv.DictReader(metrics)]
    # A full model is released in 16 bits, which round much of two steps away. Its checkpoint has float32.
    folder = job.run.model if job.recipe.lora.enabled else all_checkpoints(job.run.checkpoints)[-1]
    return Course(losses, change_of(job, saved_weights(folder)))


def _loss_distance(found: Course, expected: Course) -> float:
    return max(abs(own / plain - 1) for own, plain in zip(found.losses, expected.losses, strict=True))


def _distance(found: Course, expected: Course) -> float:
    return float((found.change - expected.change).norm() / expected.change.norm())
