"""Lets each rank run a sharded model as often as its own rows need, as in scoring and generation.

A layer's weights are gathered by all ranks together. So before each layer the ranks agree on the one to gather next,
and a rank that needs another, or has finished, only hands in its shard.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import distributed
from torch.distributed.fsdp import FSDPModule

from .sharding import local_part, reshard, sharded_layers

# The layers of every model that is in lockstep. A block may hold another, as for DPO's reference.
_layers: list[Any] = []


@contextmanager
def lockstep(model: Any) -> Iterator[None]:
    """For passes without gradients. Every rank must enter the block, and may use no other collective inside it."""
    layers, first = sharded_layers(model), len(_layers)
    if not layers:
        yield
        return
    _layers.extend(layers)
    try:
        with ExitStack() as hooks:
            for number, layer in enumerate(layers, first):
                hooks.enter_context(layer.register_forward_pre_hook(_waiting_for(number), prepend=True))
            for root in (module for module in model.modules() if isinstance(module, FSDPModule)):
                if root not in layers:
                    root.unshard()
            yield
        _serve_until(len(_layers))
        reshard(model)
    finally:
        del _layers[first:]


def _waiting_for(number: int) -> Any:
    return lambda module, arguments: _serve_until(number)


def _serve_until(wanted: int) -> None:
    """The earliest layer goes first, so ranks that have drifted apart share their gathers again within one pass."""
    device = local_part(next(_layers[0].parameters())).device
    while True:
        agreed = torch.tensor(wanted, device=device)
        distributed.all_reduce(agreed, distributed.ReduceOp.MIN)
        if (number := int(agreed)) == len(_layers):
            return
        # A probe that failed inside the layer has left it gathered, and this rank would skip the collective.
        _layers[number].reshard()
        if number == wanted:
            return
        _layers[number].unshard(async_op=True).wait()
        _layers[number].reshard()
