"""Attention written out, for what SDPA cannot do: Gemma 2's capped scores, and gpt-oss's sinks."""

import torch
from torch import Tensor


def explicit_attention(
    query: Tensor,  # (1, heads, queries, size)
    key: Tensor,
    value: Tensor,
    mask: Tensor,  # additive, (1, 1, queries, keys)
    scale: float | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,  # (heads,): the score of a key that every query sees, and whose value is zero
    dropout: float = 0.0,
) -> Tensor:
    """(1, queries, heads, size)."""
    _, heads, queries, size = query.shape
    grouped = query.reshape(1, key.shape[1], -1, size)
    scores = (grouped @ key.transpose(2, 3)).view(1, heads, queries, -1) * (scale or size**-0.5)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype).view(1, -1, 1, 1).expand(-1, -1, queries, -1)], dim=-1)
    weights = scores.softmax(dim=-1, dtype=torch.float32)[..., : key.shape[2]].to(value.dtype)
    weights = torch.nn.functional.dropout(weights, dropout).reshape(*grouped.shape[:3], -1)
    return (weights @ value).view(1, heads, queries, -1).transpose(1, 2)
