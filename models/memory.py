"""Estimates the memory that training takes, and picks the size of a micro-batch from it."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from ..recipes import Recipe
from .adapters import count_parameters
from .devices import compute_dtype, current_device, memory_bytes
from .loading import weights_dtype

_LIBRARIES = 2**30
_USABLE = 0.8
# Past these, a larger micro-batch is no faster.
_ENOUGH_TOKENS = {"cpu": 2048}
_ENOUGH_TOKENS_ELSEWHERE = 16384


@dataclass(frozen=True)
class Footprint:
    """Bytes, for one process."""

    fixed: int  # weights, gradients, optimizer state and the output head's work space
    per_token: int
    per_token_checkpointed: int

    def peak(self, tokens: int, checkpointing: bool) -> int:
        return self.fixed + tokens * (self.per_token_checkpointed if checkpointing else self.per_token)


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    activation_checkpointing: bool


def footprint(model: Any, recipe: Recipe) -> Footprint:
    config = model.config.get_text_config()
    trainable, total = (counts.total() for counts in count_parameters(model))
    # A config of the user's own may call them otherwise.
    hidden, layers = getattr(config, "hidden_size", 768), getattr(config, "num_hidden_layers", 12)
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    inner = max(inner) if isinstance(inner, list) else inner
    embeddings = config.vocab_size * hidden * (1 if getattr(config, "tie_word_embeddings", True) else 2)
    stored = weights_dtype(recipe).itemsize
    packed = {"none": stored, "8bit": 1, "4bit": 0.53}[recipe.model.quantization]
    frozen = total - trainable
    weights = min(embeddings, frozen) * stored + max(frozen - embeddings, 0) * packed
    # A trained parameter is held four times in float32: itself, its gradient, and Adam's two moments.
    shards = int(os.environ.get("WORLD_SIZE", 1)) if os.environ.get("ACCELERATE_USE_FSDP") == "true" else 1
    fixed = _LIBRARIES + (weights + 16 * trainable) / shards
    # In 16 bits, norms and LoRA still keep float32 copies.
    width = 4 if compute_dtype(recipe.model, current_device()) == torch.float32 else 3
    layer = (10 * hidden + 4 * inner) * width
    return Footprint(int(fixed), layers * layer, 2 * layer + layers * hidden * width)


def plan_memory(cost: Footprint, recipe: Recipe, longest_row: int) -> MemoryPlan:
    compute, device = recipe.compute, current_device()
    room = _USABLE * memory_bytes(device) - cost.fixed
    checkpointing = compute.activation_checkpointing
    if checkpointing == "auto":
        asked = compute.micro_batch_tokens if isinstance(compute.micro_batch_tokens, int) else 0
        checkpointing = max(longest_row, asked) * cost.per_token > room
    tokens = compute.micro_batch_tokens
    if tokens == "auto":
        fitting = int(room / (cost.per_token_checkpointed if checkpointing else cost.per_token))
        enough = _ENOUGH_TOKENS.get(device.type, _ENOUGH_TOKENS_ELSEWHERE)
        # Room past the longest row lets rows that share a long prompt run together.
        tokens = max(1, min(fitting, max(enough, longest_row + enough // 2)))
    return MemoryPlan(tokens, checkpointing)


def scoring_tokens(recipe: Recipe) -> int:
    """Without gradients a token holds only one layer's activations, so memory rarely sets the limit."""
    asked = recipe.compute.micro_batch_tokens
    return asked if isinstance(asked, int) else _ENOUGH_TOKENS.get(current_device().type, _ENOUGH_TOKENS_ELSEWHERE // 2)
