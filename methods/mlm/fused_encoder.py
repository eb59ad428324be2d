"""Runs our encoder on short rows on a CPU, where the number of operations costs more than their arithmetic.

It computes what `EncoderModel` does at the predicted positions. In the last layer, only those attend and go on.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import gelu
from transformers.modeling_outputs import BaseModelOutput

from ...models.cpu.layers import trained_linear
from ...models.encoder import EncoderConfig, EncoderLayer, EncoderModel
from ...models.micro_batches import of_like_length
from ...models.sharing.forward import IGNORED
from ...patches import replace_forward
from .masking import MaskedRow

# Attention's weights are kept for the backward pass. For longer rows they would outgrow the memory forecast.
LONGEST_ROW = 256
# oneDNN compiles a kernel for each new shape, which takes longer than this small model's products do.
_TOKENS_MULTIPLE = 16
# Padding that costs less than another group's operations.
_SPARE_TOKENS = 96
_HIDDEN = np.float32(-1e30)


Indices = NDArray[np.int64]


@dataclass(frozen=True)
class _Cells:
    """For attention, each head of each token has a cell in a group of rows of like length.

    The cells of padding hold copies of the filler, and the filler's own cell is one past the last, which holds zeros.
    """

    masks: list[Tensor]  # for each group, (rows, 1, queries, keys), to add to the scores
    shapes: list[tuple[int, int, int]]  # the queries of each group, then the keys, then the values
    head_of_cell: Tensor
    cell_of_head: Tensor  # for all heads of each token
    output_of_cell: Tensor  # the same two for attention's output, whose cells are those of the queries
    cell_of_output: Tensor


@dataclass(frozen=True)
class Layout:
    """A batch's tokens lie end to end. Filler follows the last one, and takes no gradient."""

    positions: Tensor  # (tokens,)
    predicted: Tensor  # places among the tokens
    cells: _Cells
    last_cells: _Cells


def collate_fused(rows: Sequence[MaskedRow], config: EncoderConfig, global_ids: Indices) -> dict[str, Any]:
    """The layout goes in place of `attention_mask`. `labels` has one entry for each of the model's logits."""
    lengths = np.array([len(row.inputs) for row in rows])
    starts, count = lengths.cumsum() - lengths, int(lengths.sum())
    filler = np.zeros(_TOKENS_MULTIPLE - count % _TOKENS_MULTIPLE, dtype=np.int64)
    ids = np.concatenate([*(row.inputs for row in rows), filler])
    labels = np.concatenate([*(row.labels for row in rows), filler + IGNORED])
    predicted = np.flatnonzero(labels != IGNORED)
    predicted = np.append(predicted, np.full(_TOKENS_MULTIPLE - len(predicted) % _TOKENS_MULTIPLE, count))
    is_global, groups, masks, last_groups, last_masks = (ids[:, None] == global_ids).any(axis=1), [], [], [], []
    for group in of_like_length(lengths[:, None].tolist(), _SPARE_TOKENS):
        places, each_row = np.arange(lengths[group[0]]), np.arange(len(group))[:, None]
        present = places < lengths[group, None]
        groups.append(tokens := np.where(present, starts[group, None] + places, count))  # (rows, length)
        near, wide = _window(config.sliding_window)[: len(places), : len(places)], is_global[tokens]
        masks.append(~((near | wide[:, :, None] | wide[:, None, :]) & present[:, None, :]) * _HIDDEN)
        wanted = labels[tokens] != IGNORED
        first = each_row, np.argsort(~wanted, axis=1, kind="stable")[:, : max(1, wanted.sum(axis=1).max())]
        last_groups.append(np.where(wanted, tokens, count)[first])
        last_masks.append(masks[-1][first])
    layout = Layout(
        torch.from_numpy(np.append(np.arange(count) - starts.repeat(lengths), filler)),
        torch.from_numpy(predicted),
        _cells(config, groups, groups, masks, np.arange(len(ids)), count, len(ids)),
        _cells(config, last_groups, groups, last_masks, predicted, count, len(ids)),
    )
    return {"input_ids": torch.from_numpy(ids), "attention_mask": layout, "labels": torch.from_numpy(labels[predicted])}


