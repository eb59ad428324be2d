"""What transformers' Trainer needs to train a sharded model whose adapter or towers every rank holds whole."""

from functools import cached_property
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers import Trainer

from ..errors import UserError
from ..models import sharding
from .setup import TrainingSetup


class ShardedTrainer(Trainer):
    """Changes nothing for a model that is not sharded."""

    setup: TrainingSetup[Any]
    _whole_weights: tuple[torch.nn.Parameter, ...] = ()

    @cached_property
    def is_sharded(self) -> bool:
        return sharding.is_sharded(self.model)

    @cached_property
    def trains_shards(self) -> bool:
        """In full training. An adapter is whole on every rank, and so are its checkpoints."""
        return any(isinstance(weights, DTensor) and weights.requires_grad for weights in self.model.parameters())

    def _sync_replicated_trainable_parameters(self, model: Any) -> None:
        """The Trainer would reduce each weight by itself in every pass, and wait for ever for one that a rank skips."""
        trained = [weights for weights in model.parameters() if weights.requires_grad]
        self._whole_weights = tuple(weights for weights in trained if not isinstance(weights, DTensor))
        for weights in self._whole_weights:
            torch.distributed.broadcast(weights.data, src=0)
        if self.trains_shards:
            self._check_optimizer()

    def _check_optimizer(self) -> None:
        kind = type(self.optimizer.optimizer)
        if not kind.__module__.startswith("torch.") and ":" not in (self.setup.recipe.train.optim or ""):
            raise UserError(
                f"train.optim: {kind.__name__} cannot update sharded weights. Leave it out, or set compute.strategy "
                "to ddp."
            )
        if self._whole_weights and self.args.fp16:
            raise UserError(
                "model.dtype: in float16, FSDP cannot train a tower together with all other weights. Freeze the "
                "tower, or use LoRA."
            )

    def _clip_grad_norm(self, model: Any) -> Any:
        sharding.average_gradients(self._whole_weights)
        return _whole(super()._clip_grad_norm(model))

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        if grad_norm is None:  # nothing was clipped
            sharding.average_gradients(self._whole_weights)
        return _whole(super()._get_grad_norm(model, grad_norm))

    def _has_mixed_mesh_grads(self, model: Any) -> bool:
        """The Trainer decides this at the first step, in which a tower may have no gradient."""
        return self.is_sharded and self.trains_shards and bool(self._whole_weights)


def _whole(norm: Any) -> Any:
    return norm.full_tensor() if isinstance(norm, DTensor) else norm
