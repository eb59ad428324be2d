"""LongRoPE with each row's own factors. transformers chooses them for a whole batch, by its longest row."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


def longest_short_row(config: Any) -> int | None:
    """Rows with more tokens than this take the long factors. None for any other position encoding."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


@contextmanager
def factors_by_row(model: Any, is_long: Tensor) -> Iterator[None]:
    """`is_long` is (rows, 1) or (1, tokens). It holds even where a row's last tokens are not computed."""
    limit = longest_short_row(model.config.get_text_config())
    assert limit

    def choose(rotary: Any, args: tuple[Any, ...], options: dict[str, Any], output: Any) -> tuple[Tensor, ...]:
        states, positions = args[0], options["position_ids"] if "position_ids" in options else args[1]
        # The largest position decides, so one is added or the large ones are left out.
        short = rotary.forward(states, positions.clamp(max=limit - 1))
        long = rotary.forward(states, torch.nn.functional.pad(positions, (0, 1), value=limit))
        return tuple(torch.where(is_long[..., None], far[:, :-1], near) for far, near in zip(long, short, strict=True))

    with ExitStack() as hooks:
        for module in model.modules():
            if getattr(module, "rope_type", None) == "longrope":
                hooks.enter_context(module.register_forward_hook(choose, with_kwargs=True))
        yield
