"""Answers each prompt in the fastest way that the model allows, and leaves the model as it was."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..adapters import without_adapter
from ..fused_layers import avoid_planned_attention
from ..inference import autocast_for
from ..lockstep import lockstep
from ..merged_weights import merged_weights
from .plain import pad_prompts, padded_batches, sample_padded
from .probe import decoder_of
from .settings import Request, Sample, Sampling
from .shared import sample_shared

# What a generation config may set and still be followed without transformers' `generate`.
_KNOWN_SETTINGS = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_length", "max_new_tokens", "repetition_penalty"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "use_cache", "cache_implementation"),
    *("transformers_version", "_from_model_config"),
}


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
    with lockstep(model):
        return answer_requests(model, requests, sampling, budget, share_prefixes, beat=beat)


@torch.no_grad()
def answer_requests(
    model: Any,
    requests: Sequence[Request],
    sampling: Sampling,
    budget: int,
    share_prefixes: bool,
    beat: Callable[[], None] = lambda: None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    collate: Callable[[list[int]], dict[str, Any]] | None = None,
) -> list[Sample]:
    """As `sample`, for a caller that keeps the ranks in lockstep itself.

    For prompts that are more than their tokens, `collate` makes the inputs of a batch from its places in `requests`.
    """
    body, settings = without_adapter(model), model.generation_config
    if sampling.stop_tokens is None:
        stops = settings.eos_token_id
        sampling = replace(sampling, stop_tokens=[stops] if isinstance(stops, int) else stops or [])
    if sampling.penalties and {name for name, value in settings.to_diff_dict().items() if value} - _KNOWN_SETTINGS:
        share_prefixes = False
    samples = {index: Sample([], stopped=False) for index, request in enumerate(requests) if request.limit <= 0}

    def unanswered(max_length: int | None = None) -> dict[int, Request]:
        fitting = (not max_length or len(one.prompt) + one.limit <= max_length for one in requests)
        return {index: requests[index] for index, fits in enumerate(fitting) if fits and index not in samples}

    if not unanswered():
        return list(samples.values())
    avoid_planned_attention(model)
    with _evaluating(model), merged_weights(model), autocast_for(model):
        if share_prefixes and not collate and (decoder := decoder_of(body)):
            for answered in sample_shared(body, decoder, unanswered(decoder.max_length), sampling, budget, beat):
                samples |= answered
                progress(len(samples), len(requests))
        for batch in padded_batches(model, unanswered(), budget):
            own = [requests[index] for index in batch]
            inputs = collate(batch) if collate else pad_prompts([request.prompt for request in own])
            samples.update(zip(batch, sample_padded(model, own, inputs, sampling, beat), strict=True))
            progress(len(samples), len(requests))
    return [samples[index] for index in range(len(requests))]


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Turns off dropout and activation checkpointing. Each module gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
