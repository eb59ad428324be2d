"""Decides which layers of a model get a LoRA adapter."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from ..errors import UserError
from .parts import bypassed_layers, routed_experts, routers

ALL_LINEAR = "all-linear"


def lora_targets(model: Any, wanted: list[str], frozen: Collection[str] = ()) -> dict[str, Any]:
    """PEFT's settings for `lora.target_modules`. Nothing in the `frozen` modules gets an adapter.

    all-linear leaves out routers, routed experts, and layers whose adapter would get no gradient.
    """
    named = [name for name in wanted if name != ALL_LINEAR]
    experts, gates = routed_experts(model), routers(model)
    for name, router in gates.items():
        if is_named(name, named) and isinstance(router, nn.Linear) and "Router" in type(router).__name__:
            raise UserError(f"lora.target_modules: this model's router, {name}, takes no adapter. Leave it out.")
    # transformers holds the experts of a layer in one tensor for each projection.
    stacked = {
        f"{_in_layer(name)}.{leaf}"
        for name, module in experts.items()
        for leaf, weights in module.named_parameters(recurse=False)
        if weights.ndim == 3 and is_named(name, named)
    }
    if stacked:
        named = [name for name in named if not any(is_named(module, [name]) for module in experts)]
    modules: str | list[str] = named
    excluded = list(frozen)
    if ALL_LINEAR in wanted:
        excluded += [name for name in bypassed_layers(model) if not is_named(name, named)]
        # Given the shorthand, PEFT would add the routers and every expert.
        spelled_out = bool(experts) or len(set(wanted)) > 1
        modules = sorted({*named, *_linear(model, [*excluded, *experts, *gates])}) if spelled_out else ALL_LINEAR
    return {
        "target_modules": modules,
        "target_parameters": sorted(stacked) or None,
        "exclude_modules": pattern_of(excluded),
    }


def is_named(module: str, names: Iterable[str]) -> bool:
    """As PEFT matches a list of names."""
    return any(f".{module}".endswith(f".{name}") for name in names)


def pattern_of(modules: Iterable[str]) -> str | None:
    """Matches these modules and all that they hold."""
    names = dict.fromkeys(re.escape(name) for name in modules)
    return "(" + "|".join(names) + r")(\..*)?" if names else None


def _linear(model: Any, left_out: list[str]) -> set[str]:
    """Named from the layer down: PEFT takes a bare down_proj for the routed experts' too."""
    prefixes, head = tuple(f"{name}." for name in left_out), model.get_output_embeddings()
    return {
        _in_layer(name)
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
        and module is not head
        and not f"{name}.".startswith(prefixes)
    }


def _in_layer(name: str) -> str:
    return re.sub(r"^.*?\.\d+\.", "", name)
