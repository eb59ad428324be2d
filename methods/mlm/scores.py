"""Scores a masked LM on each test row under fixed masks, and fills the masks of a user's prompts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ...data.chat.tokens import decode
from ...data.columns import Columns
from ...errors import BadRow, UserError
from ...evaluation.scoring import HeldOutRow, Scoring
from ...models.memory import scoring_tokens
from ...models.micro_batches import BatchItem, cut
from ...models.sharing.forward import IGNORED
from ...recipes import MLMRecipe
from ...store.records import RowScore
from .. import Prediction, Request
from .encoding import windows_of
from .forward import MaskedForward
from .masking import MaskedRow, Masker, boundary_ids
from .rows import text_columns, text_in

_GUESSES = 5
_MASK_SPELLINGS = ("[MASK]", "<mask>")


class _Guessed(NamedTuple):
    """A window under its masks, and the model's mean loss and best guesses there."""

    window: MaskedRow
    loss: float
    guesses: Tensor


def score(scoring: Scoring[MLMRecipe]) -> list[RowScore]:
    tokenizer = scoring.processor
    masker = Masker(tokenizer, scoring.recipe.masking)
    by_row = [list(map(masker.for_scoring, windows_of(row.record))) for row in scoring.rows]
    windows, guessed = list(chain.from_iterable(by_row)), {}
    tokens = (token for row in scoring.all_rows for ids in windows_of(row.record) for token in ids)
    commonest = Counter(token for token in tokens if masker.is_ordinary[token]).most_common(1)[0][0]
    for place, logits in _logits_by_row(scoring.model, tokenizer, windows, scoring.micro_batch_tokens):
        window = windows[place]
        loss = cross_entropy(logits, torch.from_numpy(window.labels[window.predicted]).to(logits.device))
        guessed[place] = _Guessed(window, float(loss), logits.argmax(dim=-1).cpu())
        if len(guessed) % 100 == 0 or len(guessed) == len(windows):
            scoring.progress(len(guessed), len(windows))
    in_order = (guessed[place] for place in range(len(windows)))
    return [
        _row_score(tokenizer, row, list(islice(in_order, len(own))), commonest)
        for row, own in zip(scoring.rows, by_row, strict=True)
    ]


def _row_score(tokenizer: Any, row: HeldOutRow, guessed: Sequence[_Guessed], commonest: int) -> RowScore:
    windows, losses, guesses = zip(*guessed, strict=True)
    whole = MaskedRow(np.concatenate([one.inputs for one in windows]), np.concatenate([one.labels for one in windows]))
    labels, best = whole.labels[whole.predicted], torch.cat(guesses)
    values = {
        "loss": float(np.average(losses, weights=[one.predicted.sum() for one in windows])),
        "masked_accuracy": float((best.numpy() == labels).mean()),
        "commonest_token_accuracy": float((labels == commonest).mean()),
    }
    return RowScore(
        index=row.index,
        values=values,
        weights=dict.fromkeys(values, float(len(labels))),
        prompt=_text(tokenizer, whole.inputs.tolist()),
        reference=_text(tokenizer, list(chain.from_iterable(windows_of(row.record)))),
        answer=_filled(tokenizer, whole, best),
    )


@torch.no_grad()
def fill_masks(recipe: MLMRecipe, model: Any, tokenizer: Any, request: Request) -> list[Prediction]:
    if request.images:
        raise UserError("A masked LM cannot see images. Leave out --image.")
    rows = [_prompt_row(tokenizer, Columns(fields, request.mapping)) for fields in request.rows]
    predictions = {}
    for place, logits in _logits_by_row(model, tokenizer, rows, scoring_tokens(recipe)):
        best = logits.softmax(dim=-1).topk(min(_GUESSES, logits.shape[-1]))
        guesses = [
            [{"token": decode(tokenizer, [token]), "probability": chance} for token, chance in zip(*pair, strict=True)]
            for pair in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]
        predictions[place] = Prediction(_filled(tokenizer, rows[place], best.indices[:, 0]), {"guesses": guesses})
    return [predictions[place] for place in range(len(rows))]


def _prompt_row(tokenizer: Any, columns: Columns) -> MaskedRow:
    text = text_in(columns, next(iter(text_columns(columns)), "prompt" if columns.find("prompt") else "text"))
    for spelling in _MASK_SPELLINGS:
        text = text.replace(spelling, tokenizer.mask_token)
    ids = np.array(tokenizer.encode(text, verbose=False), dtype=np.int64)
    if tokenizer.mask_token_id not in ids:
        raise BadRow("no mask", f"it has no {tokenizer.mask_token} to fill. Put one in place of a token")
    if len(ids) > tokenizer.model_max_length:
        limit = tokenizer.model_max_length
        raise BadRow("too long", f"it has {len(ids):,} tokens, and the model takes {limit:,}. Shorten it")
    return MaskedRow(ids, np.where(ids == tokenizer.mask_token_id, ids, IGNORED))


def _logits_by_row(model: Any, tokenizer: Any, rows: Sequence[MaskedRow], budget: int) -> Iterator[tuple[int, Tensor]]:
    """Each row's place, and its logits at the predicted positions; the longest rows first."""
    forward = MaskedForward(model, tokenizer)
    items = [BatchItem([row.inputs], 1, place) for place, row in enumerate(rows)]
    for batch in cut(items, budget, lambda length: False):
        places = [item.payload for item in batch]
        inputs = forward.collate([rows[place] for place in places])
        logits = forward.logits(model, {name: value.to(model.device) for name, value in inputs.items()})
        yield from zip(places, logits.split([int(rows[place].predicted.sum()) for place in places]), strict=True)


def _filled(tokenizer: Any, row: MaskedRow, guesses: Tensor) -> str:
    ids = row.inputs.copy()
    ids[row.predicted] = guesses.tolist()
    return _text(tokenizer, ids.tolist())


def _text(tokenizer: Any, ids: list[int]) -> str:
    """Without BOS and EOS, but with masks and unknown tokens in sight."""
    ends = boundary_ids(tokenizer)
    return decode(tokenizer, [token for token in ids if token not in ends])
