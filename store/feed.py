"""The digest of its feed that each run keeps, and what a comparison of two digests finds."""

import base64
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from .records import Classes, Record, StoredRecord

# All but `rows` are hashes. `rejected` is 0 outside preference pairs, and `label` is 0 for a row without a class.
ENTRY = np.dtype([("prompt", "<u8"), ("answer", "<u4"), ("rejected", "<u4"), ("label", "<u4"), ("rows", "<u4")])

Entries = NDArray[np.void]


class FeedDigest(StoredRecord):
    """Which prompt had which answer, in all splits."""

    file_name = "feed.json"

    rows: int  # the usable rows under `data.train`, whichever split they fell to
    sources: dict[str, int] = Field(default_factory=dict)  # those rows by source, in a mixture
    classes: Classes | None = None  # of those rows
    # A large feed keeps only the prompts with a hash below this. Two feeds so keep the same ones.
    limit: int = 2**64 - 1
    texts: dict[int, str] = Field(default_factory=dict)  # each class and some answers, by their hash
    packed: str = ""  # the entries, in base64

    @property
    def entries(self) -> Entries:
        return np.frombuffer(base64.b64decode(self.packed, validate=True), dtype=ENTRY)

    @staticmethod
    def pack(entries: Entries) -> str:
        return base64.b64encode(entries.tobytes()).decode()

    @model_validator(mode="after")
    def _unpacks(self) -> Self:
        _ = self.entries
        return self


class FeedChange(Record):
    """One way in which a feed differs from the one that the current release was made from."""

    kind: Literal["changed answers", "flipped pairs", "vanished classes", "shrunk", "no evidence"]
    reason: str  # one plain sentence
    rows: int
    holds: bool  # whether it is large enough for the model to wait
