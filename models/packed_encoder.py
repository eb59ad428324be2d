"""Runs our encoder on a batch's tokens end to end, so that only attention sees rows and padding."""

import types
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from .adapters import without_adapter
from .encoder import EncoderModel, attention
from .micro_batches import of_like_length

# oneDNN compiles a kernel for each new shape, which takes longer than this small model's products do.
_TOKENS_MULTIPLE = 64
# Padding that costs less than another call of attention.
_SPARE_TOKENS = {"cpu": 128}
_SPARE_TOKENS_ELSEWHERE = 16384


def can_pack(model: Any) -> bool:
    return type(without_adapter(model).base_model) is EncoderModel


def pack_rows(model: Any) -> None:
    """From here on, the model's batches must be padded on the right, and its output at padding means nothing."""
    encoder = without_adapter(model).base_model
    encoder.forward = types.MethodType(_packed_forward, encoder)


def _packed_forward(
    encoder: EncoderModel, input_ids: Tensor, attention_mask: Tensor, global_positions: Tensor | None = None
) -> BaseModelOutput:
    present, device = attention_mask.bool(), input_ids.device
    lengths = present.sum(dim=1).tolist()
    rows, positions = present.nonzero(as_tuple=True)
    filled = torch.arange(len(rows) + -len(rows) % _TOKENS_MULTIPLE, device=device).clamp(max=len(rows) - 1)
    rows, positions = rows[filled], positions[filled]
    places = present.flatten().cumsum(0).view_as(present) - 1  # of each token among the packed ones

    masks, cells, first_cell = [], [], torch.zeros(len(lengths), dtype=torch.long, device=device)
    for group in of_like_length(
        [[length] for length in lengths], _SPARE_TOKENS.get(device.type, _SPARE_TOKENS_ELSEWHERE)
    ):
        width = lengths[group[0]]
        globals_ = None if global_positions is None else global_positions[group]
        masks.append(encoder.visible(input_ids[group, :width], attention_mask[group, :width], globals_))
        first_cell[group] = sum(map(len, cells)) + width * torch.arange(len(group), device=device)
        cells.append(places[group, :width].flatten())
    into_groups, sizes, out_of_groups = torch.cat(cells), list(map(len, cells)), first_cell[rows] + positions

    def attend(*states: Tensor) -> Tensor:  # each (1, tokens, heads, size)
        parts = zip(*(one[0].index_select(0, into_groups).split(sizes) for one in states), strict=True)
        outputs = [
            attention(*(one.unflatten(0, (len(mask), -1)) for one in part), visible=mask).flatten(0, 1)
            for part, mask in zip(parts, masks, strict=True)
        ]
        return torch.cat(outputs).index_select(0, out_of_groups)[None]

    hidden = encoder.run_layers(input_ids[rows, positions][None], positions, attend)
    return BaseModelOutput(last_hidden_state=hidden[0].index_select(0, places.flatten()).unflatten(0, places.shape))
