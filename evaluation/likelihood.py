"""How likely a causal model finds the labelled tokens of sequences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from accelerate.utils import send_to_device
from trl.trainer.utils import add_fused_lm_head

from ..data.chat.tokens import TokenSequence
from ..models.adapters import without_adapter
from ..models.inference import autocast_for, tokens_that_fit
from ..models.micro_batches import cut, pad_sequences, sequence_item
from ..models.sharing.forward import LAYOUT, Sharing, share_prefixes
from ..recipes import Recipe
from ..store.records import RowScore
from .scoring import Scoring

Collate = Callable[[list[Any]], dict[str, Any]]  # sequences -> a padded batch with labels
_pad_text = partial(pad_sequences, pad_id=0)


@dataclass(frozen=True)
class Likelihood:
    log_probability: float  # summed over the labels
    correct: int  # labels that are the model's first choice
    tokens: int


def prepare_for_scoring(model: Any, recipe: Recipe, obstacle: str | None = None) -> Sharing:
    """Give a model the head and the prefix sharing that a trainer would give it, once for all its sets."""
    inner = without_adapter(model)
    if not hasattr(inner, "sharing_for_scoring"):
        add_fused_lm_head(inner, outputs=("log_probs", "is_top1"))
        with autocast_for(model):
            inner.sharing_for_scoring = share_prefixes(model, recipe.compute.share_prefixes, obstacle)
    return inner.sharing_for_scoring


@torch.no_grad()
def likelihoods(
    model: Any,
    sharing: Sharing,
    sequences: Sequence[TokenSequence],
    budget: int,
    progress: Callable[[int, int], None] = lambda done, total: None,
    collate: Collate = _pad_text,
) -> list[Likelihood]:
    items = [replace(sequence_item(sequence), payload=index) for index, sequence in enumerate(sequences)]
    results: dict[int, Likelihood] = {}
    for batch in cut(items, tokens_that_fit(model, budget), sharing.covers):
        inputs = collate([sequences[item.payload] for item in batch])
        layout = {LAYOUT: sharing.lay_out(inputs)}
        with autocast_for(model):
            output = model(**send_to_device(inputs, model.device), **layout, fused_lm_head=True)
        sums = (values.sum(dim=1).tolist() for values in (output.log_probs, output.is_top1, output.label_mask))
        results |= {item.payload: Likelihood(*own) for item, *own in zip(batch, *sums, strict=True)}
        progress(len(results), len(sequences))
    return [results[index] for index in range(len(sequences))]


def loss_scores(
    scoring: Scoring[Any],
    sharing: Sharing,
    sequences_of: Callable[[dict[str, Any]], Sequence[TokenSequence]],
    progress: Callable[[int, int], None],
    collate: Collate = _pad_text,
) -> list[RowScore]:
    """Each row's loss and token accuracy, weighted so that their means are over tokens."""
    rows = [sequences_of(row.record) for row in scoring.rows]
    results = iter(likelihoods(scoring.model, sharing, [*chain(*rows)], scoring.micro_batch_tokens, progress, collate))
    scores = []
    for row, sequences in zip(scoring.rows, rows, strict=True):
        parts = [next(results) for _ in sequences]
        tokens = sum(part.tokens for part in parts)
        values = {
            "loss": -sum(part.log_probability for part in parts) / tokens,
            "token_accuracy": sum(part.correct for part in parts) / tokens,
        }
        scores.append(RowScore(index=row.index, values=values, weights=dict.fromkeys(values, tokens)))
    return scores
