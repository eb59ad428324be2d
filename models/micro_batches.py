"""Cuts rows into micro-batches by a budget of tokens: along the trie with prefix sharing, by length without."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ..data.chat.tokens import TokenSequence
from .sharing.forward import IGNORED
from .sharing.trie import Ids, common_length, count_nodes, sort_key

# A padded micro-batch takes no further row once padding would pass this share of it.
_PADDING = 0.2
# Packed rows are padded for attention and for the output, so their padded size is held to this many budgets.
_PACKED_AREA = 4


@dataclass(frozen=True)
class BatchItem:
    """The smallest part of a step that can run alone: a sequence, or a DPO pair."""

    sequences: Sequence[Ids]  # what sets its cost; where nothing is shared, only the lengths count
    weight: float  # its part in the step's mean loss: its labels, or 1 for a pair
    payload: Any  # for the method's collator

    @property
    def length(self) -> int:
        return max(map(len, self.sequences))


Batches = list[list[BatchItem]]


def cut(items: Sequence[BatchItem], budget: int, shareable: Callable[[int], bool], ranks: int = 1) -> Batches:
    """`shareable` tells whether a row of a given length goes through the trie. An item past the budget runs alone.

    Rank r takes every `ranks`-th micro-batch from the r-th. Some are empty if there are too few items.
    """
    shared = _TrieOrder([item for item in items if shareable(item.length)])
    padded = [item for item in items if not shareable(item.length)]
    lengths = [list(map(len, item.sequences)) for item in padded]

    def within(tokens: int) -> Batches:
        # Where there is room for large micro-batches, as on a GPU, another pass costs as much as many tokens.
        groups = of_like_length(lengths, max(64, budget // 32), tokens)
        return shared.cut(tokens, ranks == 1) + [[padded[index] for index in group] for group in groups]

    return _evenly(within, budget, ranks)


def cut_packed(items: Sequence[BatchItem], budget: int, ranks: int = 1) -> Batches:
    """For a model that runs its rows end to end."""
    return _evenly(lambda tokens: _packed(items, tokens), budget, ranks)


def _evenly(within: Callable[[int], Batches], budget: int, ranks: int) -> Batches:
    """Ranks wait for the slowest, so take the smallest budget that needs no more passes than the full one."""
    batches = within(budget)
    if ranks == 1:
        return batches
    places = math.ceil(len(batches) / ranks) * ranks
    smallest = bisect_left(range(budget), True, lo=1, key=lambda tokens: len(within(tokens)) <= places)
    return for_ranks(within(smallest), ranks)


def _packed(items: Sequence[BatchItem], budget: int) -> Batches:
    batches: Batches = []
    tokens = 0
    for item in sorted(items, key=lambda item: -item.length):
        tokens += item.length
        if batches and tokens <= budget and (len(batches[-1]) + 1) * batches[-1][0].length <= _PACKED_AREA * budget:
            batches[-1].append(item)
        else:
            batches.append([item])
            tokens = item.length
    return batches


def unshared_tokens(batch: Sequence[BatchItem], packed: bool) -> int:
    """What a micro-batch computes without prefix sharing."""
    lengths = [len(sequence) for item in batch for sequence in item.sequences]
    return sum(lengths) if packed else len(lengths) * max(lengths, default=0)


def for_ranks(batches: Batches, ranks: int) -> Batches:
    """Split the largest micro-batches until every rank has equally many. Those that are left over stay empty."""
    batches = list(batches)
    while len(batches) % ranks:
        largest = max(batches, key=lambda batch: sum(item.length for item in batch) * (len(batch) > 1))
        if len(largest) < 2:
            return batches + [[] for _ in range(-len(batches) % ranks)]
        at = next(index for index, batch in enumerate(batches) if batch is largest)
        ends = np.cumsum([item.length for item in largest])
        middle = 1 + int(np.abs(ends[:-1] - ends[-1] / 2).argmin())
        batches[at : at + 1] = [largest[:middle], largest[middle:]]
    return batches


class _TrieOrder:
    """Items in the order of their trie, in which those that share a prefix are neighbours."""

    def __init__(self, items: list[BatchItem]) -> None:
        self._items = sorted(items, key=lambda item: sort_key(item.sequences[0]))
        self._sizes = [count_nodes(item.sequences) for item in self._items]
        self._overlaps = [0, *(common_length(a.sequences[0], b.sequences[0]) for a, b in pairwise(self._items))]

    def cut(self, budget: int, at_short_prefixes: bool) -> Batches:
        items, sizes, overlaps = self._items, self._sizes, self._overlaps
        batches: Batches = []
        start = 0
        while start < len(items):
            end, nodes = start + 1, sizes[start]
            while end < len(items) and nodes + sizes[end] - overlaps[end] <= budget:
                nodes, end = nodes + sizes[end] - overlaps[end], end + 1
            if end < len(items) and at_short_prefixes:
                # A cut repeats the prefix that it passes through. The batch stays at least half full.
                end = min(range(end, (start + end) // 2, -1), key=lambda at: overlaps[at] // 32)
            batches.append(items[start:end])
            start = end
        return batches


def of_like_length(lengths: Sequence[Sequence[int]], spare: int, budget: float = math.inf) -> list[list[int]]:
    """The indices of items, each with the lengths of its rows, in groups to pad together; the longest first.

    A group may always have `spare` tokens of padding.
    """
    groups: list[list[int]] = []
    rows = tokens = width = 0
    for index in sorted(range(len(lengths)), key=lambda index: -max(lengths[index])):
        own = lengths[index]
        rows, tokens = rows + len(own), tokens + sum(own)
        if groups and (area := rows * width) <= budget and area - tokens <= max(_PADDING * area, spare):
            groups[-1].append(index)
        else:
            groups.append([index])
            rows, tokens, width = len(own), sum(own), max(own)
    return groups


def sequence_item(sequence: TokenSequence) -> BatchItem:
    return BatchItem([np.array(sequence.ids, dtype=np.int64)], sequence.trained_tokens, sequence)


def pad_sequences(sequences: Sequence[TokenSequence], pad_id: int) -> dict[str, torch.Tensor]:
    """Right-padded input_ids, attention_mask and labels, each (rows, length). Padding is masked by position."""
    shape = (len(sequences), max(len(sequence.ids) for sequence in sequences))
    input_ids, attention_mask = torch.full(shape, pad_id), torch.zeros(shape, dtype=torch.long)
    labels = torch.full(shape, IGNORED)
    for row, sequence in enumerate(sequences):
        input_ids[row, : len(sequence.ids)] = torch.as_tensor(sequence.ids)
        attention_mask[row, : len(sequence.ids)] = 1
        for start, end in sequence.spans:
            labels[row, start:end] = input_ids[row, start:end]
    return {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
