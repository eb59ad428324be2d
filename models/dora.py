"""DoRA, which gives each output of an adapted layer a trained length: gain · (W + scale · B A) x + bias.

PEFT builds B A and the adapted weight in float32 at every call. Here their rows' lengths come from thin products.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from peft.tuners.lora.variants import DoraLinearVariant
from peft.utils.integrations import dequantize_bnb_weight, dequantize_module_weight
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.pytorch_utils import Conv1D

# The layers within `gains_held`, each with its gain once it has run.
_held: dict[nn.Module, Tensor | None] = {}


def is_dora(layer: Any) -> bool:
    """A linear layer with a DoRA adapter."""
    return any(type(variant) is DoraLinearVariant for variant in getattr(layer, "lora_variant", {}).values())


def gain_of(layer: Any, adapter: str) -> Tensor:
    """(outputs,), in float32. As in PEFT, only the trained length takes a gradient."""
    if (held := _held.get(layer)) is not None:
        return held
    a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    gain = layer.lora_magnitude_vector[adapter].weight / row_lengths(layer.base_layer, a, b, layer.scaling[adapter])
    if layer in _held:
        _held[layer] = gain
    return gain


@contextmanager
def gains_held(model: nn.Module) -> Iterator[None]:
    """For passes without gradients. Decoding would otherwise measure every weight again for each token."""
    layers = [layer for layer in model.modules() if is_dora(layer) and layer not in _held]
    _held.update(dict.fromkeys(layers))
    try:
        yield
    finally:
        for layer in layers:
            del _held[layer]


def with_gain(outputs: Tensor, scaled: Tensor, bias: Tensor | None, gain: Tensor) -> Tensor:
    """outputs + (gain - 1) · (scaled - bias). In 16 bits the gain itself would round to 1."""
    unbiased = scaled if bias is None else scaled - bias.to(scaled.dtype)
    return torch.addcmul(outputs, unbiased, (gain - 1).to(outputs.dtype))


@torch.no_grad()
def row_lengths(base: nn.Module, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Of W + scale · B A, in float32, by |w + d|² = |w|² + 2 w·d + |d|²."""
    weight, device = _whole_weight(base), a.device.type
    with torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext():
        a, b = a.float(), b.float() * scale  # (rank, inputs), (outputs, rank)
        along = (weight @ a.T.to(weight.dtype)).float()
        own = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32)
        return (own.square() + torch.linalg.vecdot(b, torch.addmm(along, b, a @ a.T, beta=2))).sqrt()


def _whole_weight(base: Any) -> Tensor:
    """(outputs, inputs). Outside its layer's pass a sharded weight is gathered, which all ranks must do together."""
    weight = base.weight.full_tensor() if isinstance(base.weight, DTensor) else base.weight
    # FSDP hands a 4-bit weight back as a plain tensor, which PEFT would take for numbers.
    if packing := getattr(base, "quant_state", None):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(weight.data, packing)
    # On a CPU, PEFT's way for a whole module makes an 8-bit layer forget its scales.
    if type(weight).__name__ == "Int8Params":
        return dequantize_bnb_weight(weight, base.state)
    weight = dequantize_module_weight(base) if weight is base.weight else weight
    return weight.T if isinstance(base, Conv1D) else weight
