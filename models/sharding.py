"""Shards a model over the processes with FSDP 2, layer by layer while it loads.

Only the decoder's layers are sharded in a frozen model. Its embeddings, head, towers and adapter stay plain tensors,
which PEFT and TRL read outside any `forward`. FSDP would gather them for the whole of a pass anyway.
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import core_model_loading, modeling_utils

from ..errors import UserError
from .parts import cross_attention_layers, loose_weights, towers


def shard_count() -> int:
    """Over how many processes the launcher asks this job to shard its models."""
    return int(os.environ.get("WORLD_SIZE", 1)) if os.environ.get("TUNEYARD_SHARDED") == "1" else 1


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules())


def sharded_layers(model: nn.Module) -> list[Any]:
    stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return [layer for stack in stacks for layer in stack if isinstance(layer, FSDPModule)]


def reshard(model: nn.Module) -> None:
    """A pass without a backward leaves the embeddings and the head of a fully trained model gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def local_part(values: Tensor) -> Tensor:
    return values.to_local() if isinstance(values, DTensor) else values


def placed_like(values: Tensor, weights: Tensor) -> Tensor:
    """`values`, which every process has, sharded as `weights` is if their shapes are equal."""
    if not isinstance(weights, DTensor) or isinstance(values, DTensor) or values.shape != weights.shape:
        return values
    return distribute_tensor(values, weights.device_mesh, weights.placements, src_data_rank=None).clone()


def unsharded_class(model: nn.Module) -> Any:
    """FSDP gives a module a subclass of its own."""
    return next(kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule))


@dataclass(frozen=True)
class Sharder:
    device: torch.device
    trained_in: torch.dtype | None  # for full training, the dtype of the gathered weights; None for a frozen model
    kept_whole: tuple[str, ...]  # modules that PEFT is going to copy

    @contextmanager
    def while_loading(self) -> Iterator[None]:
        """Has `from_pretrained` read one weight at a time, and shards each layer as soon as it is complete.

        transformers' own sharded loading takes no quantised model and none without an `fsdp_plan`. It also shards the
        embeddings before they can be grown or adapted.
        """
        set_weight, layers = core_model_loading.set_param_for_module, dict[str, nn.Module]()

        def set_and_shard(model: Any, name: str, *arguments: Any, **options: Any) -> None:
            set_weight(model, name, *arguments, **options)
            if not layers:
                path, stack = _stack(model)
                layers.update((f"{path}.{number}.", layer) for number, layer in enumerate(stack))
            for prefix, layer in layers.items():
                if name.startswith(prefix) and not any(weights.is_meta for weights in layer.parameters()):
                    tied = {*model.all_tied_weights_keys.keys(), *model.all_tied_weights_keys.values()}
                    # Those wait for `finish`, since transformers has yet to tie them or to make their buffers.
                    waits = any(key.startswith(prefix) for key in tied) or any(one.is_meta for one in layer.buffers())
                    if not waits:
                        self._shard_layer(layer, set())

        with (
            patch.object(core_model_loading, "set_param_for_module", set_and_shard),
            # It would reserve room for the whole model.
            patch.object(modeling_utils, "caching_allocator_warmup", lambda *arguments, **options: None),
            # A mapped file stays in this process's memory until the last weight is read.
            patch.object(modeling_utils, "safe_open", partial(_open_unmapped, modeling_utils.safe_open)),
            patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        ):
            yield

    def finish(self, model: Any) -> None:
        """Call this once the model has its final embeddings, and before its first pass."""
        path, stack = _stack(model)
        uses = Counter(weights for _, weights in model.named_parameters(remove_duplicate=False))
        tied = {weights for weights, count in uses.items() if count > 1}
        for layer in stack:
            self._shard_layer(layer, tied)
        # By default the order comes from earlier passes, which differ between ranks that have generated.
        layers = sharded_layers(model)
        for before, layer in zip([layers[0], *layers], layers, strict=False):
            layer.set_modules_to_backward_prefetch([before])
        if self.trained_in:
            root, whole = model, _for_images(model)
        else:
            # Every pass calls the decoder, whereas PEFT and generation go around the model's own hooks.
            root, whole = model.get_submodule(path.rpartition(".")[0]), set(model.parameters())
            # FSDP takes several dtypes in one layer only if they are frozen, and many routers stay in float32.
            for weights in whole:
                weights.requires_grad_(weights.requires_grad and not isinstance(weights, DTensor))
        self._shard(root, {weights for weights in whole if not isinstance(weights, DTensor)}, is_root=True)
        # The Trainer then neither moves the model nor wraps it in DDP.
        model._is_distributed_loading_by_transformers = True
        # `generate` would otherwise add collectives of its own to those of `lockstep`.
        model._is_fsdp_managed_module = False

    def _shard_layer(self, layer: nn.Module, tied: set[nn.Parameter]) -> None:
        if isinstance(layer, FSDPModule) or cross_attention_layers(layer):
            return
        before = dict(layer.named_parameters())
        copied = (module for name, module in layer.named_modules() if name.endswith(self.kept_whole))
        whole = tied | {weights for module in copied for weights in module.parameters()}
        # 8-bit and other packed weights carry state that FSDP would lose.
        whole |= {weights for weights in before.values() if not weights.is_floating_point()}
        self._shard(layer, whole, is_root=False)
        for name, weights in layer.named_parameters():
            # transformers' mark that a weight is loaded, and bitsandbytes' settings.
            vars(weights).update(vars(before[name]))

    def _shard(self, module: nn.Module, whole: set[nn.Parameter], is_root: bool) -> None:
        policy = MixedPrecisionPolicy(self.trained_in, reduce_dtype=torch.float32, cast_forward_inputs=False)
        mesh = _mesh(self.device.type)
        fully_shard(module, mesh=mesh, reshard_after_forward=not is_root, mp_policy=policy, ignored_params=whole)


