"""Decides how training uses the memory: whether to shard, the size of a micro-batch, and when to refuse."""

from dataclasses import dataclass, replace
from typing import Any

from ..recipes import Recipe
from .devices import current_device
from .footprint import Footprint, footprint
from .hardware import Hardware

_USABLE = 0.8
# The estimate may be this much too high, so only a plan that exceeds the memory by more is refused.
_ERROR = 1.15
# Past these, a larger micro-batch is no faster.
_ENOUGH_TOKENS = {"cpu": 2048}
_ENOUGH_TOKENS_ELSEWHERE = 16384
# The strategy is chosen before the rows are read, for a row of `data.max_length` or this many tokens.
_LONG_ROW = 8192


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    activation_checkpointing: bool


def with_strategy(model: Any, recipe: Recipe, hardware: Hardware, sharded: bool) -> Hardware:
    """`sharded` is whether FSDP is asked for. `auto` takes it where DDP would not fit."""
    compute = recipe.compute
    if not sharded and compute.strategy == "auto" and compute.accelerate_config is None and _can_be_sharded(recipe):
        row = min(recipe.data.max_length or _LONG_ROW, _LONG_ROW)
        needed = footprint(model, recipe, hardware).peak(row, compute.activation_checkpointing is not False)
        sharded = needed > _USABLE * hardware.memory
    return replace(hardware, sharded=sharded and hardware.processes > 1)


def _can_be_sharded(recipe: Recipe) -> bool:
    return recipe.model.quantization != "8bit"


def plan_memory(cost: Footprint, recipe: Recipe, longest_row: int, hardware: Hardware | None = None) -> MemoryPlan:
    compute, hardware = recipe.compute, hardware or Hardware.of_this_process(recipe)
    usable = _USABLE * hardware.memory
    checkpointing = compute.activation_checkpointing
    if checkpointing == "auto":
        asked = compute.micro_batch_tokens if isinstance(compute.micro_batch_tokens, int) else 0
        checkpointing = cost.peak(max(longest_row, asked), False) > usable
    tokens = compute.micro_batch_tokens
    if tokens == "auto":
        per_token = cost.per_token_checkpointed if checkpointing else cost.per_token
        fitting = int((usable - cost.peak(0, checkpointing)) / per_token)
        enough = _ENOUGH_TOKENS.get(hardware.kind, _ENOUGH_TOKENS_ELSEWHERE)
        # The longest row runs in any case. Room past it lets rows that share a long prompt run together.
        tokens = max(longest_row, min(fitting, max(enough, longest_row + enough // 2)))
    return MemoryPlan(tokens, checkpointing)


def shortage(cost: Footprint, recipe: Recipe, longest_row: int, hardware: Hardware) -> str | None:
    """Why the longest row cannot be trained on even alone, and what would help."""
    compute = recipe.compute
    checkpointing = compute.activation_checkpointing is not False
    needed = cost.peak(longest_row, checkpointing)
    # An accelerate config may move weights to the host, which the estimate does not know.
    if compute.micro_batch_tokens != "auto" or compute.accelerate_config:
        return None
    if needed <= _ERROR * hardware.memory:
        if cost.scoring <= _ERROR * hardware.memory:
            return None
        return (
            f"The first machine scores the model alone, which needs about {cost.scoring / 1e9:.1f} GB on each of its "
            f"devices, and they have {hardware.memory / 1e9:.1f} GB. Use machines with more GPUs, or larger ones."
        )
    rows_decide = cost.peak(0, checkpointing) <= hardware.memory
    fixes = {
        "set compute.activation_checkpointing: auto": rows_decide and not checkpointing,
        "lower data.max_length": rows_decide,
        "set compute.strategy: fsdp": hardware.processes > 1 and not hardware.sharded and _can_be_sharded(recipe),
        "set lora.enabled: true": not recipe.lora.enabled,
        "set model.quantization: 4bit": recipe.lora.enabled and recipe.model.quantization != "4bit",
    }
    larger = "use more GPUs or larger ones" if hardware.kind == "cuda" else "use a larger machine"
    advice = ", ".join([*(fix for fix, helps in fixes.items() if helps), f"or {larger}"]).removeprefix("or ")
    return (
        f"Training needs about {needed / 1e9:.1f} GB on {hardware}, which has {hardware.memory / 1e9:.1f} GB. "
        f"{advice[0].upper()}{advice[1:]}. To try anyway, set compute.micro_batch_tokens to a number."
    )


def scoring_tokens(recipe: Recipe) -> int:
    """Without gradients a token holds only one layer's activations, so memory rarely sets the limit."""
    asked = recipe.compute.micro_batch_tokens
    return asked if isinstance(asked, int) else _ENOUGH_TOKENS.get(current_device().type, _ENOUGH_TOKENS_ELSEWHERE // 2)
