"""The output head, run only on the hidden states that predict a label."""

import logging
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import torch
from peft.utils import TrainableTokensWrapper
from torch import Tensor, nn
from trl.kernels import ChunkedLogProbFunction
from trl.trainer.utils import FusedCausalLMOutput

from ...patches import every_position_labelled, expose_head_bias, turn_off_triton_head
from ..cpu.products import is_plain_cpu, linear
from ..transfer import to_device

logger = logging.getLogger(__name__)

PER_TOKEN = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")  # fields of TRL's output
_TOKENS_AT_ONCE, _TOKENS_IN_CACHE = 384, 8
# What makes a model's logits more than a product. TRL's head knows each of them.
_LOGIT_CHANGES = ("final_logit_softcapping", "logit_scale", "output_multiplier", "lm_head_multiplier", "logits_scaling")


def score_labels(
    model: Any,
    fused_forward: Callable[..., Any],
    inputs: dict[str, Any],
    places: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
) -> tuple[FusedCausalLMOutput, tuple[Tensor, ...]]:
    """Per-token fields of shape (1, len(places)), and the logits of the routers, if the inputs ask for those.

    `places` count through the batch's hidden states, row by row.
    """
    router_logits: list[Tensor] = []

    def pick(output: Any) -> Tensor:
        if inputs.get("output_router_logits"):
            router_logits.extend(output.router_logits or ())
            # TRL would weight them by the attention mask, which a trie does not have.
            output.router_logits = ()
        hidden = output.last_hidden_state
        return hidden.flatten(0, 1).index_select(0, to_device(places, hidden.device))

    head = model.get_output_embeddings()
    if _is_frozen_product(model, head):
        inputs = {name: value for name, value in inputs.items() if name != "fused_lm_head"} | {"use_cache": False}
        hidden, bias = pick(model.base_model(**inputs)), head.bias
        if temperature != 1:
            hidden, bias = hidden / temperature, None if bias is None else bias / temperature
        fields = _FrozenHead.apply(hidden, head.weight, bias, labels, hidden.requires_grad)
        output = FusedCausalLMOutput(**{name: field[None] for name, field in zip(PER_TOKEN, fields, strict=True)})
        return output, tuple(router_logits)
    if isinstance(head, TrainableTokensWrapper):
        expose_head_bias(head)
    _do_without_triton_if_it_fails(labels.device)

    def keep_labelled(module: Any, args: Any, output: Any) -> None:
        output.last_hidden_state = pick(output)[None]

    with model.base_model.register_forward_hook(keep_labelled), every_position_labelled():
        return fused_forward(**inputs, shift_labels=labels[None]), tuple(router_logits)


def states_at(model: Any, inputs: dict[str, Any], places: Tensor) -> Tensor:
    """The last hidden states, (len(places), hidden), for a caller with a head of its own. That may be one of TRL's."""
    _do_without_triton_if_it_fails(places.device)
    inputs = {name: value for name, value in inputs.items() if name != "fused_lm_head"} | {"use_cache": False}
    return model.base_model(**inputs).last_hidden_state.flatten(0, 1).index_select(0, places)


@cache
def _do_without_triton_if_it_fails(device: torch.device) -> None:
    """On a GPU, TRL's head is a Triton kernel. Triton builds its launcher with a C compiler, which slim images lack."""
    hidden, weight = torch.zeros(2, 16, device=device), torch.zeros(16, 16, device=device)
    try:
        ChunkedLogProbFunction.apply(hidden, weight, None, torch.zeros(2, dtype=torch.long, device=device), 1.0, 16)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton passes on whatever its compilers and the driver raise
        turn_off_triton_head()
        logger.warning(
            "The output head runs without its Triton kernel, which is slower and takes more memory. Triton needs a C "
            "compiler and Python's headers (on Debian: apt install gcc python3-dev). It said: %s",
            str(error).strip().partition("\n")[0],
        )


def _is_frozen_product(model: Any, head: Any) -> bool:
    config = model.config.get_text_config()
    frozen = type(head) is nn.Linear and not any(parameter.requires_grad for parameter in head.parameters())
    return frozen and is_plain_cpu(head.weight) and all(getattr(config, name, None) is None for name in _LOGIT_CHANGES)


class _FrozenHead(torch.autograd.Function):
    """A label's log-probability has the slope W[label] − softmax · W, whatever the loss makes of it.

    Taking that slope at once needs two products with the vocabulary, where recomputing the logits needs three.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, with_slope: bool
    ) -> tuple[Tensor, ...]:
        parts, slopes = list[tuple[Tensor, ...]](), []
        for states, targets in zip(hidden.split(_TOKENS_AT_ONCE), labels.split(_TOKENS_AT_ONCE), strict=True):
            values = linear(states, weight, bias, out=_work_space(len(weight))[: len(states)])  # (tokens, vocabulary)
            parts += map(_to_probabilities, values.split(_TOKENS_IN_CACHE), targets.split(_TOKENS_IN_CACHE))
            if with_slope:
                slopes.append(weight[targets] - linear(values, weight.T))
        ctx.save_for_backward(torch.cat(slopes) if slopes else None)
        fields = tuple(torch.cat(field) for field in zip(*parts, strict=True))
        ctx.mark_non_differentiable(*fields[1:])
        return fields

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        return gradient[:, None] * ctx.saved_tensors[0], None, None, None, None


@lru_cache(maxsize=1)
def _work_space(vocabulary: int) -> Tensor:
    """Kept, since the system takes about as long to hand out this much fresh memory as the product does."""
    with torch.inference_mode(False):
        return torch.empty(_TOKENS_AT_ONCE, vocabulary, dtype=torch.float32, device="cpu")


def _to_probabilities(logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """Overwrites the logits with their softmax, and returns TRL's per-token fields."""
    mean, log_probs = logits.mean(dim=1), torch.log_softmax(logits, dim=1)
    label_log_probs = log_probs.gather(1, labels[:, None])[:, 0]
    is_top1 = label_log_probs >= log_probs.amax(dim=1)
    # Below this, products of probabilities are denormal numbers, which a CPU handles very slowly.
    probs = torch.exp(log_probs.clamp_(min=-40), out=logits)
    log_sum_sq = 2 * torch.linalg.vector_norm(probs, dim=1).log()
    return label_log_probs, -log_probs.mul_(probs).sum(dim=1), log_sum_sq, mean, is_top1