def average_gradients(parameters: Sequence[nn.Parameter]) -> None:
    """For trained weights that every rank holds whole. One that no rank has used keeps no gradient, as under DDP."""
    if not parameters:
        return
    used = torch.tensor([weights.grad is not None for weights in parameters], device=parameters[0].device).float()
    distributed.all_reduce(used)
    gradients = []
    for weights, ranks in zip(parameters, used.tolist(), strict=True):
        if ranks:
            weights.grad = torch.zeros_like(weights) if weights.grad is None else weights.grad
            gradients.append(weights.grad)
    if gradients:
        flat = torch.cat([gradient.flatten() for gradient in gradients]).div_(distributed.get_world_size())
        distributed.all_reduce(flat)
        for gradient, mean in zip(gradients, flat.split([gradient.numel() for gradient in gradients]), strict=True):
            gradient.copy_(mean.view_as(gradient))


@cache
def _mesh(device_type: str) -> DeviceMesh:
    assert distributed.group.WORLD
    return DeviceMesh.from_group(distributed.group.WORLD, device_type)


def _open_unmapped(safe_open: Any, *arguments: Any, **options: Any) -> Any:
    return safe_open(*arguments, **(options | {"backend": "pread"}))


def _stack(model: Any) -> tuple[str, Any]:
    """The decoder's list of layers, and its name."""
    stacks = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    # Some masked LMs call their head a decoder.
    in_decoder = set(model.get_decoder().modules()) if hasattr(model, "get_decoder") else set()

    def rank(name: str) -> tuple[bool, bool, int]:
        stack = stacks[name]
        return is_sharded(stack), stack in in_decoder, sum(weights.numel() for weights in stack.parameters())

    if not stacks:
        raise UserError("compute.strategy: FSDP needs a model with a list of layers. Set it to ddp.")
    name = max(stacks, key=rank)
    return name, stacks[name]


def _for_images(model: Any) -> set[nn.Parameter]:
    """A rank runs these weights only if its rows have images, so they can be part of no collective."""
    modules = (*towers(model).values(), *cross_attention_layers(model).values())
    return {weights for module in modules for weights in module.parameters()} | set(loose_weights(model))
