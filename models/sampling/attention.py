"""Runs a model with its attention in the sampler's hands, which then keeps the keys and values itself."""

from collections.abc import Callable
from itertools import count
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from ...patches import attention_of, set_attention

# transformers builds no mask for a name that has no mask function.
_NAME = "tuneyard_sampling"

# (the layer's number, query, key, value, transformers' options) -> (rows, queries, heads, size)
Attend = Callable[[int, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]


def logits_with(attend: Attend, model: Any, tokens: Tensor, positions: Tensor, kept: Tensor | int = 1) -> Tensor:
    """(rows × kept columns, vocabulary)."""
    config, layers = model.config.get_text_config(), count()
    own = attention_of(config)
    set_attention(config, _NAME)
    try:
        inputs = {"input_ids": tokens, "position_ids": positions, "use_cache": False, "logits_to_keep": kept}
        return model(**inputs, tuneyard_attend=lambda *states: attend(next(layers), *states)).logits.flatten(0, 1)
    finally:
        set_attention(config, own)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, tuneyard_attend: Any, **options: Any
) -> tuple[Tensor, None]:
    # The probe meets this. Its comparison would not show a bias that is small, or a mask that hides only far keys.
    if attention_mask is not None or options.get("position_bias") is not None:
        raise ValueError("The model adds a mask or a bias of its own to attention.")
    return tuneyard_attend(query, key, value, options).to(value.dtype), None


AttentionInterface.register(_NAME, _attention)
