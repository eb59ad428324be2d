"""Guesses which of a file's columns are the ones that a method needs, for `tuneyard init`."""

import re
from collections.abc import Sequence
from typing import Any

# Words in a header that point to each of our columns, the strongest first.
_SIGNS = {
    "prompt": "prompt question query instruction input request message utterance user customer text",
    "completion": "completion answer response reply output target label category intent summary svg caption agent",
    "chosen": "chosen preferred accepted good better winner",
    "rejected": "rejected bad worse loser",
    "image": "image picture photo img file path",
    "text": "text sentence body content message molecule",
    "path": "path audio wav recording file",
}
_BOOKKEEPING = {"id", "idx", "index", "uid", "uuid", "no", "date", "time", "timestamp", "created", "updated"}
_NUMBER_OR_DATE = re.compile(r"[\d\s.,:/TZ+-]*")


def guess_columns(wanted: Sequence[str], rows: Sequence[dict[str, Any]]) -> dict[str, str]:
    """By the words in the headers; what is left goes by position, text before numbers. Empty if there are too few."""
    names = [name for name in dict.fromkeys(name for row in rows for name in row) if name]
    words = {name: _words(name) for name in names}
    free = [name for name in names if not words[name] & _BOOKKEEPING]
    free.sort(key=lambda name: all(_NUMBER_OR_DATE.fullmatch(str(row.get(name, ""))) for row in rows))
    guess = {}
    # Answers first: "Answer text" and "Reply message" also hold a word for a prompt.
    for ours in reversed(wanted):
        if found := next((name for sign in _SIGNS[ours].split() for name in free if sign in words[name]), None):
            guess[ours] = found
            free.remove(found)
    guess |= zip([ours for ours in wanted if ours not in guess], free, strict=False)
    return {ours: guess[ours] for ours in wanted} if len(guess) == len(wanted) else {}


def _words(name: str) -> set[str]:
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    return {*words, *(re.sub("ies$", "y", word).removesuffix("s") for word in words)}
