"""Takes a trainer from its newest checkpoint to the saved model."""

import logging
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import torch

from ..errors import Diverged, Interrupted, UserError
from ..models.adapters import count_parameters, without_adapter
from ..models.devices import compute_dtype, describe_hardware, peak_memory_bytes
from ..models.embedded_base import embed_base_if_needed
from ..models.parts import reads_images
from ..models.processor_files import add_processor_files
from ..models.sharing.forward import describe_sharing
from ..store import checkpoints
from ..store.checkpoints import History
from ..store.files import file_sizes, folder_hash, new_folder
from ..store.records import Training
from ..store.trials import Divergence
from .final_model import write_model
from .schedule import Schedule
from .tracking import Tracking
from .trainer import StepTrainer

logger = logging.getLogger(__name__)

_LIBRARIES = ("tuneyard", "torch", "transformers", "trl", "peft", "accelerate", "datasets", "bitsandbytes")


def run_trainer(trainer: StepTrainer, stop_requested: Callable[[], bool], pause_after: float | None = None) -> None:
    """Train to the end. The main process then saves the model and its record.

    With `pause_after`, a share of the steps, training goes only that far and leaves a checkpoint.
    """
    recipe, run, main = trainer.setup.recipe, trainer.setup.run, trainer.is_world_process_zero()
    if trainer.sharing is None and recipe.compute.share_prefixes is True:
        raise UserError("compute.share_prefixes is true, but this method's rows cannot share. Set it to auto.")
    _announce(trainer)
    if main:
        checkpoints.remove_damaged(run.checkpoints)
        checkpoints.finish_last_save(run.checkpoints, recipe.train.save_total_limit)
    trainer.accelerator.wait_for_everyone()
    own = next(reversed(checkpoints.all_checkpoints(run.checkpoints)), None)
    foreign = Path(recipe.train.resume_from_checkpoint) if recipe.train.resume_from_checkpoint else None
    resume = own or foreign
    first_step, history = checkpoints.read_state(resume) if resume else (0, [])
    if resume:
        logger.info("Resuming from step %d.", first_step)
    if own and main:
        # Counts are summed over the ranks at each save, so one rank carries the total so far.
        spent = trainer.cost.train_seconds
        trainer.cost = checkpoints.cost_at(own)
        trainer.cost.train_seconds += spent

    schedule = Schedule(trainer, stop_requested, foreign=resume != own, pause_after=pause_after)
    trainer.add_callback(schedule)
    tracking = Tracking(recipe, run) if main else None
    if tracking:
        trainer.add_callback(tracking)
        trainer.on_checkpoint = tracking.upload
    finished = first_step >= trainer.args.max_steps
    if finished and not own:
        raise UserError(f"train.resume_from_checkpoint is at step {first_step}, the run's end. Raise train.max_steps.")
    complete = False
    try:
        if not finished and not (own and checkpoints.out_of_patience(history, recipe.train.early_stopping_patience)):
            trainer.train(resume_from_checkpoint=str(resume) if resume else None)
        trainer.finish_saving()
        complete = not schedule.interrupted
    except Diverged:
        if main:
            step = min(trainer.state.global_step + 1, trainer.args.max_steps)
            Divergence(step=step).save_in(run.folder)
        raise
    finally:
        history = trainer.state.log_history or history
        warnings = tracking.close(history, wait_for_uploads=complete) if tracking else []
    if schedule.interrupted:
        raise Interrupted(f"Stopped after step {trainer.state.global_step}, which is saved.")
    if main and not schedule.paused:
        _save_model(trainer, history, first_step if resume else None, warnings)


def _announce(trainer: StepTrainer) -> None:
    setup = trainer.setup
    trainable, total = count_parameters(trainer.model)
    for device, count in total.items():
        logger.info(
            f"Parameters on {device}: {trainable[device]:,} trainable of {count:,} ({trainable[device] / count:.2%})."
        )
    if trainer.is_sharded:
        logger.info("FSDP shards the model over %d processes.", trainer.args.world_size)
    checkpointing = "with" if setup.memory.activation_checkpointing else "without"
    logger.info(
        f"{trainer.args.max_steps:,} steps in {_precision(trainer)} on {_hardware(trainer)}; micro-batches of up to "
        f"{setup.memory.micro_batch_tokens:,} tokens, {checkpointing} activation checkpointing."
    )
    if trainer.sharing:
        logger.info(describe_sharing(trainer.sharing))


def _save_model(trainer: StepTrainer, history: History, resumed_from: int | None, warnings: list[str]) -> None:
    recipe, run = trainer.setup.recipe, trainer.setup.run
    kept = last = checkpoints.all_checkpoints(run.checkpoints)[-1]
    best = checkpoints.best_step(history)
    if recipe.train.keep == "best" and best is not None:
        kept = checkpoints.checkpoint_folder(run.checkpoints, best)
        if not checkpoints.is_whole(kept):
            warnings.append(
                f"Step {best} had the lowest validation loss, but its checkpoint is gone. The last is kept."
            )
            kept = last
    with new_folder(run.model) as folder:
        _write_model(trainer, kept, folder)
        model_hash = folder_hash(folder)
        run.make_way_for(folder, model_hash)
    warnings += embed_base_if_needed(run.model, trainer.setup.start.base, trainer.model, recipe.model.config)
    add_processor_files(run.model, trainer.setup.start.base.path)
    if trainer.saves_last_model:
        with new_folder(run.last_model) as folder:
            _write_model(trainer, last, folder)
    # An earlier attempt may have diverged, as in float16 on an older GPU.
    (run.folder / Divergence.file_name).unlink(missing_ok=True)
    cost = checkpoints.cost_at(last)
    trainable, total = count_parameters(trainer.model)
    Training(
        steps=checkpoints.step_of(last),
        kept_step=checkpoints.step_of(kept),
        resumed_from_step=resumed_from,
        stopped_early=checkpoints.step_of(last) < trainer.args.max_steps,
        train_seconds=round(cost.train_seconds, 3),
        trainable_parameters=trainable.total(),
        total_parameters=total.total(),
        tokens=cost.tokens,
        computed_tokens=cost.computed_tokens,
        peak_memory_bytes=peak_memory_bytes(trainer.args.device),
        precision=_precision(trainer),
        dtype=_dtype(trainer),
        hardware=_hardware(trainer),
        versions={name: version(name) for name in _LIBRARIES},
        files=file_sizes(run.model),
        model_hash=model_hash,
        reads_images=reads_images(without_adapter(trainer.model)),
        warnings=warnings,
    ).save_in(run.folder)


def _write_model(trainer: StepTrainer, checkpoint: Path, folder: Path) -> None:
    recipe = trainer.setup.recipe
    dtype = compute_dtype(recipe.model, trainer.args.device)
    if checkpoints.is_sharded(checkpoint) or not (recipe.lora.enabled or dtype == torch.float32):
        write_model(trainer.model, checkpoint, dtype, folder)
    else:
        checkpoints.copy_model(checkpoint, folder)


def _dtype(trainer: StepTrainer) -> str:
    return str(compute_dtype(trainer.setup.recipe.model, trainer.args.device)).removeprefix("torch.")


def _precision(trainer: StepTrainer) -> str:
    quantization = trainer.setup.recipe.model.quantization
    return _dtype(trainer) + ("" if quantization == "none" else f" with {quantization} weights")


def _hardware(trainer: StepTrainer) -> str:
    return describe_hardware(trainer.args.device, trainer.args.world_size)
