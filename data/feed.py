"""Sums up a feed in a few bytes a row, as its rows are encoded, and makes the digest that a run keeps."""

import zlib
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..store.feed import ENTRY, Entries, FeedDigest
from ..store.records import Classes
from .chat.classes import row_class
from .rows import Exchange
from .splits import text_hash

_MOST_ENTRIES = 50_000
_MOST_CLASSES = 5_000
_MOST_ANSWERS = 2_000  # whose text is kept; as many again of those that repeat
_SHOWN_CHARACTERS = 80


def short_hash(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def prompt_hash(opening: int, exchange: Exchange) -> int:
    return opening ^ text_hash(f"\n{exchange.later_prompt}") if exchange.later_prompt else opening


class FeedPart:
    """The rows of one chunk."""

    def __init__(self) -> None:
        self.indexes: list[int] = []
        self.entries: list[tuple[int, int, int, int, int]] = []
        self.labels: dict[int, str] = {}
        self.answers: dict[int, str] = {}
        self.repeated: set[int] = set()

    def add(
        self, index: int, opening: int, content: dict[str, Any], exchange: Exchange, classes: Classes | None
    ) -> None:
        answer, label = short_hash(exchange.answer), 0
        if classes and (name := row_class(content, classes)):
            self.labels[label := short_hash(name)] = name
        if answer in self.answers:
            self.repeated.add(answer)
        elif exchange.answer:
            self.answers[answer] = exchange.answer[: _SHOWN_CHARACTERS + 1]
        self.indexes.append(index)
        self.entries.append((prompt_hash(opening, exchange), answer, short_hash(exchange.rejected), label, 1))


class Feed:
    """All usable rows, by their index among those that were read. Each `chosen` below is a mask over that index."""

    def __init__(self, rows: int, classes: Classes | None) -> None:
        self._entries = np.zeros(rows, dtype=ENTRY)
        self._classes = classes
        self._labels: dict[int, str] = {}
        self._answers: dict[int, str] = {}

    def add(self, part: FeedPart) -> None:
        self._entries[part.indexes] = np.array(part.entries, dtype=ENTRY)
        if len(self._labels) < _MOST_CLASSES:
            self._labels |= part.labels
        for key in part.answers if len(self._answers) < _MOST_ANSWERS else sorted(part.repeated):
            if len(self._answers) < 2 * _MOST_ANSWERS:
                self._answers[key] = part.answers[key]

    def prompts(self, chosen: NDArray[np.bool_]) -> NDArray[np.uint64]:
        return self._entries["prompt"][self._usable(chosen)]

    def classes(self, chosen: NDArray[np.bool_]) -> Classes | None:
        if self._classes is None:
            return None
        keys, counts = np.unique(self._entries["label"][self._usable(chosen)], return_counts=True)
        found = zip(keys.tolist(), counts.tolist(), strict=True)
        named = Counter({self._labels[key]: rows for key, rows in found if key in self._labels})
        return self._classes.model_copy(update={"counts": dict(named.most_common())})

    def rows(self, chosen: NDArray[np.bool_]) -> int:
        return int(self._usable(chosen).sum())

    def digest(self, in_training_files: NDArray[np.bool_], compared: NDArray[np.bool_]) -> FeedDigest:
        """Only the answers of the `compared` rows are kept."""
        prompts, limit = self._entries["prompt"], 2**64 - 1
        if len(distinct := np.unique(prompts[compared])) > _MOST_ENTRIES:
            limit = int(distinct[_MOST_ENTRIES])
        entries = _counted(self._entries[self._usable(compared & (prompts < limit))])
        if len(entries) > _MOST_ENTRIES:
            limit = int(entries["prompt"][_MOST_ENTRIES])
            entries = entries[entries["prompt"] < limit]
        return FeedDigest(
            rows=self.rows(in_training_files),
            classes=self.classes(in_training_files),
            limit=limit,
            texts={key: _shown(text) for key, text in self._answers.items()} | self._labels,
            packed=FeedDigest.pack(entries),
        )

    def _usable(self, chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return chosen & (self._entries["rows"] > 0)


def _counted(entries: Entries) -> Entries:
    """Each once, in the order of the prompts."""
    entries = entries[np.lexsort([entries[name] for name in ("label", "rejected", "answer", "prompt")])]
    starts = np.flatnonzero(np.concatenate([[True], entries[1:] != entries[:-1]])[: len(entries)])
    counted = entries[starts]
    counted["rows"] = np.diff(starts, append=len(entries))
    return counted


def _shown(text: str) -> str:
    line = " ".join(text[:_SHOWN_CHARACTERS].split()).encode(errors="replace").decode()
    return f"{line}…" if len(text) > _SHOWN_CHARACTERS else line
