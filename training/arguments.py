"""Translates a recipe into the arguments of transformers' Trainer and its subclasses."""

import dataclasses
import inspect
from pathlib import Path
from typing import Any

import torch
from transformers import SchedulerType, Trainer
from transformers.trainer import OPTIMIZER_NAME
from transformers.training_args import OptimizerNames

from ..errors import UserError
from ..models.devices import compute_dtype, current_device
from ..recipes import Recipe
from ..recipes.mistakes import FAMILIAR_KEYS, nearest
from ..recipes.user_code import import_object
from ..store.checkpoints import all_checkpoints, is_whole
from .order import total_steps
from .setup import TrainingSetup

# Arguments that would act behind the pipeline's back, or not at all.
_OWNED_PREFIXES = ("hub_", "save_", "eval_", "per_device_", "dataloader_", "dataset_", "fsdp", "pad_", "packing")
_OWNED = {
    *("auto_find_batch_size", "data_seed", "deepspeed", "ignore_data_skip", "label_smoothing_factor", "max_length"),
    *("assistant_only_loss", "completion_only_loss", "model_init_kwargs", "eos_token", "truncation_mode"),
    *("train_sampling_strategy", "shuffle_dataset", "resume_from_checkpoint", "run_name", "logging_strategy"),
}
# What TRL's SFTConfig needs for rows that are tokens already.
ALREADY_TOKENS: dict[str, Any] = {"dataset_kwargs": {"skip_prepare_dataset": True}, "max_length": None}


def trainer_options(setup: TrainingSetup[Any], config_class: Any, **method_arguments: Any) -> dict[str, Any]:
    """The keyword arguments that every trainer's constructor takes. `method_arguments` go to `config_class`."""
    args = training_arguments(setup, config_class, method_arguments)
    return {
        "model": setup.model,
        "args": args,
        "train_dataset": setup.train_rows,
        "eval_dataset": setup.validation_rows if len(setup.validation_rows) else None,
        "processing_class": setup.processor,
        "optimizer_cls_and_kwargs": _optimizer(setup.recipe, args, setup.model),
    }


def training_arguments(setup: TrainingSetup[Any], config_class: Any, method_arguments: dict[str, Any]) -> Any:
    recipe, train, device = setup.recipe, setup.recipe.train, current_device()
    dtype = compute_dtype(recipe.model, device)
    if dtype == torch.float16 and device.type != "cuda":
        raise UserError("model.dtype: float16 trains only on CUDA. Set it to auto.")
    ours = {
        "output_dir": str(setup.run.checkpoints),
        "seed": recipe.seed,
        "use_cpu": device.type == "cpu",
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "activation_checkpointing": setup.memory.activation_checkpointing,
        "per_device_train_batch_size": train.batch_size,
        "gradient_accumulation_steps": 1,
        "max_steps": total_steps(train, len(setup.train_rows)),
        "num_train_epochs": train.num_train_epochs,
        "learning_rate": recipe.learning_rate,
        "optim": "paged_adamw_8bit" if _began_in_8_bits(setup) else _optimizer_name(recipe),
        "optim_args": ",".join(f"{key}={value}" for key, value in train.optim_args.items() if "," not in str(value)),
        "lr_scheduler_type": _choice("train.lr_scheduler_type", train.lr_scheduler_type, SchedulerType),
        "warmup_steps": int(train.warmup_steps) if train.warmup_steps >= 1 else train.warmup_steps,
        "weight_decay": train.weight_decay,
        "max_grad_norm": train.max_grad_norm,
        # The Schedule callback decides when to log, validate and save.
        "logging_steps": train.logging_steps,
        "eval_strategy": "steps" if len(setup.validation_rows) else "no",
        "metric_for_best_model": "eval_loss" if len(setup.validation_rows) else None,
        "save_strategy": "no",
        "logging_nan_inf_filter": False,
        "remove_unused_columns": False,
        "disable_tqdm": True,
        "report_to": "none",
    } | method_arguments
    known = [field.name for field in dataclasses.fields(config_class) if field.init]
    for key in train.extra:
        _check_not_owned(key, ours)
        if key not in known:
            raise UserError(f"train.extra.{key} is no argument of {config_class.__name__}.{nearest(key, known)}")
    try:
        return config_class(**({"ddp_find_unused_parameters": False} | ours | train.extra))
    except (ValueError, TypeError) as error:
        raise UserError(f"train: {error}") from error


def check_settings(recipe: Recipe) -> None:
    """The part of the trainer's checks that needs no model, for `tuneyard check`."""
    _choice("train.lr_scheduler_type", recipe.train.lr_scheduler_type, SchedulerType)
    if ":" in (recipe.train.optim or ""):
        import_object(recipe.train.optim or "", "train.optim")
    elif recipe.train.optim not in recipe.own_optimizers:
        _optimizer_name(recipe)
    for key in recipe.train.extra:
        _check_not_owned(key, {})


def _check_not_owned(key: str, ours: dict[str, Any]) -> None:
    if key in FAMILIAR_KEYS:
        raise UserError(f"train.extra.{key} is set by Tuneyard. Here that is {FAMILIAR_KEYS[key]}.")
    if key in ours or key in _OWNED or key.startswith(_OWNED_PREFIXES):
        raise UserError(f"train.extra.{key} is decided by the recipe's own keys. Remove it.")


def _choice(key: str, value: str, choices: Any) -> str:
    names = [choice.value for choice in choices]
    if value not in names:
        raise UserError(f'{key}: transformers has no "{value}".{nearest(value, names) or " Try " + names[0] + "."}')
    return value


def _began_in_8_bits(setup: TrainingSetup[Any]) -> bool:
    """Paged 8-bit AdamW was once the default for a quantised model on a GPU, and its checkpoints need it."""
    recipe = setup.recipe
    if recipe.train.optim is not None or recipe.model.quantization == "none":
        return False
    checkpoint = next(filter(is_whole, all_checkpoints(setup.run.checkpoints)), recipe.train.resume_from_checkpoint)
    if checkpoint is None or not (file := Path(checkpoint, OPTIMIZER_NAME)).is_file():
        return False
    states = torch.load(file, map_location="meta", weights_only=True)["state"].values()
    return any(key == "state1" or "bnb" in key for state in states for key in state)


def _optimizer_name(recipe: Recipe) -> str:
    name, device = recipe.train.optim, current_device()
    if name in (None, "adamw") or ":" in name:
        return "adamw_torch_fused" if device.type in ("cuda", "cpu") else "adamw_torch"
    return _choice("train.optim", name, OptimizerNames)


def _optimizer(recipe: Recipe, args: Any, model: Any) -> tuple[Any, dict[str, Any]]:
    train = recipe.train
    if train.optim and ":" in train.optim:
        return import_object(train.optim, "train.optim"), {"lr": recipe.learning_rate} | train.optim_args
    try:
        optimizer, options = Trainer.get_optimizer_cls_and_kwargs(args, model)
    except (ImportError, ValueError) as error:
        raise UserError(f"train.optim: {error}") from error
    # transformers hands `optim_args` to some optimizers and silently drops them for others.
    accepted = inspect.signature(optimizer).parameters
    unknown = [key for key in train.optim_args if key not in accepted]
    if unknown and optimizer.__module__.startswith(("torch.", "bitsandbytes.")):
        raise UserError(f"train.optim_args: {optimizer.__name__} has no {unknown[0]}.{nearest(unknown[0], accepted)}")
    return optimizer, options | {key: value for key, value in train.optim_args.items() if key in accepted}
