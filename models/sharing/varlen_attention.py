"""A trie's attention in one call of PyTorch's variable-length flash kernel, for GPUs that compute in 16 bits.

The kernel plans nothing for a shape. It is called by its ATen name, since `varlen_attn` takes grouped heads only after
torch 2.11, and has no gradient for the softmax sums that stems and sinks need.
"""

import logging
from dataclasses import fields
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..fused_layers import precision_of
from ..transfer import to_device
from .explicit_attention import explicit_attention
from .sequences import Sequences, with_ancestors, with_stems
from .trie import build_trie

logger = logging.getLogger(__name__)

_DEVICES = ("cuda",)
_LARGEST_HEAD = 256
_OUT_OF_REACH = 1e30  # a softmax sum's logarithm that gives every key the weight 0


def on_device(sequences: Sequences, device: torch.device) -> Sequences:
    values = {field.name: getattr(sequences, field.name) for field in fields(sequences)}
    values |= {name: to_device(value, device) for name, value in values.items() if isinstance(value, np.ndarray)}
    return Sequences(**values)


def has_kernel(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences) -> bool:
    heads, size, dtype = query.shape[1], query.shape[-1], precision_of(query)
    if query.device.type not in _DEVICES or dtype.itemsize != 2 or not value.shape[-1] == size <= _LARGEST_HEAD:
        return False
    return size % 8 == 0 and _kind(sequences) in working_kinds(query.device, dtype, heads, key.shape[1], size)


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float | None, sinks: Tensor | None = None
) -> Tensor:
    """From (1, heads, nodes, size) to (1, nodes, heads, size). `sequences` is on the device."""
    dtype = precision_of(query)  # autocast lowers the inputs of SDPA, but not those of this kernel
    query, key, value = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
    return _Flash.apply(query, key, value, sinks, sequences, scale).unsqueeze(0)


class _Flash(torch.autograd.Function):
    """On states of shape (nodes, heads, size). The copies of nodes are not kept: the backward pass makes them again.

    Given a query's whole output and whole softmax sum, the kernel's backward pass gives the exact gradient through
    the keys of one sequence, whatever else the query saw.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, at: Sequences, scale: float | None
    ) -> Tensor:
        states = _copy(query, at.queries), _copy(key, at.keys), _copy(value, at.keys)
        sizes, options = _arguments(at, scale)
        # log_sums is (heads, queries), in float32.
        output, log_sums, *random, _ = torch.ops.aten._flash_attention_forward(*states, *sizes, False, **options)
        if at.queries is not None:
            own, stem = output.index_select(0, at.places.flatten()).chunk(2)
            own_sums, stem_sums = log_sums.index_select(1, at.places.flatten()).chunk(2, dim=1)
            stem_sums = stem_sums.masked_fill(at.stemless, -torch.inf)
            log_sums = torch.logaddexp(own_sums, stem_sums)
            output = torch.lerp(own, stem, (stem_sums - log_sums).exp_().T[..., None].to(own.dtype))
        if sinks is not None:
            without, log_sums = log_sums, torch.logaddexp(log_sums, sinks.float()[:, None])
            output = output * (without - log_sums).exp_().T[..., None].to(output.dtype)
        output = output.contiguous()
        ctx.save_for_backward(query, key, value, sinks, output, log_sums)
        ctx.at, ctx.scale, ctx.random = at, scale, random
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, sinks, output, log_sums), at = ctx.saved_tensors, ctx.at
        sums = log_sums
        if at.queries is not None:
            sums = log_sums.index_select(1, at.queries).masked_fill_(at.idle, _OUT_OF_REACH)
        sizes, options = _arguments(at, ctx.scale)
        d_query, d_key, d_value = torch.ops.aten._flash_attention_backward(
            *(_copy(states, at.queries) for states in (d_output, query)),
            *(_copy(states, at.keys) for states in (key, value)),
            _copy(output, at.queries),
            sums.contiguous(),
            *sizes,
            *ctx.random,
            **options,
        )
        if at.queries is not None:
            # Only two of a node's copies are not idle, so 16 bits can hold this sum.
            d_query = query.new_zeros(query.shape).index_add_(0, at.queries, d_query)
        if at.keys is not None:
            d_key, d_value = (_sum_copies(slope, at.keys, len(key)) for slope in (d_key, d_value))
        d_sinks = None
        if ctx.needs_input_grad[3]:
            along_output = (d_output.float() * output).sum(dim=-1).T
            d_sinks = -((sinks.float()[:, None] - log_sums).exp() * along_output).sum(dim=1).to(sinks.dtype)
        return d_query, d_key, d_value, d_sinks, None, None


def _arguments(at: Sequences, scale: float | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What both passes take: the sequences, no dropout, whether the mask is plainly causal, and the window."""
    sizes = at.query_starts, at.key_starts, at.most_queries, at.most_keys, 0.0, _kind(at) == "causal"
    return sizes, {"scale": scale, "window_size_left": at.window[0], "window_size_right": at.window[1]}


