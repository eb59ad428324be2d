"""Our side of the race: LoRA on a random model that suits the device, through the pipeline's own trainers."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from ..errors import is_out_of_memory
from ..methods import load_method
from ..models.devices import current_device, memory_bytes
from ..models.hardware import Hardware
from ..training.session import run_trainer
from ..worker.forecast import forecast
from ..worker.jobs import TrainJob
from ..worker.train import training_setup
from .checks import REPORT
from .device import default_dtype, product_rate
from .jobs import LocalChannel, scratch_recipe, training_job
from .made_rows import answered, made, preferred, system_prompt
from .race_stock import describe, job_file, speed
from .random_models import TINY, Shape, save_without_weights, shape_for
from .results import Finding
from .stock import Stopwatch, forget_peak_memory, peak_memory
from .stock_job import stock_job

Values = dict[str, Any]
_FEWEST_STEPS, _MOST_STEPS, _MOST_TINY_STEPS = 3, 12, 4
_STOCK_SECONDS = 12  # the aim for stock TRL's timed steps, if it reaches the share of the matrix rate below
_LIKELY_SHARE = 0.35
_RETRIES = 2
_FORECAST_ERROR = 0.15


@dataclass(frozen=True)
class Workload:
    method: str
    rows: Callable[[Random], list[Values]]
    batch_size: int  # half of it for the tiny model
    row_tokens: int  # roughly
    prompt_words: int = 0


WORKLOADS = {
    "shared": Workload("sft", answered((5, 25), (3, 7)), 16, 590, prompt_words=550),
    "unshared": Workload("sft", answered((30, 200), (50, 400)), 16, 350),
    "dpo": Workload("dpo", preferred((100, 400), (50, 300)), 8, 860),
}


def run(scratch: Path, name: str) -> Finding:
    device, workload = current_device(), WORKLOADS[name]
    forget_peak_memory(device.type)
    shape, rate = shape_for(device, memory_bytes(device)), product_rate(default_dtype())
    # Other rows than the timed ones, so that kernels are compiled but no shape is known in advance.
    _train(_job(scratch, workload, shape, steps=1, seed=1))
    job = _job(scratch, workload, shape, steps_for(workload, shape, rate), seed=0)
    forget_peak_memory(device.type)
    expected = forecast(job.recipe, job.start, job.data, Hardware.of_this_process(job.recipe), False).peak_memory_bytes
    seconds, loss, retries = _train(job)
    peak, work = peak_memory(device.type), stock_job(job.run) | {"matrix_flops": rate}
    ours = speed(work, work["flops"], seconds) | {"peak_memory_bytes": peak, "forecast_memory_bytes": expected}
    training = job.run.finished_training()
    figures = {
        "model": shape.name,
        "dtype": training.precision,
        "steps": training.steps,
        "batch_size": work["batch_size"],
        "tokens": training.tokens,
        "matrix_flops": rate,
        "tuneyard": ours | {"computed_tokens": training.computed_tokens, "loss": loss, "out_of_memory": retries},
    }
    job_file(scratch, name).write_text(json.dumps(work | {"figures": figures}), encoding="utf-8")
    detail = f"Tuneyard, {shape.name} model: {describe(ours)} (forecast {expected / 2**30:.1f})."
    fix = f"If a run is short of memory, lower compute.micro_batch_tokens. {REPORT}"
    if retries:
        return Finding("warning", f"{detail} It ran out of memory at the planned micro-batch size.", fix, figures)
    # On a CPU the peak is the whole process's, with what earlier checks left behind.
    if device.type == "cuda" and peak > (1 + _FORECAST_ERROR) * expected:
        return Finding("warning", f"{detail} The forecast is too low.", fix, figures)
    return Finding("ok", detail, figures=figures)


def steps_for(workload: Workload, shape: Shape, rate: float) -> int:
    parameters = shape.layers * shape.hidden * (2.5 * shape.hidden + 3 * shape.inner)
    flops = (6 if workload.method == "dpo" else 4) * parameters * _batch_size(workload, shape) * workload.row_tokens
    most = _MOST_TINY_STEPS if shape is TINY else _MOST_STEPS
    return max(_FEWEST_STEPS, min(most, int(_STOCK_SECONDS * _LIKELY_SHARE * rate / flops)))


def _batch_size(workload: Workload, shape: Shape) -> int:
    return workload.batch_size // 2 if shape is TINY else workload.batch_size


def _job(scratch: Path, workload: Workload, shape: Shape, steps: int, seed: int) -> TrainJob:
    folder, size = Path(tempfile.mkdtemp(dir=scratch)), _batch_size(workload, shape)
    prompt = system_prompt(workload.prompt_words) or None
    values = {
        "method": workload.method,
        "model": {"name": str(save_without_weights(shape, scratch / shape.name))},
        "data": {"train": made(folder, steps * size, workload.rows, seed), "system_prompt": prompt},
        # One validation interval, so that nothing is saved between the timed steps.
        "train": {"batch_size": size, "max_steps": steps, "eval_steps": steps, "learning_rate": 1e-4},
    }
    return training_job(scratch_recipe(folder, values))


def _train(job: TrainJob) -> tuple[float, float, int]:
    """The warm seconds, the last loss, and how often it ran out of memory. It is tried again as a flow would."""
    while True:
        forget_peak_memory(current_device().type)
        try:
            return *_train_once(job), job.out_of_memory
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or job.out_of_memory == _RETRIES:
                raise
        job = job.model_copy(update={"out_of_memory": job.out_of_memory + 1})


def _train_once(job: TrainJob) -> tuple[float, float]:
    trainer, watch = load_method(job.recipe.method).trainer(training_setup(job, LocalChannel())), Stopwatch()
    reference_seconds = trainer.cost.train_seconds
    trainer.add_callback(watch)
    run_trainer(trainer, lambda: False)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return watch.warm_seconds(reference_seconds), losses[-1]
