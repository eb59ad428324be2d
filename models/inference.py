"""The precision and the memory that a model has for scoring and generation."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ..patches import attention_of
from .devices import memory_bytes
from .sizes import size_in

# The rest is for what the estimates leave out, and for gaps between allocations.
_USABLE = 0.6


def autocast_for(model: Any) -> AbstractContextManager[Any]:
    """As in training. Otherwise the float32 weights beside a 16-bit base would be multiplied in float32."""
    # Not `model.dtype`, which is that of the first weights, and those may be trained ones.
    lower = next((own.dtype for own in model.parameters() if own.dtype in (torch.bfloat16, torch.float16)), None)
    return torch.autocast(model.device.type, lower) if lower else nullcontext()


def free_bytes(model: Any) -> int:
    """Off CUDA it is what the weights leave, so that other programs do not change how rows are batched."""
    device = model.device
    if device.type == "cuda":
        return memory_bytes(device) - torch.cuda.memory_allocated(device)
    own = (getattr(weights, "to_local", weights.detach)() for weights in model.parameters())
    return memory_bytes(device) - sum(weights.nbytes for weights in own)


def tokens_that_fit(model: Any, budget: int) -> int:
    """The budget of a micro-batch without gradients, or less if memory is short."""
    return max(1, min(budget, int(_USABLE * free_bytes(model)) // _activation_bytes(model)))


def generation_bytes(model: Any, prompt: int, cached: int) -> int:
    """For one row that runs `prompt` tokens at once, and whose own cache grows to `cached` tokens."""
    config = model.config.get_text_config()
    heads = size_in(config, "num_attention_heads", 12)
    head_size = size_in(config, "head_dim", size_in(config, "hidden_size", 768) // heads)
    # One more layer's worth, since a cache grows by being copied.
    layers = size_in(config, "num_hidden_layers", 12) + 1
    cache = cached * layers * 2 * size_in(config, "num_key_value_heads", heads) * head_size * model.dtype.itemsize
    # Eager attention writes every score out, in several copies. SDPA holds only a mask.
    scores = prompt * cached * (12 * heads if "eager" in (attention_of(config) or "") else 5)
    return cache + scores + prompt * _activation_bytes(model) + 16 * size_in(config, "vocab_size", 0)


def generation_room(model: Any) -> int:
    return int(_USABLE * free_bytes(model))


def _activation_bytes(model: Any) -> int:
    """What a token holds at the widest point of one layer."""
    config = model.config.get_text_config()
    hidden = size_in(config, "hidden_size", 768)
    experts = size_in(config, "num_experts_per_tok", 0)
    inner = size_in(config, "intermediate_size", 4 * hidden)
    routed = experts * (3 * size_in(config, "moe_intermediate_size", inner) + 2 * hidden)
    return (8 * hidden + max(3 * inner, routed)) * model.dtype.itemsize
