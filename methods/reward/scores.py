"""Runs a reward model on rows of tokens, and scores it on the test pairs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device

from ...evaluation.answers import prompt_text, with_calls_as_text
from ...evaluation.scoring import Scoring
from ...models.adapters import without_adapter
from ...models.inference import autocast_for, tokens_that_fit
from ...models.micro_batches import BatchItem, cut
from ...models.sharing.forward import LAYOUT, Sharing
from ...models.sharing.scores import rows_to_score, scores_of, share_prefixes_of_scores
from ...recipes import Recipe, RewardRecipe
from ...store.records import RowScore
from ..dpo.encoding import SIDES, is_plain_text

_NO_PREFERENCE = "(both answers have the same score)"


@torch.no_grad()
def row_scores(
    model: Any,
    recipe: Recipe,
    rows: Sequence[Sequence[int]],
    budget: int,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[float]:
    """Equal rows run once, so they get exactly the same score. Rounding would otherwise make one of them better."""
    sharing, pad_id = _sharing(model, recipe), model.config.get_text_config().pad_token_id
    items = [BatchItem([np.array(row, dtype=np.int64)], 1, row) for row in dict.fromkeys(map(tuple, rows))]
    found: dict[tuple[int, ...], float] = {}
    for batch in cut(items, tokens_that_fit(model, budget), sharing.covers):
        inputs = rows_to_score([item.payload for item in batch], pad_id)
        with autocast_for(model):
            values = scores_of(model, send_to_device(inputs, model.device) | {LAYOUT: sharing.lay_out(inputs)})
        found.update(zip((item.payload for item in batch), values[:, 0].tolist(), strict=True))
        progress(len(found), len(items))
    return [found[tuple(row)] for row in rows]


def _sharing(model: Any, recipe: Recipe) -> Sharing:
    inner = without_adapter(model)
    if not hasattr(inner, "sharing_for_scoring"):
        with autocast_for(model):
            inner.sharing_for_scoring = share_prefixes_of_scores(model, recipe.compute.share_prefixes)
    return inner.sharing_for_scoring


def score(scoring: Scoring[RewardRecipe]) -> list[RowScore]:
    """A row's answer is the one that the model prefers, and its reference is the chosen one."""
    rows = [ids for row in scoring.rows for ids in row.record["ids"]]
    found = row_scores(scoring.model, scoring.recipe, rows, scoring.micro_batch_tokens, scoring.progress)
    scores = []
    for row, margin in zip(scoring.rows, np.subtract(found[::2], found[1::2]).tolist(), strict=True):
        values = {
            "preference_accuracy": _win(margin),
            "loss": float(np.logaddexp(0, -margin)),
            "score_margin": margin,
            "longer_answer_accuracy": _win(len(row.record["ids"][0]) - len(row.record["ids"][1])),
        }
        prompt, chosen, rejected = _texts(row.content)
        preferred = chosen if margin > 0 else rejected if margin < 0 else _NO_PREFERENCE
        scores.append(RowScore(index=row.index, values=values, prompt=prompt, answer=preferred, reference=chosen))
    return scores


def _win(lead: float) -> float:
    return 0.5 if lead == 0 else float(lead > 0)


def _texts(content: dict[str, Any]) -> list[str]:
    if is_plain_text(content):
        return [content[key] for key in ("prompt", *SIDES)]
    return [
        prompt_text(content["prompt"]),
        *(prompt_text(list(map(with_calls_as_text, content[side]))) for side in SIDES),
    ]
