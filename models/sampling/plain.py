"""Samples through transformers' `generate`, in padded batches. This works for every model, and shares nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from ..adapters import without_adapter
from ..inference import generation_bytes, generation_room
from ..sharing.long_rope import longest_short_row
from .draws import Draws
from .settings import Request, Sample, Sampling

# A token in the key-value cache takes a small part of the memory that it takes in training.
_CACHED_PER_TRAINED_TOKEN = 16
_MAX_ROWS = {"cpu": 64}
_MAX_ROWS_ELSEWHERE = 128
_NO_SEARCH = {"do_sample": False, "temperature": None, "top_p": None, "top_k": None, "num_beams": 1}


def pad_prompts(prompts: list[list[int]], image_token: int | None = None) -> dict[str, Any]:
    """On the left. A row pads with its first text token, which a repetition penalty sees anyway."""
    rows, masks, longest = [], [], max(map(len, prompts))
    for ids in prompts:
        filler, gap = next(token for token in ids if token != image_token), longest - len(ids)
        rows.append([filler] * gap + ids)
        masks.append([0] * gap + [1] * len(ids))
    return {"input_ids": torch.tensor(rows), "attention_mask": torch.tensor(masks)}


def padded_batches(model: Any, requests: dict[int, Request], budget: int) -> Iterator[list[int]]:
    """Rows of a similar length, as many as fit in memory."""
    config, room = model.config.get_text_config(), generation_room(model)
    # LongRoPE takes its factors from a batch's last position, and learned positions end with the context.
    edge = longest_short_row(config) or getattr(config, "max_position_embeddings", None) or float("inf")
    order = sorted(requests, key=lambda index: -len(requests[index].prompt))
    while order:
        batch = order[: _MAX_ROWS.get(model.device.type, _MAX_ROWS_ELSEWHERE)]
        longest = len(requests[batch[0]].prompt)
        end = longest + max(requests[index].limit for index in batch)
        fitting = room // generation_bytes(model, longest, end)
        rows = min(len(batch), fitting, 4 * budget // longest, _CACHED_PER_TRAINED_TOKEN * budget // end)
        rows = max(rows, 1) if end <= edge else 1
        yield order[:rows]
        order = order[rows:]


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
            synced_gpus=False,  # `lockstep` does this
        )
    answers = []
    for request, row in zip(requests, output[:, length:].tolist(), strict=True):
        ids = row[: request.limit]
        answers.append(ids[: next((at for at, token in enumerate(ids, 1) if token in stops), None)])
    return draws.samples(answers)


@contextmanager
def _without_penalties(model: Any) -> Iterator[None]:
    """`generate` takes every setting that it is not given from the model's own config."""
    own = model.generation_config
    model.generation_config = GenerationConfig(pad_token_id=own.pad_token_id or 0)
    try:
        yield
    finally:
        model.generation_config = own
