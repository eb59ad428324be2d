"""Lets a float32 model decode on a CPU with merged copies of its weights, in the layout that oneDNN multiplies in.

A product with a few rows otherwise spends much of its time on bringing the weights into that layout.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ..fused_layers import is_lora, low_rank_term
from ..inference import free_bytes
from .products import has_onednn, is_plain_cpu

# The copies take as long to make as they save in about ten passes, and most short answers have ended by then.
_PASSES_BEFORE, _FEWEST_PASSES_AFTER = 8, 24
_SHARE_OF_FREE_MEMORY = 0.3
_USUAL_ROWS = 64


class PackedWeights(ExitStack):
    """For passes without gradients. The weights themselves are never written, and the copies go with the block."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model, self._passes = model, 0

    def before_pass(self, most_left: int) -> None:
        """Decided by counts and not by timing, so that a resumed run rounds as it did before."""
        self._passes += 1
        if self._passes == _PASSES_BEFORE and most_left >= _FEWEST_PASSES_AFTER and has_onednn():
            self._pack()

    def _pack(self) -> None:
        layers = _plain_layers(self._model)
        if sum(layer.weight.nbytes for layer in layers) > _SHARE_OF_FREE_MEMORY * free_bytes(self._model):
            return
        for layer in layers:
            weight = layer.weight
            if is_lora(layer) and (term := low_rank_term(layer)):
                weight = torch.addmm(weight, term.b, term.a, alpha=term.scale)
                weight = weight if term.gain is None else weight.mul_(term.gain[:, None])
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
            self.enter_context(patch.object(layer, "forward", partial(_product, layer.forward, packed, layer.bias)))


def _plain_layers(module: nn.Module) -> list[Any]:
    """Linear layers, and those under one adapter. A sharded layer's weights are no plain tensors."""
    if is_lora(module):
        term = low_rank_term(module)
        return [module] if term and not term.dropout and is_plain_cpu(term.a) and _is_plain(module.base_layer) else []
    return [module] if _is_plain(module) else [layer for child in module.children() for layer in _plain_layers(child)]


def _is_plain(layer: Any) -> bool:
    return type(layer) is nn.Linear and is_plain_cpu(layer.weight)


def _product(own: Any, packed: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    # Mixed precision turns autocast on only inside the model's `forward`, and an expert may get no token.
    if not (is_plain_cpu(inputs) and inputs.numel()):
        return own(inputs)
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), packed, bias, "none", [], "")
