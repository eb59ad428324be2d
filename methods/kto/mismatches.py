"""Gives each prompt of a step the answer of the row before it, for KTO's baseline, and lists every such pair of a run.

The reference scores them all before training, each beside the prompt's own answer.
"""

import hashlib
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...data.chat.tokens import TokenSequence
from ...store.files import value_hash
from ...training.order import StepLoader
from ...training.setup import TrainingSetup
from ...training.trainer import validation_blocks
from ..chat.encoding import sequences_of
from ..chat.reference import Pairs

Integers = NDArray[np.int64]


def mismatched(record: dict[str, Any], partner: dict[str, Any], max_length: int) -> TokenSequence:
    """The record's prompt, followed by the partner's answer."""
    (own,), (other,) = sequences_of(record), sequences_of(partner)
    prompt, start = own.ids[: own.spans[0][0]], other.spans[0][0]
    shift = len(prompt) - start
    spans = [(first + shift, min(end + shift, max_length)) for first, end in other.spans if first + shift < max_length]
    return TokenSequence((prompt + other.ids[start:])[:max_length], spans)


class Mismatches:
    """The pairs of a row and its partner in the run's steps and in validation. A pair is the two rows' `index`."""

    def __init__(self, setup: TrainingSetup[Any], steps: int, max_length: int) -> None:
        self.max_length, self._training_key = max_length, setup.data.training_key
        self._splits = [rows for rows in (setup.train_rows, setup.validation_rows) if len(rows)]
        self._indexes = [np.array(rows["index"][:], dtype=np.int64) for rows in self._splits]
        self._width = 1 + max(int(indexes.max()) for indexes in self._indexes)
        light = setup.train_rows.select_columns(["index", "group"])
        epochs = chain.from_iterable(StepLoader(light, setup.recipe, epoch) for epoch in count())
        blocks = [[[record["index"] for record in step] for step in islice(epochs, steps)]]
        blocks += [
            [indexes[block].tolist() for block in validation_blocks(len(indexes))] for indexes in self._indexes[1:]
        ]
        self._keys_by_split = [np.unique(np.concatenate([self._keys(block) for block in own])) for own in blocks]
        self._all_keys = np.unique(np.concatenate(self._keys_by_split))

    def places(self, records: list[dict[str, Any]]) -> Integers:
        """The rows of the reference's table that hold a step's pairs."""
        keys = self._keys([record["index"] for record in records])
        places = self._all_keys.searchsorted(keys).clip(max=len(self._all_keys) - 1)
        assert (self._all_keys[places] == keys).all(), "the reference has not scored this step"
        return places

    def pairs(self) -> Pairs:
        key = value_hash(self._training_key, hashlib.sha256(self._all_keys.tobytes()).hexdigest(), self.max_length)
        return Pairs(key, len(self._all_keys), self._missing)

    def _keys(self, indexes: Any) -> Integers:
        own = np.asarray(indexes, dtype=np.int64)
        return own * self._width + np.roll(own, 1)

    def _missing(self, is_empty: NDArray[np.bool_]) -> list["_PairRecords"]:
        missing = []
        for rows, indexes, keys in zip(self._splits, self._indexes, self._keys_by_split, strict=True):
            places, position = self._all_keys.searchsorted(keys), np.zeros(self._width, dtype=np.int64)
            position[indexes] = np.arange(len(indexes))
            own, partners = (position[part] for part in np.divmod(keys[is_empty[places]], self._width))
            missing.append(_PairRecords(rows, places[is_empty[places]], own, partners, self.max_length))
        return missing


@dataclass(frozen=True)
class _PairRecords:
    """Records of two sequences, made as they are asked for, since a data set may not fit in memory."""

    rows: Any
    places: Integers  # in the reference's table
    own: Integers  # in `rows`
    partners: Integers
    max_length: int

    def __len__(self) -> int:
        return len(self.places)

    def __getitems__(self, chosen: list[int]) -> list[dict[str, Any]]:
        own, partners = (self.rows.__getitems__(part[chosen].tolist()) for part in (self.own, self.partners))
        records = []
        for place, record, partner in zip(self.places[chosen].tolist(), own, partners, strict=True):
            other = mismatched(record, partner, self.max_length)
            records.append(
                {"index": place, "ids": [*record["ids"], other.ids], "spans": [*record["spans"], other.spans]}
            )
        return records
