"""Decides how training uses the memory: whether to shard, the size of a micro-batch, and when to refuse."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..recipes import Recipe
from .devices import current_device
from .footprint import Footprint, FrozenModel, footprint
from .hardware import Hardware

_USABLE = 0.8
# Weights may take that share alone. A GPU that then took one row at a time would mostly wait for its memory.
_USABLE_OF_THE_REST = 1 / 3
# The estimate may be this much too high, so only a plan that exceeds the memory by more is refused.
_ERROR = 1.15
# Past these, a larger micro-batch is no faster.
_ENOUGH_TOKENS = {"cpu": 2048}
_ENOUGH_TOKENS_ELSEWHERE = 16384
# The strategy is chosen before the rows are read, for a row of `data.max_length` or this many tokens.
_LONG_ROW = 8192
# PyTorch's own, which alone are known to update sharded weights.
_SHARDED_OPTIMIZERS = (None, "adamw", "adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
# By a word in the name: optimizers that page their state out or keep a low-rank one, and the user's own.
_UNKNOWN_STATE = ("paged", "galore", "apollo", "lomo", ":")


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_tokens: int
    activation_checkpointing: bool


def with_strategy(
    model: Any, recipe: Recipe, hardware: Hardware, sharded: bool, beside: Sequence[FrozenModel] = ()
) -> Hardware:
    """`sharded` is whether FSDP is asked for. `auto` takes it where DDP would not fit."""
    compute = recipe.compute
    if not sharded and compute.strategy == "auto" and compute.accelerate_config is None:
        cost, row = footprint(model, recipe, hardware, beside), min(recipe.data.max_length or _LONG_ROW, _LONG_ROW)
        needed = cost.peak(row, compute.activation_checkpointing is not False)
        sharded = needed > _USABLE * hardware.memory and _can_be_sharded(cost, recipe)
    return replace(hardware, sharded=sharded and hardware.processes > 1)


def _can_be_sharded(cost: Footprint, recipe: Recipe) -> bool:
    if recipe.model.quantization == "8bit" or cost.stored_quantised:
        return False
    return recipe.lora.enabled or recipe.train.optim in _SHARDED_OPTIMIZERS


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
        fixed = cost.peak(0, checkpointing)
        spare = _USABLE_OF_THE_REST * (hardware.memory - fixed) if hardware.kind == "cuda" else 0
        fitting = int(max(usable - fixed, spare) / per_token)
        enough = _ENOUGH_TOKENS.get(hardware.kind, _ENOUGH_TOKENS_ELSEWHERE)
        # The longest row runs in any case. Room past it lets rows that share a long prompt run together.
        tokens = max(longest_row, min(fitting, max(enough, longest_row + enough // 2)))
    return MemoryPlan(tokens, checkpointing)


def shortage(cost: Footprint, recipe: Recipe, longest_row: int, hardware: Hardware) -> str | None:
    """Why the longest row cannot be trained on even alone, and what would help."""
    compute = recipe.compute
    checkpointing = compute.activation_checkpointing is not False
    needed = cost.peak(longest_row, checkpointing)
    if needed <= _ERROR * hardware.memory or compute.micro_batch_tokens != "auto" or _may_need_less(recipe):
        return None
    return (
        f"Training needs about {needed / 1e9:.1f} GB on {hardware}, which has {hardware.memory / 1e9:.1f} GB. "
        f"{remedies(cost, recipe, longest_row, hardware)} To try anyway, set compute.micro_batch_tokens to a number."
    )


def remedies(cost: Footprint, recipe: Recipe, longest_row: int, hardware: Hardware) -> str:
    """A sentence on what would help a training that does not fit."""
    checkpointing = recipe.compute.activation_checkpointing is not False
    if cost.peak(longest_row, checkpointing) <= hardware.memory and recipe.compute.micro_batch_tokens != "auto":
        return "Lower compute.micro_batch_tokens, or set it to auto."
    rows_decide = cost.peak(0, checkpointing) <= hardware.memory
    can_be_packed = recipe.model.quantization != "4bit" and not cost.stored_quantised and not cost.mostly_experts
    fixes = {
        "set compute.activation_checkpointing: auto": rows_decide and not checkpointing,
        "lower data.max_length": rows_decide,
        "set compute.strategy: fsdp": hardware.processes > 1 and not hardware.sharded and _can_be_sharded(cost, recipe),
        "set lora.enabled: true": not recipe.lora.enabled,
        "set model.quantization: 4bit": recipe.lora.enabled and can_be_packed,
    }
    larger = "use more GPUs or larger ones" if hardware.kind == "cuda" else "use a larger machine"
    advice = ", ".join([*(fix for fix, helps in fixes.items() if helps), f"or {larger}"]).removeprefix("or ")
    return f"{advice[0].upper()}{advice[1:]}."


def _may_need_less(recipe: Recipe) -> bool:
    """Whether the recipe chooses its own devices, or saves memory in a way that the estimate does not know."""
    train = recipe.train
    offloads = train.extra.get("activation_offloading") or train.extra.get("activation_checkpointing_kwargs")
    own_state = not recipe.lora.enabled and any(word in (train.optim or "") for word in _UNKNOWN_STATE)
    return bool(recipe.compute.accelerate_config or offloads or own_state)


def scoring_tokens(recipe: Recipe) -> int:
    """Without gradients a token holds only one layer's activations, so memory rarely sets the limit."""
    asked = recipe.compute.micro_batch_tokens
    return asked if isinstance(asked, int) else _ENOUGH_TOKENS.get(current_device().type, _ENOUGH_TOKENS_ELSEWHERE // 2)
