"""The windows into which `data.long_text: split` cuts the tokens of a long text."""

from collections.abc import Sequence
from typing import Any

from ..errors import UserError
from .chat.tokens import decode, token_ids
from .rows import WINDOW

_PROBED_CHARACTERS = 100


def frame(tokenizer: Any, text: str) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before and after a text."""
    probe = text.lstrip()[:_PROBED_CHARACTERS] or "a"
    inner, whole = token_ids(tokenizer, probe), tokenizer.encode(probe, verbose=False)
    start = next((at for at in range(len(whole)) if whole[at : at + len(inner)] == inner), None)
    return ([], []) if start is None else (whole[:start], whole[start + len(inner) :])


def room_between(before: Sequence[int], after: Sequence[int], max_length: int, fewest: int = 1) -> int:
    """How many of a text's own tokens fit in a window."""
    if (room := max_length - len(before) - len(after)) < fewest:
        raise UserError(f"a window of {max_length} tokens has no room for text. Raise data.max_length")
    return room


def window_row(tokenizer: Any, ids: list[int], **place: bool) -> dict[str, Any]:
    """A window as a row's content. It keeps the ids, since its text alone may be tokenised otherwise at the edges."""
    return {"text": decode(tokenizer, ids), WINDOW: {"ids": ids, **place}}


def window_ids(tokenizer: Any, content: dict[str, Any]) -> list[int]:
    """A model with another vocabulary, which is scored on the same rows, gets the text in its own tokens."""
    ids, text = content[WINDOW]["ids"], content["text"]
    return ids if max(ids) < len(tokenizer) and decode(tokenizer, ids) == text else token_ids(tokenizer, text)
