"""How far a student's next-token distribution is from a teacher's. Only a few tokens' logits are held at a time."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

from ...models.adapters import without_adapter
from ...models.cpu.products import is_plain_cpu, linear

_TOKENS_AT_ONCE, _TOKENS_IN_CACHE = 256, 4
# Below this, products of probabilities are denormal numbers, which a CPU handles very slowly.
_LOWEST_LOG = -40


@dataclass(frozen=True)
class Head:
    """logits = softcap(scale · (states Wᵀ + b))"""

    weight: Tensor
    bias: Tensor | None
    scale: float
    softcap: float | None

    @classmethod
    def of(cls, model: Any, rows: int | None = None) -> Self:
        """`rows` cuts off the padding that some models have behind their vocabulary."""
        layer, config = model.get_output_embeddings(), without_adapter(model).config.get_text_config()
        bias, names = layer.bias, ("logit_scale", "output_multiplier", "lm_head_multiplier")
        scale = next((value for name in names if (value := getattr(config, name, None)) is not None), None)
        if scale is None and (scaling := getattr(config, "logits_scaling", None)):
            scale = scaling if config.model_type == "hyperclovax" else 1 / scaling
        softcap = getattr(config, "final_logit_softcapping", None)
        return cls(layer.weight[:rows], None if bias is None else bias[:rows], scale or 1.0, softcap)

    @property
    def is_frozen_product(self) -> bool:
        plain = self.bias is None and self.softcap is None
        return plain and is_plain_cpu(self.weight) and not self.weight.requires_grad


def divergence(
    states: Tensor, head: Head, teacher_states: Tensor, teacher_head: Head, beta: float, temperature: float
) -> tuple[Tensor, Tensor]:
    """For each token, TRL's generalised Jensen-Shannon divergence and the student's entropy."""
    if head.is_frozen_product and teacher_head.is_frozen_product:
        ours, theirs = states * (head.scale / temperature), teacher_states * (teacher_head.scale / temperature)
        return _FrozenHeads.apply(ours, head.weight, theirs, teacher_head.weight, beta, ours.requires_grad)
    return ChunkedDivergenceFunction.apply(
        *(states, head.weight, head.bias, teacher_states, teacher_head.weight, teacher_head.bias, beta, temperature),
        *(head.scale, head.softcap, teacher_head.scale, teacher_head.softcap),
    )


class _FrozenHeads(torch.autograd.Function):
    """Takes the slope along with the value: three products with the vocabulary, where TRL's tiles take up to nine."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, taught: Tensor, teacher_weight: Tensor, beta: float, with_slope: bool
    ) -> tuple[Tensor, Tensor]:
        parts, slopes, space = list[tuple[Tensor, Tensor]](), [], _work_space(len(weight))
        for own, other in zip(states.split(_TOKENS_AT_ONCE), taught.split(_TOKENS_AT_ONCE), strict=True):
            ours = linear(own, weight, out=space[0, : len(own)])  # (tokens, vocabulary)
            theirs = linear(other, teacher_weight, out=space[1, : len(own)])
            pairs = zip(ours.split(_TOKENS_IN_CACHE), theirs.split(_TOKENS_IN_CACHE), strict=True)
            parts += [_to_slope(*pair, beta) for pair in pairs]
            if with_slope:
                slopes.append(linear(ours, weight.T))
        ctx.save_for_backward(torch.cat(slopes) if slopes else None)
        values, entropy = map(torch.cat, zip(*parts, strict=True))
        ctx.mark_non_differentiable(entropy)
        return values, entropy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
        return gradient[:, None] * ctx.saved_tensors[0], None, None, None, None, None


@lru_cache(maxsize=1)
def _work_space(vocabulary: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(2, _TOKENS_AT_ONCE, vocabulary, dtype=torch.float32, device="cpu")


def _to_slope(logits: Tensor, teacher_logits: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Overwrites the student's logits with the divergence's slope in them. Returns its value, and the entropy."""
    log_s, log_t = torch.log_softmax(logits, dim=1), torch.log_softmax(teacher_logits, dim=1)
    s = torch.clamp(log_s, min=_LOWEST_LOG, out=logits).exp_()
    entropy = -torch.linalg.vecdot(s, log_s)
    if beta == 1:
        gap = log_s.sub_(log_t)
        value = torch.linalg.vecdot(s, gap)
        s.mul_(gap.sub_(value[:, None]))
        return value, entropy
    t = torch.clamp(log_t, min=_LOWEST_LOG, out=teacher_logits).exp_()
    if beta == 0:
        s.sub_(t)
        return torch.linalg.vecdot(t, log_t.sub_(log_s)), entropy
    log_mixture = torch.logaddexp(log_s + math.log1p(-beta), log_t + math.log(beta))
    gap = log_s.sub_(log_mixture)
    own = torch.linalg.vecdot(s, gap)
    s.mul_(gap.sub_(own[:, None])).mul_(1 - beta)
    return (1 - beta) * own + beta * torch.linalg.vecdot(t, log_t.sub_(log_mixture)), entropy
