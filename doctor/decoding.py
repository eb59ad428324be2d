"""Checks on this device that our decoding picks the tokens that the plain model would."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from ..evaluation.likelihood import prepare_for_scoring
from ..methods import encoding
from ..methods.chat.encoding import sequences_of
from ..methods.loading import starting_model
from ..models.cpu.layers import speed_up_layers
from ..models.devices import compute_dtype, current_device
from ..models.generation import generate
from .equality import Case, small_job
from .plain_training import plain_model
from .random_models import TINY
from .results import Finding

_NEW_TOKENS = 16
_FLOAT32_GAP = 1e-3
# In 16 bits, a token may trail the best by this many times the plain model's largest rounding error.
_TIMES_PLAIN = 2


def against_plain_decoding(scratch: Path, *overrides: str) -> Finding:
    """Two greedy answers part for good after one near tie. So each of our tokens is judged given ours before it."""
    job = small_job(scratch, Case(), *overrides)
    recipe, start = job.recipe, job.start
    assert start.base.path and start.adapter
    rows = [sequences_of(record)[0] for record in job.data.split("train")]
    prompts = [row.ids[: row.spans[0][0]] for row in rows]
    model = starting_model(recipe, start, encoding(recipe.method).load_processor(job.data.processor, recipe))
    speed_up_layers(model)
    prepare_for_scoring(model, recipe)
    answers = generate(model, _numbers(), prompts, _NEW_TOKENS, 2048, share_prefix=True)
    written = [[int(word) for word in answer.text.split()] for answer in answers]

    dtype = compute_dtype(recipe.model, current_device())
    logits, limit = (
        _logits(plain_model(start.base.path, start.adapter.path, torch.float32), prompts, written),
        _FLOAT32_GAP,
    )
    if dtype != torch.float32:
        rounded = _logits(plain_model(start.base.path, start.adapter.path, dtype), prompts, written)
        limit = _TIMES_PLAIN * float((rounded - logits).abs().max())
    chosen = torch.tensor([token for answer in written for token in answer])
    gaps = logits.max(1).values - logits[range(len(chosen)), chosen]
    detail = (
        f"In {str(dtype).removeprefix('torch.')}, {int((gaps == 0).sum())} of {len(gaps)} tokens are those of the "
        f"unmerged model in float32. The worst is {gaps.max():.1g} logits behind (limit {limit:.1g})."
    )
    return Finding("ok" if gaps.max() <= limit else "failed", detail, "", {"gap": float(gaps.max()), "limit": limit})


def _numbers() -> PreTrainedTokenizerFast:
    """Spells each token as its id. A random model's bytes are no text, and could not be read back."""
    words = {str(token): token for token in range(TINY.vocabulary)}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(words, "0")), model_max_length=8192)


@torch.no_grad()
def _logits(model: Any, prompts: list[list[int]], answers: list[list[int]]) -> torch.Tensor:
    """(the answers' tokens, vocabulary), a row at a time and without a cache."""
    model.eval()
    parts = [
        model(input_ids=torch.tensor([prompt + answer], device=model.device)).logits[0, len(prompt) - 1 : -1]
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    return torch.cat(parts).float().cpu()
