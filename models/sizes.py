"""Reads a size from a model's config."""

from typing import Any


def size_in(config: Any, name: str, default: int) -> int:
    """A config of the user's own may lack it, and some give one for each layer."""
    if name in (getattr(config, "per_layer_attributes", None) or ()):  # as Gemma 4's head_dim
        return max(size_in(layer, name, default) for layer in config.per_layer_config)
    value = getattr(config, name, None) or default
    return max(value) if isinstance(value, list | tuple) else value
