"""LoRA and norm layers for 16 bits and for GPUs, which compute the same in fewer operations."""

from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import dropout, linear, rms_norm

from .dora import gain_of, is_dora, with_gain


class LowRankTerm(NamedTuple):
    """scale · dropout(x) Aᵀ Bᵀ. DoRA then multiplies the layer's output, but not its bias, by `gain`."""

    a: Tensor
    b: Tensor
    scale: float
    dropout: float
    gain: Tensor | None

    def to(self, dtype: torch.dtype) -> "LowRankTerm":
        return self._replace(a=self.a.to(dtype), b=self.b.to(dtype))


def precision_of(states: Tensor) -> torch.dtype:
    """What a matrix product with these states computes in."""
    device = states.device.type
    lowered = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if lowered else states.dtype


def avoid_planned_attention(model: nn.Module) -> None:
    """On Hopper, SDPA prefers cuDNN, which stops to plan each new shape. Our batches are not padded to a few shapes.

    This holds for the whole process, since a checkpointed layer runs again outside any context of ours.
    """
    if any(weights.is_cuda for weights in model.parameters()):
        torch.backends.cuda.enable_cudnn_sdp(False)


def is_lora(module: nn.Module) -> bool:
    """PEFT's layer on a plain or a bitsandbytes base. Importing the latter's classes would import bitsandbytes."""
    return type(module) is lora.Linear or type(module).__module__ == "peft.tuners.lora.bnb"


def low_rank_term(layer: Any) -> LowRankTerm | None:
    """What a LoRA layer now adds to its base. None if that is nothing, or anything but one LoRA or DoRA adapter."""
    names = layer.active_adapters
    if layer.disable_adapters or layer.merged or list(layer.lora_A) != names or len(names) != 1:
        return None
    if layer.lora_variant and not is_dora(layer):
        return None
    a, b, drops = layer.lora_A[names[0]], layer.lora_B[names[0]], layer.lora_dropout[names[0]]
    # FSDP changes the class of a module whose weights it gathers in that module's own call.
    if type(a) is not nn.Linear or type(b) is not nn.Linear or b.bias is not None:
        return None
    dropped = getattr(drops, "p", 0.0) if drops.training else 0.0
    gain = gain_of(layer, names[0]) if layer.lora_variant else None
    return LowRankTerm(a.weight, b.weight, layer.scaling[names[0]], dropped, gain)


def lora_forward(layer: Any, x: Tensor, *args: Any, **options: Any) -> Tensor:
    """PEFT casts x up to the adapter's float32, and autocast casts it down again and keeps that copy."""
    dtype = precision_of(x)
    if args or options or (dtype.itemsize != 2 and not layer.lora_variant) or not (term := low_rank_term(layer)):
        return type(layer).forward(layer, x, *args, **options)
    return add_term(layer.base_layer, term.to(dtype), x)


def add_term(base: Any, term: LowRankTerm, x: Tensor) -> Tensor:
    """base(x) and the term, which is scaled and added within its last product."""
    rows = x.reshape(-1, x.shape[-1]).to(term.a.dtype)
    y, dropped = base(rows), dropout(rows, term.dropout) if term.dropout else rows
    low = linear(dropped, term.a)
    # Another base may hand back a view that autograd does not let us change.
    add = Tensor.addmm_ if type(base) is nn.Linear else Tensor.addmm
    y = add(y, low, term.b.T, alpha=term.scale)
    if term.gain is not None:
        # PEFT's DoRA rescales what the whole layer makes of the dropped input.
        scaled = add(base(dropped), low, term.b.T, alpha=term.scale) if term.dropout else y
        y = with_gain(y, scaled, base.bias, term.gain)
    return y.view(*x.shape[:-1], y.shape[-1])


def norm_forward(norm: Any, hidden_states: Tensor) -> Tensor:
    """Llama's RMS norm. On CUDA, PyTorch has it as one kernel, which sums in float32 too."""
    weight = norm.weight
    fits = weight.ndim == 1 and weight.dtype == hidden_states.dtype
    if not (fits and (hidden_states.is_cuda or weight.dtype.itemsize == 2)):
        return type(norm).forward(norm, hidden_states)
    with torch.autocast(hidden_states.device.type, enabled=False):
        return rms_norm(hidden_states, weight.shape, weight, norm.variance_epsilon)
