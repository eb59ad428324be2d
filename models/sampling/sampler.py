"""Cuts prompts into batches, and answers each batch in the fastest way that the model allows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .plain import pad_prompts, sample_padded
from .settings import Request, Sample, Sampling

_MAX_ROWS = 64


def sample(
    model: Any,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[int],
    max_new_tokens: int | Sequence[int],
    sampling: Sampling,
    budget: int,
    share_prefixes: bool = True,
    beat: Callable[[], None] = lambda: None,
) -> list[Sample]:
    """One answer for each prompt. For several answers, repeat a prompt with other seeds.

    The model may be in the middle of training, and is left as it was. If it is sharded, every rank must call this,
    if only with no prompts. `budget` is the tokens of one forward pass. `beat` is called after each pass.
    """
    model = model.module if isinstance(model, DistributedDataParallel) else model
    limits = [max_new_tokens] * len(prompts) if isinstance(max_new_tokens, int) else max_new_tokens
    requests = [Request(list(map(int, ids)), *rest) for ids, *rest in zip(prompts, seeds, limits, strict=True)]
    if sampling.stop_tokens is None:
        stops = model.generation_config.eos_token_id
        sampling = replace(sampling, stop_tokens=[stops] if isinstance(stops, int) else stops or [])
    samples = []
    with torch.no_grad(), _evaluating(model):
        for first in range(0, len(requests), _MAX_ROWS):
            batch = requests[first : first + _MAX_ROWS]
            samples += sample_padded(model, batch, pad_prompts([one.prompt for one in batch]), sampling, beat)
    return samples


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Turns off dropout and gradient checkpointing. Each module gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
