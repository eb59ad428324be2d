"""Chooses the tokens of a row that the model must predict, and hides them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...models.micro_batches import BatchItem
from ...models.sharing.forward import IGNORED
from ...recipes.mlm import MaskingSettings


@dataclass(frozen=True)
class MaskedRow:
    inputs: NDArray[np.int64]
    labels: NDArray[np.int64]  # the original token where it is predicted, and IGNORED elsewhere

    @property
    def predicted(self) -> NDArray[np.bool_]:
        return self.labels != IGNORED

    def item(self) -> BatchItem:
        return BatchItem([self.inputs], int(self.predicted.sum()), self)


def special_ids(tokenizer: Any) -> set[int]:
    added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return added | set(tokenizer.all_special_ids)


def boundary_ids(tokenizer: Any) -> set[int]:
    """BOS and EOS, which BERT's family calls CLS and SEP."""
    ids = (tokenizer.bos_token_id, tokenizer.cls_token_id, tokenizer.eos_token_id, tokenizer.sep_token_id)
    return {index for index in ids if index is not None}


def global_ids(tokenizer: Any) -> list[int]:
    return sorted(boundary_ids(tokenizer) | {tokenizer.mask_token_id})


class Masker:
    def __init__(self, tokenizer: Any, settings: MaskingSettings) -> None:
        self.settings = settings
        self.mask_id = tokenizer.mask_token_id
        self.ordinary = np.array(sorted(set(tokenizer.get_vocab().values()) - special_ids(tokenizer)))
        self.is_ordinary = np.zeros(max(tokenizer.get_vocab().values()) + 1, dtype=bool)
        self.is_ordinary[self.ordinary] = True

    def for_training(self, ids: Sequence[int], seed: int, epoch: int, row: int, part: int = 0) -> MaskedRow:
        """`part` tells apart the windows of one long text, and the repeats of one row in a mixture."""
        random = np.random.default_rng([seed, epoch, row, part] if part else [seed, epoch, row])
        return self._mask(np.array(ids, dtype=np.int64), random)

    def for_scoring(self, ids: Sequence[int]) -> MaskedRow:
        """Decided by the row's tokens alone, so every validation and every model meets the same masks."""
        tokens = np.array(ids, dtype=np.int64)
        digest = hashlib.sha256(tokens.astype("<i8").tobytes()).digest()
        return self._mask(tokens, np.random.default_rng(int.from_bytes(digest[:16])))

    def _mask(self, tokens: NDArray[np.int64], random: np.random.Generator) -> MaskedRow:
        settings, candidates = self.settings, np.flatnonzero(self.is_ordinary[tokens])
        # Rounded at random, which keeps the share exact on average; and a row is never computed for nothing.
        count = max(1, int(settings.probability * len(candidates) + random.random()))
        chosen = random.permutation(candidates)[:count]
        inputs, labels = tokens.copy(), np.full_like(tokens, IGNORED)
        labels[chosen] = tokens[chosen]
        draws = random.random(len(chosen))
        inputs[chosen[draws < settings.mask_fraction]] = self.mask_id
        swapped = chosen[
            (draws >= settings.mask_fraction) & (draws < settings.mask_fraction + settings.random_fraction)
        ]
        inputs[swapped] = self.ordinary[random.integers(len(self.ordinary), size=len(swapped))]
        return MaskedRow(inputs, labels)