def _copy(states: Tensor, nodes: Tensor | None) -> Tensor:
    return states.contiguous() if nodes is None else states.index_select(0, nodes)


def _sum_copies(slopes: Tensor, nodes: Tensor, count: int) -> Tensor:
    total = slopes.new_zeros((count, *slopes.shape[1:]), dtype=torch.float32)
    return total.index_add_(0, nodes, slopes.float()).to(slopes.dtype)


def _kind(sequences: Sequences) -> str:
    return "stems" if sequences.queries is not None else "causal" if sequences.window[0] < 0 else "windows"


@cache
@torch.inference_mode(False)
@torch.enable_grad()
def working_kinds(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int) -> set[str]:
    """Older GPUs lack the kernel, and builds differ in where they put the diagonal and how they lay out the sums.

    Every kind of call is tried at once, in both passes, so that none is first met in the middle of a step.
    """
    rows = [(150, 140), (150, 1), (150, 30), (150, 9), (150, 70), (9, 20), (0, 40)]
    trie = build_trie([np.array([0] * shared + [row] * own) for row, (shared, own) in enumerate(rows, 1)])
    nodes, random = np.arange(len(trie.tokens)), torch.Generator().manual_seed(0)
    query, key, value, slope = (
        torch.randn(1, count, len(nodes), size, generator=random).to(device, dtype).requires_grad_()
        for count in (heads, key_heads, key_heads, heads)
    )

    def with_gradients(output: Tensor) -> list[Tensor]:
        slopes = torch.autograd.grad(output, (query, key, value), slope.transpose(1, 2).to(output.dtype))
        return [one.detach().float() for one in (output, *slopes)]

    def is_right(sequences: Sequences, window: int | None) -> bool:
        mask = to_device(np.where(trie.visible(nodes, nodes, window), 0, -np.inf).astype(np.float32), device)
        try:
            found = with_gradients(varlen_attention(query, key, value, on_device(sequences, device), 1.5 * size**-0.5))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):
            logger.debug("The probe failed", exc_info=True)
            return False
        expected = with_gradients(explicit_attention(query.float(), key.float(), value.float(), mask, 1.5 * size**-0.5))
        return all((ours - due).norm() <= 0.03 * due.norm() for ours, due in zip(found, expected, strict=True))

    tried = [(with_ancestors(trie, None), None), (with_ancestors(trie, 24), 24), (with_stems(trie), None)]
    # The first call may come from a checkpointed layer, which counts the tensors that are saved within it.
    with (
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        torch.autocast(device.type, enabled=False),
    ):
        working = {_kind(sequences) for sequences, window in tried if is_right(sequences, window)}
    if len(working) < len(tried):
        some = "some rows' " if working else ""
        logger.info("The variable-length attention kernel fails a probe here, so %sattention runs in blocks.", some)
    return working
