"""Stands in for CUDA's variable-length flash kernel, so that a CPU takes the path through attention that a GPU takes.

It follows the kernel's contract: the diagonal ends at a sequence's last key, an open side of a window is as wide as
`max_k`, and the backward pass trusts the output and the softmax sums that it is given.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tuneyard.models.sharing import varlen_attention


def _sequences(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    max_q: int,
    max_k: int,
    dropout: float,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int = -1,
    window_size_right: int = -1,
) -> Iterator[tuple[slice, slice, Tensor, Tensor, Tensor, Tensor]]:
    """For each: its queries and keys, their states as (heads, tokens, size) with the queries scaled, and the scores."""
    assert query.dtype == key.dtype == value.dtype and query.dtype.itemsize == 2 and not dropout
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert query_starts.diff().max() <= max_q and key_starts.diff().max() <= max_k
    assert (query_starts[-1], key_starts[-1]) == (len(query), len(key))
    left, right = (side if 0 <= side < max_k else max_k for side in (window_size_left, window_size_right))
    groups = query.shape[1] // key.shape[1]
    for (a, b), (c, d) in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        queries = query[a:b].float().transpose(0, 1) * (scale or query.shape[-1] ** -0.5)
        keys, values = (states[c:d].float().repeat_interleave(groups, dim=1).transpose(0, 1) for states in (key, value))
        offsets = torch.arange(c - d, 0) - torch.arange(a - b, 0)[:, None]
        hidden = (offsets < -left) | (offsets > (0 if is_causal else right))
        yield slice(a, b), slice(c, d), queries, keys, values, (queries @ keys.mT).masked_fill(hidden, -torch.inf)


def forward(query: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    output, log_sums = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    for own, _, _, _, values, scores in _sequences(query, *arguments[:-1], **options):
        output[own], log_sums[:, own] = (scores.softmax(-1) @ values).transpose(0, 1), scores.logsumexp(-1)
    return output, log_sums, torch.empty(2), torch.empty(()), torch.empty(0)


def backward(
    d_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sums: Tensor,
    *rest: Any,
    **options: Any,
) -> tuple[Tensor, ...]:
    assert (
        log_sums.is_contiguous() and log_sums.dtype == torch.float32 and d_output.dtype == output.dtype == query.dtype
    )
    d_query, d_key, d_value = map(torch.empty_like, (query, key, value))
    scale = options.get("scale") or query.shape[-1] ** -0.5
    for own, seen, queries, keys, values, scores in _sequences(query, key, value, *rest[:-2], **options):
        slope, whole = (states[own].float().transpose(0, 1) for states in (d_output, output))
        weights = (scores - log_sums[:, own, None]).exp()
        d_scores = weights * (slope @ values.mT - (slope * whole).sum(-1, keepdim=True))
        d_query[own] = (scale * d_scores @ keys).transpose(0, 1)
        for total, by_head in ((d_key, d_scores.mT @ queries), (d_value, weights.mT @ slope)):
            total[seen] = by_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return d_query, d_key, d_value


class _Flash(TorchDispatchMode):
    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernels: dict[str, Any] = {
            "aten::_flash_attention_forward": forward,
            "aten::_flash_attention_backward": backward,
        }
        return kernels.get(operation.name(), operation)(*args, **kwargs or {})


@contextmanager
def flash_on_cpu() -> Iterator[None]:
    varlen_attention.working_kinds.cache_clear()
    with patch.object(varlen_attention, "_DEVICES", ("cpu",)), _Flash():
        yield
    varlen_attention.working_kinds.cache_clear()