@cache
def _window(reach: int | None) -> NDArray[np.bool_]:
    places = np.arange(LONGEST_ROW)
    return np.abs(places[:, None] - places) <= (reach or LONGEST_ROW)


def _cells(
    config: EncoderConfig,
    asking: list[Indices],
    seen: list[Indices],
    masks: list[NDArray[np.float32]],
    outputs: Indices,
    filler: int,
    tokens: int,
) -> _Cells:
    """In each group, the `asking` tokens attend to the `seen`. `outputs` are the tokens that get a result, in order."""
    queries, keys = config.num_attention_heads, config.num_key_value_heads
    heads, size = np.arange(queries + 2 * keys)[:, None], config.hidden_size // queries
    kinds = (asking, heads[:queries]), (seen, heads[queries:-keys]), (seen, heads[-keys:])
    cells = [group[:, None] * len(heads) + own for groups, own in kinds for group in groups]  # (rows, heads, tokens)
    results = [outputs.searchsorted(group)[:, None] * queries + heads[:queries] for group in asking]
    return _Cells(
        [torch.from_numpy(mask[:, None]) for mask in masks],
        # The query heads of one key head count as further queries, so that the keys need not be repeated.
        [(len(own) * keys, own[0].size // keys, size) for own in cells],
        *_both_ways(cells, filler * len(heads), tokens * len(heads)),
        *_both_ways(results, int(outputs.searchsorted(filler)) * queries, len(outputs) * queries),
    )


def _both_ways(cells: list[Indices], first_filler: int, count: int) -> tuple[Tensor, Tensor]:
    held = np.concatenate([own.ravel() for own in cells])
    places = np.full(count, len(held))
    places[held] = np.arange(len(held))
    places[first_filler:] = len(held)
    return torch.from_numpy(held), torch.from_numpy(places)


def fuse_encoder(encoder: EncoderModel) -> None:
    """It then takes the batches of `collate_fused` too."""
    padded_forward = encoder.forward

    def forward(encoder: EncoderModel, input_ids: Tensor, layout: Any, *others: Any) -> BaseModelOutput:
        if not isinstance(layout, Layout):
            return padded_forward(input_ids, layout, *others)
        config, hidden = encoder.config, encoder.embed_tokens(input_ids)
        heads = config.num_attention_heads, config.num_key_value_heads, config.hidden_size // config.num_attention_heads
        turns = _turns(*heads, config.rope_theta).index_select(0, layout.positions)
        for layer in encoder.layers:
            hidden = layer(hidden, layout, turns, layer is encoder.layers[-1])
        return BaseModelOutput(last_hidden_state=encoder.norm(hidden))

    replace_forward(encoder, forward)
    for layer in encoder.layers:
        replace_forward(layer, _layer_forward)


def _layer_forward(layer: Any, hidden: Tensor, layout: Any, turns: Tensor, is_last: Any) -> Tensor:
    if not isinstance(layout, Layout):
        return EncoderLayer.forward(layer, hidden, layout, turns, is_last)
    parts, size = (layer.q_proj, layer.k_proj, layer.v_proj), layer.head_size
    queries, keys = layer.q_proj.out_features // size, layer.k_proj.out_features // size
    order = _in_pairs(queries, keys, size)
    weight = torch.cat([part.weight for part in parts]).index_select(0, order)
    bias = torch.cat([part.bias for part in parts]).index_select(0, order)
    heads = trained_linear(layer.attention_norm(hidden), weight, bias)
    heard = _Attention.apply(heads, turns, layout.last_cells if is_last else layout.cells)
    hidden = hidden.index_select(0, layout.predicted) if is_last else hidden
    heard = heard.view_as(hidden)
    hidden = hidden + layer.dropout(trained_linear(heard, layer.o_proj.weight, layer.o_proj.bias))
    inner = gelu(trained_linear(layer.mlp_norm(hidden), layer.up_proj.weight, layer.up_proj.bias))
    return hidden + layer.dropout(trained_linear(inner, layer.down_proj.weight, layer.down_proj.bias))


@cache
def _in_pairs(queries: int, keys: int, size: int) -> Tensor:
    """Puts the two numbers that rotate together side by side, as a complex number. No score changes by that."""
    outputs = torch.arange((queries + 2 * keys) * size).view(-1, size)
    return torch.cat([outputs[:-keys].unflatten(1, (2, -1)).mT.flatten(), outputs[-keys:].flatten()])


@cache
def _turns(queries: int, keys: int, size: int, theta: float) -> Tensor:
    """(positions, pairs of all heads): what rotates the queries and keys, scales the queries, and leaves the values."""
    angles = torch.arange(LONGEST_ROW)[:, None] * theta ** -(torch.arange(0, size, 2) / size)
    turn = torch.complex(angles.cos(), angles.sin())
    return torch.cat([turn * size**-0.5] * queries + [turn] * keys + [torch.ones_like(turn)] * keys, dim=1)


class _Attention(torch.autograd.Function):
    """From (tokens, all heads × size) to (outputs × query heads, size)."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, turns: Tensor, cells: _Cells) -> Tensor:
        size, weights = cells.shapes[0][-1], []
        states = (heads.view(turns.dtype) * turns).view(heads.dtype).view(-1, size).index_select(0, cells.head_of_cell)
        output = _with_zeros(len(cells.output_of_cell), size)
        for mask, query, key, value, own in zip(
            cells.masks, *_by_group(states, cells), *_by_group(output, cells, kinds=1), strict=True
        ):
            scores = torch.bmm(query, key.mT)
            scores.view(len(mask), -1, *mask.shape[2:]).add_(mask)
            weights.append(torch.softmax(scores, dim=-1, out=scores))
            torch.bmm(scores, value, out=own)
        ctx.save_for_backward(states, turns, *weights)
        ctx.cells = cells
        return output.index_select(0, cells.cell_of_output)

    @staticmethod
    def backward(ctx: Any, d_heard: Tensor) -> tuple[Tensor | None, ...]:
        (states, turns, *weights), cells = ctx.saved_tensors, ctx.cells
        d_output, d_states = d_heard.index_select(0, cells.output_of_cell), _with_zeros(*states.shape)
        parts = *_by_group(states, cells), *_by_group(d_states, cells), *_by_group(d_output, cells, kinds=1)
        for own, query, key, value, d_query, d_key, d_value, d_own in zip(weights, *parts, strict=True):
            torch.bmm(own.mT, d_own, out=d_value)
            d_scores = torch.bmm(d_own, value.mT)
            torch.ops.aten._softmax_backward_data.out(d_scores, own, -1, own.dtype, grad_input=d_scores)
            torch.bmm(d_scores, key, out=d_query)
            torch.bmm(d_scores.mT, query, out=d_key)
        d_heads = d_states.index_select(0, cells.cell_of_head).view(len(turns), -1)
        d_heads.view(turns.dtype).mul_(turns.conj())
        return d_heads, None, None


def _with_zeros(cells: int, size: int) -> Tensor:
    values = torch.empty(cells + 1, size)
    values[-1] = 0
    return values


def _by_group(values: Tensor, cells: _Cells, kinds: int = 3) -> list[list[Tensor]]:
    """Views of each group's queries, keys and values, or of the first `kinds` of those."""
    groups, views, start = len(cells.masks), [], 0
    for batch, count, size in cells.shapes[: kinds * groups]:
        views.append(values.as_strided((batch, count, size), (count * size, size, 1), start))
        start += batch * count * size
    return [views[first : first + groups] for first in range(0, len(views), groups)]
