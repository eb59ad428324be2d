"""Attention over a trie, in one fused call or in blocks: its cost follows the rows, not the square of their sum."""

import sys
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from ...patches import attention_of, set_attention
from ..cpu.attention import is_faster_tiled, tiled_attention
from ..fused_layers import precision_of
from ..transfer import to_device
from .explicit_attention import explicit_attention
from .sequences import Sequences, lay_out
from .trie import Ids, Trie
from .varlen_attention import has_kernel, on_device, varlen_attention

# Without a tree, the first is SDPA and the second is the model's own eager attention, each with its kind of mask.
NAMES = NAME, _EAGER_NAME = "tuneyard_tree", "tuneyard_tree_or_eager"

# Short branches share a masked block up to this many queries: fewer calls, at the price of some masked work.
_BLOCK_QUERIES = {"cpu": 128}
_BLOCK_QUERIES_ELSEWHERE = 1024
# A longer chain that needs a mask is cut, so that no mask grows with the square of a row.
_MASKED_QUERIES = 1024


@dataclass(frozen=True)
class _Plan:
    queries: Tensor | None  # the nodes of every block's queries, end to end; None for all nodes in order
    keys: Tensor | None
    query_counts: list[int]
    key_counts: list[int]
    repeated: list[int]  # leading queries of a block that an earlier block already answered
    masks: list[Tensor | None]  # None: plainly causal


class Tree:
    """A trie as the attention layers of one forward pass see it.

    Making one touches no device. The first layer sends its indices there, without waiting.
    """

    def __init__(self, trie: Trie) -> None:
        self.trie = trie
        self.windows_seen: list[int | None] = []  # one entry for each attention call
        self.met_a_bias = False  # whether a layer had a mask or a bias of its own, which attention here would ignore
        # Every layer asks for these, so each is made once.
        self.plan, self.sequences = cache(partial(_plan, trie)), cache(partial(lay_out, trie))
        self._sent: dict[tuple[int | None, torch.device], Sequences] = {}
        self.sequences(None)

    def sent(self, window: int | None, device: torch.device) -> Sequences:
        if (window, device) not in self._sent:
            sequences = self.sequences(window)
            assert sequences
            self._sent[window, device] = on_device(sequences, device)
        return self._sent[window, device]

    def binding_window(self, window: int | None) -> int | None:
        """Notes a layer's window. None if it hides no node of this trie."""
        self.windows_seen.append(window)
        return window if window and window <= self.trie.depths.max() else None


def use_tree_attention(config: Any) -> None:
    """In place of sdpa or eager attention. Calls without a tree compute what they did."""
    attention = attention_of(config)
    set_attention(config, {"sdpa": NAME, "eager": _EAGER_NAME}.get(attention, attention))


