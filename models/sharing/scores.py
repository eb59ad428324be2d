"""Prefix sharing for a model whose head gives one score to each row, at its last token."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ..adapters import without_adapter
from .forward import HEAD, IGNORED, Sharing, share_prefixes


def share_prefixes_of_scores(model: Any, setting: bool | Literal["auto"]) -> Sharing:
    return share_prefixes(model, setting, probed=_states)


def rows_to_score(rows: Sequence[Sequence[int]], pad_id: int) -> dict[str, Tensor]:
    """A right-padded batch. Its labels have one more column, and each follows the token at which a score is read.

    That is the last token other than the pad token, as in transformers, even where a row itself ends with that token.
    """
    shape = (len(rows), max(map(len, rows)))
    input_ids, attention_mask = torch.full(shape, pad_id), torch.zeros(shape, dtype=torch.long)
    for number, row in enumerate(rows):
        input_ids[number, : len(row)], attention_mask[number, : len(row)] = torch.as_tensor(row), 1
    last = ((input_ids != pad_id) * torch.arange(shape[1])).argmax(dim=1, keepdim=True)
    labels = torch.full((shape[0], shape[1] + 1), IGNORED).scatter_(1, last + 1, 0)
    return {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}


def scores_of(model: Any, inputs: dict[str, Any]) -> Tensor:
    """(rows, 1), for a batch from `rows_to_score`. The model may be inside DDP's wrapper."""
    inner = without_adapter(model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model)
    return model(**inputs, fused_lm_head=True, **{HEAD: inner.score.__call__}).float()


def _states(model: Any, inputs: dict[str, Any]) -> Tensor:
    """A new head gives every row 0, so the probe compares the states before it, each scaled to a mean square of 1."""
    states = model(**inputs, **{HEAD: Tensor.float})
    return torch.rms_norm(states, states.shape[1:]).unflatten(0, (len(inputs["input_ids"]), -1))
