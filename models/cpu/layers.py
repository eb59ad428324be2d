"""Linear, LoRA and norm layers for the CPU that compute the same with faster products and fewer temporaries."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from ...patches import replace_forward
from .. import fused_layers
from ..dora import with_gain
from .products import is_plain_cpu, linear, repays_onednn


class _Linear(torch.autograd.Function):
    """x Wᵀ + b + scale · (x Aᵀ) Bᵀ, with the low-rank term added in place."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor | None, scale: float
    ) -> Tensor:
        y, low = linear(x, weight, bias), None  # (tokens, out), (tokens, rank)
        if a is not None and b is not None:
            low = linear(x, a).mul_(scale)
            y.addmm_(low, b.T)
        ctx.save_for_backward(x if a is not None or weight.requires_grad else None, weight, a, b, low)
        ctx.scale = scale
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, low = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, needs_a, needs_b, _ = ctx.needs_input_grad
        dy = dy.contiguous()
        dx = linear(dy, weight.T) if needs_x else None
        da = db = None
        if a is not None:
            dlow = linear(dy, b.T).mul_(ctx.scale)
            da = linear(dlow.T, x.T) if needs_a else None
            db = linear(low.T, dy.T).T.contiguous() if needs_b else None
            dx = dx if dx is None else dx.addmm_(dlow, a)
        return dx, linear(dy.T, x.T) if needs_weight else None, dy.sum(dim=0) if needs_bias else None, da, db, None


class _FrozenRMSNorm(torch.autograd.Function):
    """weight · x / rms(x), in five passes over x where autograd takes over a dozen."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_() / x.shape[-1] + epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        dx = dy * weight
        along_x = torch.linalg.vecdot(dx, x)[..., None] * scale.square() / x.shape[-1]
        return dx.addcmul_(x, along_x, value=-1).mul_(scale), None, None


def speed_up_layers(model: nn.Module) -> None:
    """These layers take plain float32 on a CPU, and leave the rest to those of fused_layers.py."""
    fused_layers.avoid_planned_attention(model)
    for module in model.modules():
        if type(module) is nn.Linear and is_plain_cpu(module.weight):
            replace_forward(module, _linear_forward)
        elif fused_layers.is_lora(module):
            on_cpu = type(module.base_layer) is nn.Linear and module.base_layer.weight.is_cpu
            replace_forward(module, _lora_forward if on_cpu else fused_layers.lora_forward)
        elif _is_plain_rms_norm(module) and not getattr(model, "use_kernels", False):
            replace_forward(module, _norm_forward)


def trained_linear(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """For small layers. Where both would call the same library, PyTorch's own backward pass saves the Python."""
    if repays_onednn(len(rows) * weight.numel()):
        return _Linear.apply(rows, weight, bias, None, None, 1)
    return nn.functional.linear(rows, weight, bias)


def _is_plain_rms_norm(module: Any) -> bool:
    """Each family has a class of its own. These are Llama's formula, letter for letter."""
    ours, llamas = getattr(type(module).forward, "__code__", None), LlamaRMSNorm.forward.__code__
    same = ours and (ours.co_code, ours.co_names, ours.co_consts) == (llamas.co_code, llamas.co_names, llamas.co_consts)
    return bool(same)


def _norm_forward(norm: Any, hidden_states: Tensor) -> Tensor:
    if is_plain_cpu(hidden_states) and is_plain_cpu(norm.weight) and not norm.weight.requires_grad:
        return _FrozenRMSNorm.apply(hidden_states, norm.weight, norm.variance_epsilon)
    return fused_layers.norm_forward(norm, hidden_states)


def _apply(x: Tensor, layer: nn.Linear, a: Tensor | None = None, b: Tensor | None = None, scale: float = 1) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    # Not `out_features`: PEFT's copy of a tied head has it swapped with `in_features`.
    return _Linear.apply(rows, layer.weight, layer.bias, a, b, scale).view(*x.shape[:-1], len(layer.weight))


def _linear_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    plain = is_plain_cpu(input) and is_plain_cpu(layer.weight)
    return _apply(input, layer) if plain else nn.Linear.forward(layer, input)


def _lora_forward(layer: Any, x: Tensor, *args: Any, **options: Any) -> Tensor:
    plain = not (args or options) and is_plain_cpu(x) and is_plain_cpu(layer.base_layer.weight)
    if plain and (term := fused_layers.low_rank_term(layer)) and not term.dropout and is_plain_cpu(term.a):
        y = _apply(x, layer.base_layer, term.a, term.b, term.scale)
        return y if term.gain is None else with_gain(y, y, layer.base_layer.bias, term.gain)
    return fused_layers.lora_forward(layer, x, *args, **options)
