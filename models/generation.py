"""Greedy answers as text, for evaluation and prediction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..data.chat.tokens import decode
from .sampling.plain import pad_prompts as pad_prompts
from .sampling.sampler import answer_requests
from .sampling.settings import Request, Sampling

_GREEDY = Sampling(temperature=0, penalties=True)


@dataclass(frozen=True)
class Answer:
    text: str  # without the stop token
    stopped: bool  # it ended by itself, not at the limit
    tokens: int


def new_token_limit(reference_lengths: Sequence[int], asked: int | None) -> int:
    return asked or int(1.25 * max(reference_lengths, default=0)) + 8


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    budget: int,
    share_prefix: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
    collate: Callable[[list[int]], dict[str, Any]] | None = None,
) -> list[Answer]:
    """What each prompt gives alone. Under FSDP, the caller keeps the ranks in lockstep.

    For prompts that are more than their tokens, `collate` makes the inputs of a batch from its places in `prompts`.
    """
    context = tokenizer.model_max_length
    requests = [Request(list(ids), 0, max(1, min(max_new_tokens, context - len(ids)))) for ids in prompts]
    samples = answer_requests(model, requests, _GREEDY, budget, share_prefix, progress=progress, collate=collate)
    written = [sample.tokens[:-1] if sample.stopped else sample.tokens for sample in samples]
    return [Answer(decode(tokenizer, ids), one.stopped, len(ids)) for ids, one in zip(written, samples, strict=True)]
