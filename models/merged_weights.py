"""Lets a LoRA model decode on merged copies of its weights. The weights themselves are never written."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.functional import linear

from .cpu.products import is_plain_cpu
from .dora import gains_held
from .fused_layers import LowRankTerm, add_term, is_lora, low_rank_term, precision_of
from .inference import free_bytes

_SHARE_OF_FREE_MEMORY = 0.4
# In 16 bits, a change of less than half a weight's last digit rounds to nothing.
_LEAST_KEPT = 0.95


@contextmanager
def merged_weights(model: Any) -> Iterator[None]:
    """For passes without gradients. One product a layer, where the adapter takes three and two casts.

    Where merging cannot be done, or would change the model, the adapter is at least cast only once.
    """
    with gains_held(model), _other_forwards(model):
        yield


@contextmanager
def _other_forwards(model: Any) -> Iterator[None]:
    # FSDP holds only a shard of each weight. In float32 on a CPU, the copy costs what it would save.
    if any(isinstance(module, FSDPModule) for module in model.modules()) or is_plain_cpu(next(model.parameters())):
        yield
        return
    with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
        terms = {layer: term for layer in filter(is_lora, model.modules()) if (term := low_rank_term(layer))}
        terms = {layer: term for layer, term in terms.items() if not term.dropout}
        forwards = _merged(model, terms)
    forwards |= {layer: _cast_once(layer.base_layer, term) for layer, term in terms.items() if layer not in forwards}
    before = {layer: vars(layer).get("forward") for layer in forwards}
    try:
        for layer, forward in forwards.items():
            layer.forward = forward
        yield
    finally:
        for layer, own in before.items():
            vars(layer).pop("forward", None)
            if own:
                layer.forward = own


def _cast_once(base: nn.Module, term: LowRankTerm) -> Callable[[Tensor], Tensor]:
    cast = cache(term.to)
    return lambda x: add_term(base, cast(precision_of(x)), x)


def _merged(model: Any, terms: dict[Any, LowRankTerm]) -> dict[Any, Callable[[Tensor], Tensor]]:
    """Quantised layers are left out: a merged copy would be as large as the model that quantising avoids."""
    bases = {layer: layer.base_layer for layer in terms if type(layer.base_layer) is nn.Linear}
    if not bases or sum(base.weight.nbytes for base in bases.values()) > _SHARE_OF_FREE_MEMORY * free_bytes(model):
        return {}
    forwards: dict[Any, Callable[[Tensor], Tensor]] = {}
    kept = whole = torch.zeros((), device=model.device)
    for layer, base in bases.items():
        a, b, scale, _, gain = terms[layer]
        change = (b.float() * scale) @ a.float()
        if gain is not None:
            change = torch.addcmul(change, base.weight + change, gain[:, None] - 1)
        weight = (base.weight + change).to(base.weight.dtype)
        kept = kept + torch.dot((weight - base.weight).float().flatten(), change.flatten())
        whole = whole + torch.dot(change.flatten(), change.flatten())
        forwards[layer] = partial(linear, weight=weight, bias=base.bias)
    return forwards if kept >= _LEAST_KEPT * whole else {}