def additive_mask(visible: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(1, 1, queries, keys). Given a boolean mask, SDPA would make and keep one of these in every layer."""
    queries, keys = visible.shape
    # So it would on a GPU, given rows that do not start at a multiple of 16.
    mask = torch.zeros(queries, keys + (-keys % 16 if device.type == "cuda" else 0), dtype=dtype, device=device)
    return mask[:, :keys].masked_fill_(to_device(~visible, device), torch.finfo(dtype).min)[None, None]


def _blocks(trie: Trie, limit: int, always_masked: bool) -> list[tuple[int, int, bool]]:
    """Ranges of nodes, and whether each is a single chain that runs without a mask."""
    joined: list[tuple[int, int, bool]] = []
    for start, end in trie.branches:
        if joined and end - joined[-1][0] <= limit:
            joined[-1] = (joined[-1][0], end, False)
        else:
            # The causal kernel skips half the square, which pays for asking a short prefix's queries again.
            joined.append((start, end, not always_masked and trie.depths[start] <= end - start))
    return [
        (first, end if causal else min(end, first + _MASKED_QUERIES), causal)
        for start, end, causal in joined
        for first in ([start] if causal else range(start, end, _MASKED_QUERIES))
    ]


def _plan(trie: Trie, window: int | None, explicit: bool, dtype: torch.dtype, device: torch.device) -> _Plan:
    queries: list[Ids] = []
    keys: list[Ids] = []
    repeated: list[int] = []
    masks: list[Tensor | None] = []
    limit = _BLOCK_QUERIES.get(device.type, _BLOCK_QUERIES_ELSEWHERE)
    for start, end, causal in _blocks(trie, limit, explicit or bool(window)):
        # In depth-first order, whatever a block sees outside itself is an ancestor of its first node.
        own, ancestors = np.arange(start, end), trie.ancestors(start)
        if window:
            ancestors = ancestors[max(0, trie.depths[own].min() + 1 - window) :]
        keys.append(np.concatenate([ancestors, own]))
        queries.append(keys[-1] if causal else own)
        repeated.append(len(ancestors) if causal else 0)
        masks.append(None if causal else additive_mask(trie.visible(own, keys[-1], window), dtype, device))

    def index(parts: list[Ids]) -> Tensor | None:
        joined = np.concatenate(parts)
        return None if len(joined) == len(trie.tokens) else to_device(joined, device)

    return _Plan(index(queries), index(keys), list(map(len, queries)), list(map(len, keys)), repeated, masks)


def _gather(states: Tensor, nodes: Tensor | None, counts: list[int]) -> list[Tensor]:
    states = states.transpose(1, 2)  # (1, nodes, heads, size), the order in memory
    if nodes is not None:
        states = states[0].index_select(0, nodes)[None]
    return [part.transpose(1, 2) for part in (states.split(counts, dim=1) if len(counts) > 1 else [states])]


def tree_attention(
    module: torch.nn.Module,
    query: Tensor,  # (1, heads, nodes, size)
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    tuneyard_tree: Tree | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface. Without a tree it is plain SDPA."""
    if tuneyard_tree is None:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    # The mask that comes with a tree is one number, repeated.
    own_mask = attention_mask is not None and attention_mask.stride(-1) != 0
    tuneyard_tree.met_a_bias |= own_mask or options.get("position_bias") is not None
    window = tuneyard_tree.binding_window(options.get("sliding_window"))
    dropout, scale = options.get("dropout", 0.0), options.get("scaling")
    softcap, sinks = options.get("softcap"), options.get("s_aux")
    if not (softcap or dropout) and (whole := tuneyard_tree.sequences(window)) and has_kernel(query, key, value, whole):
        return varlen_attention(query, key, value, tuneyard_tree.sent(window, query.device), scale, sinks), None
    explicit = bool(softcap) or sinks is not None
    plan = tuneyard_tree.plan(window, explicit, precision_of(query), query.device)
    blocks = zip(
        _gather(query, plan.queries, plan.query_counts),
        _gather(key, plan.keys, plan.key_counts),
        _gather(value, plan.keys, plan.key_counts),
        plan.masks,
        plan.repeated,
        strict=True,
    )
    if explicit:
        # The backward pass computes a block's scores again, so that only one block's are ever held.
        attend = partial(checkpoint, explicit_attention, use_reentrant=False, preserve_rng_state=bool(dropout))
        outputs = [attend(*block[:4], scale, softcap, sinks, dropout) for block in blocks]
    else:
        outputs = [_attend(*block, dropout, scale) for block in blocks]
    return (torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous()), None


def _tree_or_eager(module: torch.nn.Module, *states: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    if options.get("tuneyard_tree"):
        return tree_attention(module, *states, **options)
    # A model hands its eager function to transformers as a default, and registers it nowhere.
    for kind in type(module).__mro__:
        if eager := getattr(sys.modules[kind.__module__], "eager_attention_forward", None):
            return eager(module, *states, **options)
    raise ValueError(f"{type(module).__name__} has no eager attention beside it.")


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, repeated: int, dropout: float, scale: float | None
) -> Tensor:
    """(1, the block's own nodes, heads, size)."""
    own = query[:, :, repeated:] if repeated else query
    if not dropout and is_faster_tiled(own, key):
        return tiled_attention(own, key, value, mask, scale)
    groups = query.shape[1] // key.shape[1]
    # On a GPU only the flash kernel takes grouped heads, and without it SDPA would write out every score.
    grouped = groups > 1 and query.device.type == "cpu"
    if groups > 1 and not grouped:
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    output = scaled_dot_product_attention(
        query, key, value, attn_mask=mask, is_causal=mask is None, dropout_p=dropout, scale=scale, enable_gqa=grouped
    ).transpose(1, 2)
    return output[:, repeated:] if repeated else output


AttentionInterface.register(NAME, tree_attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
AttentionInterface.register(_EAGER_NAME, _tree_or_eager)
AttentionMaskInterface.register(_EAGER_NAME, AttentionMaskInterface()["eager"])
