"""A run's checkpoints: which are whole, which is best, and which to delete."""

import json
import logging
import math
import shutil
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pydantic import Field

from ..errors import UserError
from .files import PARTIAL, has_files, remove_folder
from .records import StoredRecord

logger = logging.getLogger(__name__)

History = list[dict[str, Any]]  # the Trainer's log: entries with a "step"


class TrainingCost(StoredRecord):
    """What training has cost up to a checkpoint, and the size of each of its files."""

    file_name = "tuneyard.json"

    train_seconds: float = 0.0
    tokens: int = 0
    computed_tokens: int = 0
    files: dict[str, int] = Field(default_factory=dict)


_SHARDS = "shards"
_TRAINER_FILES = (
    *(TrainingCost.file_name, "README.md", "trainer_state.json", "training_args.bin", "scheduler.pt", "scaler.pt"),
    *("optimizer*", "rng_state*", "pytorch_model_fsdp*", _SHARDS),
)


def checkpoint_folder(folder: Path, step: int) -> Path:
    return folder / f"checkpoint-{step}"


def staging_folder(folder: Path) -> Path:
    """Where a checkpoint is written until it is whole. A resume never reads it."""
    return folder / f"{PARTIAL}saving"


def cost_at(checkpoint: Path) -> TrainingCost:
    return TrainingCost.read(checkpoint / TrainingCost.file_name)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def all_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((path for path in folder.glob("checkpoint-*") if path.name[11:].isdecimal()), key=step_of)


def shards_folder(checkpoint: Path) -> Path:
    """Where FSDP's full training has its weights and optimizer state, in torch.distributed.checkpoint's format."""
    return checkpoint / _SHARDS


def is_sharded(checkpoint: Path) -> bool:
    return shards_folder(checkpoint).is_dir()


def is_whole(checkpoint: Path) -> bool:
    cost = TrainingCost.stored_in(checkpoint)
    return cost is not None and has_files(checkpoint, cost.files)


def remove_damaged(folder: Path) -> None:
    """Leaves the newest checkpoint a whole one."""
    for checkpoint in reversed(all_checkpoints(folder)):
        if is_whole(checkpoint):
            return
        logger.warning("%s is incomplete, so the one before it is used.", checkpoint.name)
        remove_folder(checkpoint)


def read_state(checkpoint: Path) -> tuple[int, History]:
    try:
        state = json.loads((checkpoint / "trainer_state.json").read_bytes())
        return state["global_step"], state["log_history"]
    except (OSError, ValueError, KeyError):
        raise UserError(
            f"train.resume_from_checkpoint: {checkpoint} has no readable trainer_state.json. Name a checkpoint."
        ) from None


def validation_losses(history: History) -> dict[int, float]:
    return {entry["step"]: entry["eval_loss"] for entry in history if math.isfinite(entry.get("eval_loss", math.nan))}


def best_step(history: History) -> int | None:
    losses = validation_losses(history)
    return min(losses, key=losses.__getitem__, default=None)


def out_of_patience(history: History, patience: int | None) -> bool:
    """Read from the log alone, so a resumed run stops where an uninterrupted one would."""
    best = best_step(history)
    return bool(patience and best and sum(step > best for step in validation_losses(history)) >= patience)


def prune(folder: Path, limit: int, history: History) -> None:
    for checkpoint in surplus(all_checkpoints(folder), limit, history):
        remove_folder(checkpoint)


def surplus(checkpoints: Iterable[Path], limit: int, history: History) -> list[Path]:
    """All but the newest and the best."""
    return [one for one in sorted(checkpoints, key=step_of)[:-limit] if step_of(one) != best_step(history)]


def finish_last_save(folder: Path, limit: int) -> None:
    """A kill may have come between a checkpoint's appearing and the clearing up after it."""
    remove_folder(staging_folder(folder))
    if (saved := all_checkpoints(folder)) and is_whole(saved[-1]):
        prune(folder, limit, read_state(saved[-1])[1])


def model_files(checkpoint: Path) -> list[Path]:
    return [path for path in checkpoint.iterdir() if not any(fnmatch(path.name, name) for name in _TRAINER_FILES)]


def require_model(folder: Path) -> None:
    if is_sharded(folder):
        raise UserError(f"{folder} holds FSDP's shards, which can only be resumed. Name the finished run.")


def copy_model(checkpoint: Path, folder: Path) -> None:
    require_model(checkpoint)
    for path in model_files(checkpoint):
        (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / path.name)
