"""Greedy generation in batches, with the prompts' common beginning computed once."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device

from ..data.chat.tokens import decode
from ..patches import attention_of
from .adapters import without_adapter
from .devices import same_to_rounding
from .fused_layers import avoid_planned_attention
from .inference import autocast_for, generation_bytes, generation_room
from .merged_weights import merged_weights
from .sharing.long_rope import longest_short_row
from .sharing.prefix_cache import after_prefix
from .sharing.tree_attention import NAME
from .sharing.trie import common_length

_MAX_ROWS = {"cpu": 64}
_MAX_ROWS_ELSEWHERE = 128
# A token in the key-value cache takes a small part of the memory that it takes in training.
_CACHED_PER_TRAINED_TOKEN = 16
_SHORTEST_PREFIX_WORTH_SHARING = 16


@dataclass(frozen=True)
class Answer:
    text: str  # without the stop token
    stopped: bool  # it ended by itself, not at the limit
    tokens: int


def new_token_limit(reference_lengths: Sequence[int], asked: int | None) -> int:
    return asked or int(1.25 * max(reference_lengths, default=0)) + 8


@torch.no_grad()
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
    """What each prompt gives alone. `share_prefix` is for models that share prefixes in training.

    For prompts that are more than their tokens, `collate` makes the inputs of a batch from its places in `prompts`.
    """
    # LongRoPE takes its factors from a batch's last position, so a row that may pass its limit runs alone.
    switch = longest_short_row(model.config.get_text_config()) or tokenizer.model_max_length
    # A prompt near the end of the context would cut the answers of its whole batch short.
    longest_in_company = min(switch, tokenizer.model_max_length) - max_new_tokens
    switches = switch < tokenizer.model_max_length and any(len(prompt) > longest_in_company for prompt in prompts)
    shares = share_prefix and len(prompts) > 1 and not (_has_window(model) or switches)
    shared, answers = _common_prefix(prompts) if shares else 0, dict[int, Answer]()
    avoid_planned_attention(model)
    with merged_weights(model), autocast_for(model):
        prefix_cache = None
        if shared:
            prefix = torch.tensor([prompts[0][:shared]], device=model.device)
            prefix_cache = without_adapter(model).base_model(input_ids=prefix, use_cache=True).cache
        held_once = prefix_cache is not None and _takes_one_copy(model, prefix_cache, prompts[0][shared])
        most_rows = partial(_most_rows, model, max_new_tokens, shared, held_once, budget, generation_room(model))
        for batch in _batches(prompts, most_rows, longest_in_company):
            inputs = collate(batch) if collate else pad_prompts([prompts[index] for index in batch], shared)
            inputs = send_to_device(inputs, model.device)
            if prefix_cache is not None:
                inputs["cache"] = after_prefix(prefix_cache) if held_once else _copied(prefix_cache, len(batch))
            answers.update(zip(batch, _generate_batch(model, tokenizer, inputs, max_new_tokens), strict=True))
            progress(len(answers), len(prompts))
    return [answers[index] for index in range(len(prompts))]


def _generate_batch(model: Any, tokenizer: Any, inputs: dict[str, Any], max_new_tokens: int) -> list[Answer]:
    """`inputs` is a batch whose rows all end at the last column."""
    length = inputs["input_ids"].shape[1]
    limit = max(1, min(max_new_tokens, tokenizer.model_max_length - length))
    # Under FSDP, the caller keeps the ranks in step.
    sampling_off = {"do_sample": False, "temperature": None, "top_p": None, "top_k": None, "num_beams": 1}
    output = model.generate(
        **inputs, **sampling_off, max_new_tokens=limit, max_length=None, use_cache=True, synced_gpus=False
    )
    stops = set(model.generation_config.eos_token_id)
    answers = []
    for ids in output[:, length:].tolist():
        end = next((at for at, token in enumerate(ids) if token in stops), len(ids))
        answers.append(Answer(decode(tokenizer, ids[:end]), stopped=end < len(ids), tokens=end))
    return answers


def _copied(cache: Any, rows: int) -> Any:
    cache = copy.deepcopy(cache)
    cache.batch_repeat_interleave(rows)
    return cache


def _takes_one_copy(model: Any, prefix_cache: Any, token: int) -> bool:
    """Not with another attention than ours, nor where a model works on its keys after caching them."""
    if attention_of(model.config.get_text_config()) != NAME:
        return False
    backbone, ids = without_adapter(model).base_model, torch.tensor([[token]], device=model.device)
    expected = backbone(input_ids=ids, cache=_copied(prefix_cache, 1)).last_hidden_state
    try:
        found = backbone(input_ids=ids, cache=after_prefix(prefix_cache)).last_hidden_state
    except (RuntimeError, AttributeError, IndexError):
        return False
    return same_to_rounding(model, found, expected)


def _has_window(model: Any) -> bool:
    """A window counts columns, so padding in the middle of a row would move it."""
    config = model.config.get_text_config()
    layers = getattr(config, "layer_types", None)
    windows = (getattr(config, name, None) for name in ("sliding_window", "window_size", "attention_chunk_size"))
    return set(layers) != {"full_attention"} if layers else any(windows)


def _common_prefix(prompts: Sequence[list[int]]) -> int:
    common = reduce(lambda prefix, ids: prefix[: common_length(prefix, ids)], map(np.array, prompts))
    length = min(len(common), min(map(len, prompts)) - 1)
    return length if length >= _SHORTEST_PREFIX_WORTH_SHARING else 0


def _most_rows(model: Any, new_tokens: int, shared: int, held_once: bool, budget: int, room: int, longest: int) -> int:
    return min(
        _MAX_ROWS.get(model.device.type, _MAX_ROWS_ELSEWHERE),
        4 * budget // (longest - shared),
        _CACHED_PER_TRAINED_TOKEN * budget // (longest + new_tokens),
        room // generation_bytes(model, longest - shared, longest + new_tokens - (shared if held_once else 0)),
    )


def _batches(
    prompts: Sequence[list[int]], most_rows: Callable[[int], int], longest_in_company: int
) -> Iterator[list[int]]:
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    while order:
        longest = len(prompts[order[0]])
        rows = max(most_rows(longest), 1) if longest <= longest_in_company else 1
        yield order[:rows]
        order = order[rows:]


def pad_prompts(prompts: list[list[int]], at: int = 0, image_token: int | None = None) -> dict[str, Any]:
    """Pad after the first `at` tokens. A row pads with its first text token, which a repetition penalty sees anyway."""
    rows, masks, longest = [], [], max(map(len, prompts))
    for ids in prompts:
        filler, gap = next(token for token in ids if token != image_token), longest - len(ids)
        rows.append(ids[:at] + [filler] * gap + ids[at:])
        masks.append([1] * at + [0] * gap + [1] * (len(ids) - at))
    return {"input_ids": torch.tensor(rows), "attention_mask": torch.tensor(masks)}
