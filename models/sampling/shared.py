"""Samples with each distinct prefix computed once. Rows share a slot until their answers differ or end."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from ..cpu.packed_weights import PackedWeights
from ..inference import generation_room, tokens_that_fit
from ..sharing.trie import Ids
from ..transfer import to_device
from .attention import logits_with
from .cache import BatchCache
from .draws import Draws
from .plain import pad_prompts
from .prefill import Prefill
from .probe import Decoder
from .segments import Segments, find_segments
from .settings import Request, Sample, Sampling

_MAX_ROWS = {"cpu": 128}
_MAX_ROWS_ELSEWHERE = 256
_BYTES_PER_LOGIT, _BYTES_PER_SCORE = 16, 20  # with their copies


@dataclass(frozen=True)
class _Batch:
    indices: list[int]
    requests: list[Request]
    prompts: list[Ids]  # distinct and sorted
    rows: list[list[int]]  # of each prompt, as places in `requests`
    segments: Segments
    limit: int


@dataclass(frozen=True)
class _Branch:
    """Rows whose answers are the same so far."""

    parent: int  # the slot that they were in
    token: int
    rows: list[int]


def sample_shared(
    model: Any,
    decoder: Decoder,
    requests: dict[int, Request],
    sampling: Sampling,
    budget: int,
    beat: Callable[[], None],
) -> Iterator[dict[int, Sample]]:
    """The answers of one batch after another."""
    # Llama 4 takes a token's column for its position, so no pass may be longer than a row.
    prefill = Prefill(model, min(tokens_that_fit(model, budget), decoder.max_length or budget), beat)
    batches = list(_batches(model, decoder, requests))
    passes_left = sum(batch.limit - 1 for batch in batches)
    with decoder.autocast(model), PackedWeights(model) as packed:
        for batch, following in zip(batches, [*batches[1:], None], strict=True):
            cache = BatchCache(decoder.layers, batch.segments, batch.limit - 1, model.device)
            logits = prefill(batch.prompts, cache, following.prompts[0] if following else None)
            answers, passes_left = _Answers(model, batch, sampling), passes_left - (batch.limit - 1)
            while branches := answers.extend(logits):
                packed.before_pass(most_left=passes_left + batch.limit - answers.length)
                positions = cache.advance([branch.parent for branch in branches])
                tokens = to_device(np.array([[branch.token] for branch in branches]), model.device)
                logits = logits_with(cache.attend, model, tokens, positions)
                beat()
            del cache  # before the next one is made
            yield dict(zip(batch.indices, answers.samples(), strict=True))


class _Answers:
    """The tokens of a batch's rows so far, and the slot that each unfinished row is in."""

    def __init__(self, model: Any, batch: _Batch, sampling: Sampling) -> None:
        self.length = 0
        self._requests, self._slots, self._stops = batch.requests, batch.rows, set(sampling.stop_tokens or ())
        self._tokens: list[list[int]] = [[] for _ in batch.requests]
        self._draws = Draws(sampling, [request.seed for request in batch.requests])
        penalty = float(model.generation_config.repetition_penalty or 1) if sampling.penalties else 1.0
        self._penalise = RepetitionPenaltyLogitsProcessor(penalty) if penalty != 1 else None
        if self._penalise:
            self._seen = to_device(pad_prompts([ids.tolist() for ids in batch.prompts])["input_ids"], model.device)

    def extend(self, logits: Tensor) -> list[_Branch]:
        """Draws a token for each row from its slot's logits. Returns the branches that go on, in their new slots."""
        if self._penalise:
            logits = self._penalise(self._seen, logits.float())
        places = [(slot, row) for slot, rows in enumerate(self._slots) for row in rows]
        sources = to_device(np.array([slot for slot, _ in places]), logits.device)
        drawn = self._draws.next_tokens(logits, [row for _, row in places], sources).tolist()
        self.length += 1
        going_on: dict[tuple[int, int], list[int]] = {}
        for (slot, row), token in zip(places, drawn, strict=True):
            self._tokens[row].append(token)
            if token not in self._stops and self.length < self._requests[row].limit:
                going_on.setdefault((slot, token), []).append(row)
        branches = _in_slots([_Branch(slot, token, rows) for (slot, token), rows in going_on.items()])
        self._slots = [branch.rows for branch in branches]
        if self._penalise and branches:
            parents, tokens = to_device(np.array([(one.parent, one.token) for one in branches]).T, logits.device)
            self._seen = torch.cat([self._seen[parents], tokens[:, None]], dim=1)
        return branches

    def samples(self) -> list[Sample]:
        return self._draws.samples(self._tokens)


def _in_slots(branches: Sequence[_Branch]) -> list[_Branch]:
    """A branch stays in its parent's slot where it can, so that little of the cache moves."""
    staying = {branch.parent: branch for branch in branches if branch.parent < len(branches)}
    moving = (branch for branch in branches if staying.get(branch.parent) is not branch)
    return [staying.get(slot) or next(moving) for slot in range(len(branches))]


def _batches(model: Any, decoder: Decoder, requests: dict[int, Request]) -> Iterator[_Batch]:
    """Neighbours in sorted order, as many as fit in memory."""
    order, room = sorted(requests, key=lambda index: requests[index].prompt), generation_room(model)
    config, most = model.config.get_text_config(), _MAX_ROWS.get(model.device.type, _MAX_ROWS_ELSEWHERE)

    def fits(batch: _Batch) -> bool:
        columns = max(map(len, batch.prompts)) + batch.limit
        row = _BYTES_PER_LOGIT * config.vocab_size + _BYTES_PER_SCORE * config.num_attention_heads * columns
        return batch.segments.cached_tokens(batch.limit) * decoder.token_bytes + len(batch.indices) * row <= room

    while order:
        size = -(-len(order) // -(-len(order) // most))
        while not fits(batch := _batch(requests, order, size)) and size > 1:
            size = size * 3 // 4
        yield batch
        order = order[len(batch.indices) :]


def _batch(requests: dict[int, Request], order: list[int], size: int) -> _Batch:
    """Up to `size` rows, and fewer where that keeps the rows of the last prompt together."""
    indices = order[:size]
    if size < len(order):
        indices = [index for index in indices if requests[index].prompt != requests[order[size]].prompt] or indices
    own = [requests[index] for index in indices]
    rows = [list(group) for _, group in groupby(range(len(own)), key=lambda row: own[row].prompt)]
    prompts = [np.array(own[group[0]].prompt) for group in rows]
    segments = find_segments(prompts, list(map(len, rows)))
    return _Batch(indices, own, prompts, rows, segments, max(request.limit for request in own))
