"""Cuts rows into micro-batches by a budget of tokens: along the trie with prefix sharing, by length without."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ..data.chat_tokens import TokenSequence
from .sharing import IGNORED
from .trie import Ids, common_length, count_nodes, sort_key

# A padded micro-batch takes no further row once padding would pass this share of it.
_PADDING = 0.2
# Packed rows are padded for attention and for the output, so their padded size is held to this many budgets.
_PACKED_AREA = 4


@dataclass(frozen=True)
class Piece:
    """The smallest part of a step that can run alone: a sequence, or a DPO pair."""

    sequences: Sequence[Ids]  # what sets its cost; where nothing is shared, only the lengths count
    weight: float  # its part in the step's mean loss: its labels, or 1 for a pair
    payload: Any  # for the method's collator

    @property
    def length(self) -> int:
        return max(map(len, self.sequences))


def cut(pieces: Sequence[Piece], budget: int, shareable: Callable[[int], bool]) -> list[list[Piece]]:
    """`shareable` tells whether a row of a given length goes through the trie. A piece past the budget runs alone."""
    shared = [piece for piece in pieces if shareable(piece.length)]
    padded = [piece for piece in pieces if not shareable(piece.length)]
    return _along_the_trie(shared, budget) + _by_length(padded, budget)


def cut_packed(pieces: Sequence[Piece], budget: int) -> list[list[Piece]]:
    """For a model that runs its rows end to end."""
    batches: list[list[Piece]] = []
    tokens = 0
    for piece in sorted(pieces, key=lambda piece: -piece.length):
        tokens += piece.length
        if batches and tokens <= budget and (len(batches[-1]) + 1) * batches[-1][0].length <= _PACKED_AREA * budget:
            batches[-1].append(piece)
        else:
            batches.append([piece])
            tokens = piece.length
    return batches


def unshared_tokens(batch: Sequence[Piece], packed: bool) -> int:
    """What a micro-batch computes without prefix sharing."""
    lengths = [len(sequence) for piece in batch for sequence in piece.sequences]
    return sum(lengths) if packed else len(lengths) * max(lengths)


def for_ranks(batches: list[list[Piece]], ranks: int) -> list[list[Piece]]:
    """Split the largest micro-batches until every rank has equally many. Those that are left over stay empty."""
    batches = list(batches)
    while len(batches) % ranks:
        largest = max(batches, key=lambda batch: sum(piece.length for piece in batch) * (len(batch) > 1))
        if len(largest) < 2:
            return batches + [[] for _ in range(-len(batches) % ranks)]
        at = next(index for index, batch in enumerate(batches) if batch is largest)
        ends = np.cumsum([piece.length for piece in largest])
        middle = 1 + int(np.abs(ends[:-1] - ends[-1] / 2).argmin())
        batches[at : at + 1] = [largest[:middle], largest[middle:]]
    return batches


def _along_the_trie(pieces: list[Piece], budget: int) -> list[list[Piece]]:
    pieces = sorted(pieces, key=lambda piece: sort_key(piece.sequences[0]))
    sizes = [count_nodes(piece.sequences) for piece in pieces]
    overlaps = [0, *(common_length(first.sequences[0], second.sequences[0]) for first, second in pairwise(pieces))]
    batches: list[list[Piece]] = []
    start = 0
    while start < len(pieces):
        end, nodes = start + 1, sizes[start]
        while end < len(pieces) and nodes + sizes[end] - overlaps[end] <= budget:
            nodes, end = nodes + sizes[end] - overlaps[end], end + 1
        if end < len(pieces):
            # A cut repeats the prefix that it passes through, so cut where that is short, if the batch stays half full.
            end = min(range(end, (start + end) // 2, -1), key=lambda at: overlaps[at] // 32)
        batches.append(pieces[start:end])
        start = end
    return batches


def _by_length(pieces: list[Piece], budget: int) -> list[list[Piece]]:
    # Where there is room for large micro-batches, as on a GPU, another pass costs as much as many tokens.
    groups = of_like_length([list(map(len, piece.sequences)) for piece in pieces], max(64, budget // 32), budget)
    return [[pieces[index] for index in group] for group in groups]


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


def sequence_piece(sequence: TokenSequence) -> Piece:
    return Piece([np.array(sequence.ids, dtype=np.int64)], sequence.trained_tokens, sequence)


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
