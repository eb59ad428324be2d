"""Samples through transformers' `generate`, in padded batches. This works for every model, and shares nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from ..adapters import without_adapter
from .draws import Draws
from .settings import Request, Sample, Sampling

_NO_SEARCH = {"do_sample": False, "temperature": None, "top_p": None, "top_k": None, "num_beams": 1}


def pad_prompts(prompts: list[list[int]], image_token: int | None = None) -> dict[str, Any]:
    """On the left. A row pads with its first text token, which a repetition penalty sees anyway."""
    rows, masks, longest = [], [], max(map(len, prompts))
    for ids in prompts:
        filler, gap = next(token for token in ids if token != image_token), longest - len(ids)
        rows.append([filler] * gap + ids)
        masks.append([0] * gap + [1] * len(ids))
    return {"input_ids": torch.tensor(rows), "attention_mask": torch.tensor(masks)}


def sample_padded(
    model: Any, requests: Sequence[Request], inputs: dict[str, Any], sampling: Sampling, beat: Callable[[], None]
) -> list[Sample]:
    """`inputs` is a batch whose rows all end at the last column."""
    inputs, stops = send_to_device(inputs, model.device), list(sampling.stop_tokens or ())
    length, draws = inputs["input_ids"].shape[1], Draws(sampling, [request.seed for request in requests])
    limits = torch.tensor([request.limit for request in requests], device=model.device)

    def leave_one_token(ids: Tensor, scores: Tensor) -> Tensor:
        chosen = draws.next_tokens(scores, range(len(requests)))
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen[:, None], 0)

    def at_limit(ids: Tensor, scores: Tensor, **unused: Any) -> Tensor:
        beat()
        return limits <= ids.shape[1] - length

    with nullcontext() if sampling.penalties else _without_penalties(without_adapter(model)):
        output = model.generate(
            **inputs,
            **_NO_SEARCH,
            logits_processor=LogitsProcessorList([leave_one_token] if sampling.temperature else []),
            stopping_criteria=StoppingCriteriaList([at_limit]),
            eos_token_id=stops or None,
            max_new_tokens=max(request.limit for request in requests),
            max_length=None,
            use_cache=True,
        )
    samples = []
    for request, row in zip(requests, output[:, length:].tolist(), strict=True):
        ids = row[: request.limit]
        end = next((at for at, token in enumerate(ids, 1) if token in stops), None)
        samples.append(Sample(ids[:end], stopped=end is not None))
    return samples


@contextmanager
def _without_penalties(model: Any) -> Iterator[None]:
    """`generate` takes every setting that it is not given from the model's own config."""
    own = model.generation_config
    model.generation_config = GenerationConfig(pad_token_id=own.pad_token_id or 0)
    try:
        yield
    finally:
        model.generation_config = own
