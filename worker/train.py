"""The step that trains."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list

from ..errors import UserError
from ..evaluation.metrics import load_metrics, named_metrics
from ..methods import encoding, load_method
from ..methods.loading import trainable_model
from ..models.devices import join_processes
from ..models.footprint import footprint
from ..models.hardware import Hardware
from ..models.memory import MemoryPlan, plan_memory, shortage
from ..models.sources import fetched_here
from ..store.checkpoints import all_checkpoints
from ..store.files import remove_partials
from ..store.records import StoredMemoryPlan
from ..training.session import run_trainer
from ..training.setup import TrainingSetup
from .jobs import Channel, TrainJob

VALIDATION_ROWS = 256


def run(job: TrainJob, channel: Channel) -> None:
    trainer = load_method(job.recipe.method).trainer(training_setup(job, channel))
    run_trainer(trainer, channel.stop_requested, job.pause_after)
    trainer.accelerator.wait_for_everyone()


def training_setup(job: TrainJob, channel: Channel) -> TrainingSetup[Any]:
    recipe, run, start = job.recipe, job.run, fetched_here(job.start)
    # A metric that cannot be imported should not be found out after training.
    load_metrics(named_metrics(recipe))
    state = join_processes()
    if state.is_main_process:
        run.checkpoints.mkdir(exist_ok=True)
        remove_partials(run.checkpoints)
        remove_partials(run.folder)
    processor = encoding(recipe.method).load_processor(job.data.processor, recipe)
    resumed = next(reversed(all_checkpoints(run.checkpoints)), recipe.train.resume_from_checkpoint)
    model = trainable_model(recipe, start, processor, Path(resumed) if resumed else None)
    plan = _memory_plan(job, model, processor) if state.is_main_process else None
    return TrainingSetup(
        recipe=recipe,
        run=run,
        start=start,
        data=job.data,
        processor=processor,
        model=model,
        train_rows=job.data.split("train"),
        validation_rows=job.data.sample("validation", VALIDATION_ROWS),
        memory=broadcast_object_list([plan])[0],
        progress=channel.progress,
    )


def _memory_plan(job: TrainJob, model: Any, processor: Any) -> MemoryPlan:
    recipe, longest = job.recipe, job.data.summary.lengths["max"]
    asked = [recipe.compute.micro_batch_tokens, recipe.compute.activation_checkpointing]
    stored = StoredMemoryPlan.stored_in(job.run.folder)
    if stored and stored.asked == asked:
        plan = MemoryPlan(stored.micro_batch_tokens, stored.activation_checkpointing)
    else:
        hardware = Hardware.of_this_process(recipe)
        cost = footprint(
            model, recipe, hardware, load_method(recipe.method).frozen_models(recipe, job.start, processor)
        )
        if problem := shortage(cost, recipe, longest, hardware):
            raise UserError(problem)
        plan = plan_memory(cost, recipe, longest, hardware)
    if job.out_of_memory:
        # From what a step really holds, which may be far less than the budget.
        tokens = max(1, min(plan.micro_batch_tokens, longest * recipe.train.batch_size) // 2)
        recompute = tokens < longest or job.out_of_memory > 1
        plan = MemoryPlan(tokens, plan.activation_checkpointing or (recompute and asked[1] == "auto"))
    StoredMemoryPlan(**asdict(plan), asked=asked).save_in(job.run.folder)
    return plan
