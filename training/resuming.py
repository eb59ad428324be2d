"""Resumes from any checkpoint, whether it was sharded or not and whether the model is sharded now or not."""

from pathlib import Path
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME, OPTIMIZER_NAME_BIN, SCHEDULER_NAME

from ..errors import UserError
from ..models.adapters import without_adapter
from ..models.loading import Loading, load_pretrained
from ..models.sharding import local_part, placed_like, reshard, unsharded_class
from ..models.sources import ADAPTER_CONFIG
from ..store import checkpoints
from .sharded_state import load_named_state, read_optimizer, read_weights, weights_of
from .sharded_trainer import ShardedTrainer


class ResumingTrainer(ShardedTrainer):
    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        checkpoint = Path(resume_from_checkpoint)
        reshard(self.model)
        if hasattr(self.model, "peft_config") and (checkpoint / ADAPTER_CONFIG).is_file():
            # Left to itself, PEFT reads the file onto the first GPU, in every process.
            self.model.load_adapter(checkpoint, self.model.active_adapter, is_trainable=True, torch_device="cpu")
        elif checkpoints.is_sharded(checkpoint):
            read_weights(checkpoint, weights_of(self.model))
        else:
            self._load_whole_weights(checkpoint)

    def _load_whole_weights(self, checkpoint: Path) -> None:
        """Through a second model, since many families' files have other names and shapes than their weights do.

        The Trainer would skip those weights, with a warning.
        """
        device = self.args.device if self.is_sharded else torch.device("cpu")
        trust = self.setup.recipe.model.trust_remote_code
        loading = Loading(checkpoint, device, torch.float32, trust_remote_code=trust, sharded=self.is_sharded)
        stored = load_pretrained(unsharded_class(without_adapter(self.model)), loading)
        values = stored.state_dict()
        for name, weights in weights_of(self.model).items():
            if name not in values or values[name].shape != weights.shape:
                raise UserError(f"{checkpoint} is a checkpoint of another model: it has no {name} of this shape.")
            local_part(weights).copy_(local_part(placed_like(values[name], weights)))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        named = self._named_optimizer_state(Path(checkpoint)) if checkpoint else None
        if checkpoint is None or named is None:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        load_named_state(self.optimizer, self.model, named)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))

    def _named_optimizer_state(self, checkpoint: Path) -> dict[str, Any] | None:
        """None where the Trainer can read it."""
        if checkpoints.is_sharded(checkpoint):
            return read_optimizer(checkpoint, self.model)
        if (checkpoint / OPTIMIZER_NAME_BIN).is_file():
            # accelerate's FSDP wrote this one, whole and by name.
            return _mapped(checkpoint / OPTIMIZER_NAME_BIN)
        if not (self.trains_shards and (checkpoint / OPTIMIZER_NAME).is_file()):
            return None
        # The Trainer numbers the weights that decay first.
        decaying = set(self.get_decay_parameter_names(self.model))
        names = [name for name, weights in self.model.named_parameters() if weights.requires_grad]
        names.sort(key=lambda name: name not in decaying)
        stored = _mapped(checkpoint / OPTIMIZER_NAME)
        groups = [group | {"params": [names[at] for at in group["params"]]} for group in stored["param_groups"]]
        return {"state": {names[at]: values for at, values in stored["state"].items()}, "param_groups": groups}


def _mapped(file: Path) -> dict[str, Any]:
    return torch.load(file, map_location="cpu", mmap=True, weights_only=True)
