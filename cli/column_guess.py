"""Guesses which of a file's columns are the ones that a method needs, for `tuneyard init`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_BOOKKEEPING = {"id", "idx", "index", "uid", "uuid", "no", "date", "time", "timestamp", "created", "updated"}
_PEOPLE = {"customer", "user", "agent"}
_DETAILS = {"name", "first", "last", "full", "email", "phone", "assigned"}
_NUMBER_OR_DATE = re.compile(r"[\d\s.,:/TZ+-]*")


def guess_columns(wanted: Mapping[str, str], rows: Sequence[dict[str, Any]]) -> dict[str, str]:
    """Match headers to the `wanted` columns by their hint words, and the rest by position, text before numbers.

    The result is empty if the rows have too few columns.
    """
    names = [name for name in dict.fromkeys(name for row in rows for name in row) if name]
    words = {name: header_words(name) for name in names}
    free = [name for name in names if not words[name] & _BOOKKEEPING]
    free.sort(key=lambda name: all(_NUMBER_OR_DATE.fullmatch(str(row.get(name, ""))) for row in rows))
    people = [name for name in free if _names_a_person(words[name])]
    free = [name for name in free if name not in people]
    guess = {}
    # Answers first: "Answer text" and "Reply message" also hold a word for a prompt.
    for ours in reversed(list(wanted)):
        if found := next((name for sign in wanted[ours].split() for name in free if sign in words[name]), None):
            guess[ours] = found
            free.remove(found)
    guess |= zip([ours for ours in wanted if ours not in guess], free + people, strict=False)
    return {ours: guess[ours] for ours in wanted} if len(guess) == len(wanted) else {}


def _names_a_person(words: set[str]) -> bool:
    """Such as "Customer Name". It holds a hint word, but not what the customer wrote."""
    return bool(words & _PEOPLE and words & _DETAILS) and words <= _PEOPLE | _DETAILS


def header_words(name: str) -> set[str]:
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    return {*words, *(re.sub("ies$", "y", word).removesuffix("s") for word in words)}
