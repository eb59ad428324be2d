"""The keys and values of a batch that decodes: shared segments once, and a slot for each distinct answer so far."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..sharing.trie import Ids
from ..transfer import to_device
from .segments import Segment, Segments, width

_PADDING = -1


class States(NamedTuple):
    """The keys or the values of one layer, for one token."""

    heads: int
    size: int
    dtype: torch.dtype


Layers = Sequence[tuple[States, States]]
# For a level: the segment, the column and the trie's node of each token to be stored.
Places = list[tuple[Tensor, Tensor, Tensor]]


@dataclass
class _Level:
    """Layers of one shape are views of one block, so that a slot moves in one copy and not in one a layer."""

    blocks: list[Tensor]  # (keys and values of the layers, segments, heads, columns, size)
    layers: list[tuple[Tensor, Tensor]]

    @classmethod
    def empty(cls, layers: Layers, segments: int, columns: int, padded: int, device: torch.device) -> "_Level":
        blocks = {
            kind: torch.empty(count, segments, kind.heads, columns, kind.size, dtype=kind.dtype, device=device)
            for kind, count in Counter(kind for layer in layers for kind in layer).items()
        }
        for block in blocks.values():
            block[..., :padded, :] = 0  # a mask cannot hide a NaN
        unused = {kind: iter(block) for kind, block in blocks.items()}
        return cls(list(blocks.values()), [(next(unused[keys]), next(unused[values])) for keys, values in layers])


class BatchCache:
    """Slots are in use from the first on. A slot's own prompt tokens end at one column, where its answer begins."""

    def __init__(self, layers: Layers, segments: Segments, new_tokens: int, device: torch.device) -> None:
        self._segments, self._device, self._dtype = segments, device, layers[0][0].dtype
        self._heads = {keys.heads for keys, _ in layers}
        self._widths = [width(level) for level in segments.levels]
        self._shared = [
            _Level.empty(layers, len(level), columns, columns, device)
            for level, columns in zip(segments.levels, self._widths, strict=True)
        ]
        self._filled = width(segments.own)
        self._own = _Level.empty(layers, segments.rows, self._filled + new_tokens, self._filled, device)
        self._positions_by_prompt = to_device(_positions(segments, new_tokens), device)
        self._prompts = np.arange(len(segments.own))  # of each slot
        self._arrange()

    def places(self, paths: dict[int, Ids]) -> Places:
        """Where the nodes of a trie belong, given the paths of some prompts. A segment comes from its first prompt."""
        places = []
        for level in (*self._segments.levels, self._segments.own):
            found, end = [np.zeros((3, 0), dtype=np.int64)], width(level)
            for number, segment in enumerate(level):
                if (first := segment.prompts[0]) in paths:
                    nodes = paths[first][segment.start : segment.end]
                    found.append(np.stack([np.full_like(nodes, number), np.arange(end - len(nodes), end), nodes]))
            numbers, columns, indices = to_device(np.concatenate(found, axis=1), self._device)
            places.append((numbers, columns, indices))
        return places

    def store(self, layer: int, places: Places, key: Tensor, value: Tensor) -> None:
        """`key` and `value` are (1, heads, nodes, size)."""
        for level, (segments, columns, nodes) in zip((*self._shared, self._own), places, strict=True):
            for held, states in zip(level.layers[layer], (key, value), strict=True):
                held[segments, :, columns] = states[0].transpose(0, 1).index_select(0, nodes).to(held.dtype)

    def advance(self, parents: Sequence[int]) -> Tensor:
        """Makes each slot continue the slot that `parents` names, and returns the (slots, 1) positions to compute."""
        moved = [(slot, parent) for slot, parent in enumerate(parents) if slot != parent]
        if moved and self._filled:
            slots, sources = to_device(np.array(moved).T, self._device)
            for block in self._own.blocks:
                filled = block[..., : self._filled, :]
                # Few slots move, but all may at once, and the memory is not planned for a second cache.
                for part in filled.chunk(-(-8 * len(moved) // block.shape[1])):
                    part[:, slots] = part[:, sources]
        if moved or len(parents) != len(self._prompts):
            self._prompts = self._prompts[list(parents)]
            self._arrange()
        self._filled += 1
        self._masks: dict[int | None, Tensor] = {}
        return self._positions[:, sum(self._widths) + self._filled - 1, None]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """For one new token a slot, whose key and value are stored. Returns (slots, 1, heads, size)."""
        (slots, heads, _, size), key_heads = query.shape, key.shape[1]
        keys, values = (held[:slots, :, : self._filled] for held in self._own.layers[layer])
        keys[:, :, -1:], values[:, :, -1:] = key, value
        # The query heads of one key head are its queries, so no key is repeated.
        query = query.reshape(slots, key_heads, -1, size).to(keys.dtype)
        mask, scale = self._mask(options.get("sliding_window")), options.get("scaling") or size**-0.5
        softcap, sinks = options.get("softcap"), options.get("s_aux")
        if not (self._shared or softcap or sinks is not None):
            return scaled_dot_product_attention(query, keys, values, mask, scale=scale).reshape(slots, 1, heads, -1)
        query, keys, values = (query * scale).flatten(0, 1), keys.flatten(0, 1), values.flatten(0, 1)
        shared = [
            (*(held.flatten(0, 1) for held in level.layers[layer]), *routes[key_heads])
            for level, routes in zip(self._shared, self._routes, strict=True)
        ]
        parts = [_by_segment(query, held.mT, there, back) for held, _, there, back in shared]
        scores = torch.cat([*parts, query.bmm(keys.mT)], dim=-1).view(slots, heads, 1, -1)
        scores = (torch.tanh(scores / softcap) * softcap if softcap else scores).add_(mask)
        if sinks is not None:
            scores = torch.cat([scores, sinks.to(scores.dtype).view(1, -1, 1, 1).expand(slots, -1, 1, 1)], dim=-1)
        weights = scores.softmax(dim=-1, dtype=values.dtype).view(*query.shape[:2], -1)[..., : mask.shape[-1]]
        *on_shared, on_own = weights.split([*self._widths, self._filled], dim=-1)
        output = on_own.bmm(values)
        for part, (_, held, there, back) in zip(on_shared, shared, strict=True):
            output += _by_segment(part, held, there, back)
        return output.view(slots, 1, heads, -1)

    def _arrange(self) -> None:
        self._positions = self._positions_by_prompt[to_device(self._prompts, self._device)]
        self._padding = torch.zeros_like(self._positions, dtype=self._dtype)
        self._padding.masked_fill_(self._positions == _PADDING, -torch.inf)
        self._routes = [
            {heads: _routes(level, self._prompts, heads, self._device) for heads in self._heads}
            for level in self._segments.levels
        ]

    def _mask(self, window: int | None) -> Tensor:
        """(slots, 1, 1, the columns of every level)."""
        if window not in self._masks:
            end = sum(self._widths) + self._filled
            mask, positions = self._padding[:, :end], self._positions[:, :end]
            if window:
                mask = mask.masked_fill(positions <= positions[:, -1:] - window, -torch.inf)
            # A GPU's kernel wants rows that start at a multiple of 16, and SDPA would copy them in every layer.
            self._masks[window] = torch.nn.functional.pad(mask, (0, -end % 16))[:, None, None, :end]
        return self._masks[window]


def _by_segment(left: Tensor, right: Tensor, there: Tensor, back: Tensor) -> Tensor:
    """Multiplies each of (slots × heads, group, n) by its segment's matrix in (segments × heads, n, m)."""
    product = left.index_select(0, there).view(len(right), -1, left.shape[-1]).bmm(right)
    return product.view(len(there), -1, right.shape[-1]).index_select(0, back)


def _routes(level: Sequence[Segment], prompts: Ids, heads: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Indices from (slots, heads) to (segments, heads, seats), and back. A segment's slots take its seats."""
    segment_of = {prompt: number for number, segment in enumerate(level) for prompt in segment.prompts}
    seated: list[list[int]] = [[] for _ in level]
    # A slot without a segment takes any free seat, since its mask hides the whole level.
    for slot, prompt in sorted(enumerate(prompts.tolist()), key=lambda pair: pair[1] not in segment_of):
        (seated[segment_of[prompt]] if prompt in segment_of else min(seated, key=len)).append(slot)
    seats = max(map(len, seated))
    slots = np.array([taken + [-1] * (seats - len(taken)) for taken in seated])
    there = (slots[:, None] * heads + np.arange(heads)[:, None]).ravel()
    back = np.argsort(there)[-len(prompts) * heads :]
    return to_device(there.clip(min=0), device), to_device(back, device)


def _positions(segments: Segments, new_tokens: int) -> Ids:
    """(prompts, the columns of every level): the position of the token that a column holds for that prompt."""
    tables = []
    for level in (*segments.levels, segments.own):
        table = np.full((len(segments.own), columns := width(level)), _PADDING)
        for segment in level:
            table[segment.prompts, columns - (segment.end - segment.start) :] = np.arange(segment.start, segment.end)
        tables.append(table)
    answers = np.array([segment.end for segment in segments.own])[:, None] + np.arange(new_tokens)
    return np.concatenate([*tables, answers], axis=1)
