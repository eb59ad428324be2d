"""Reads a thumbs up or down, in the columns and the spellings that products store it in."""

from typing import Any

from ...errors import BadRow, UnusableRow
from ..columns import Columns
from ..notes import Keys, is_blank, plain_name, plain_names

# A row's first of these columns holds its vote. Those that may mean something else come last.
THUMBS = (
    *("thumbs_up", "thumbsup", "thumbs", "thumb", "kto_tag", "desirable", "liked", "is_helpful", "helpful"),
    *("vote", "label", "rating", "user_rating", "user_feedback", "feedback"),
)
_AGAINST = ("thumbs_down", "thumbsdown", "disliked")
_UP = plain_names("true t yes y up thumbs_up thumb_up upvote good positive like liked helpful desirable")
_DOWN = plain_names("""
    false f no n down thumbs_down thumb_down downvote bad negative dislike disliked unhelpful not_helpful undesirable
""")
_NO_VOTE = plain_names("none null nan na n/a \\n neutral unrated -")
_NUMBERS = {1.0: 1, 0.0: 0, -1.0: -1}
_INNER_KEYS = ("thumbs_up", "thumbs", "thumb", "vote", "label", "rating", "score", "value")

# A number stays one, because only the other rows can tell whether 0 is a thumbs down or no vote.
Thumb = bool | int


def as_thumb(value: Any) -> bool | None:
    """True for a thumbs up. None for a value that is no vote."""
    thumb = _spelled(value)
    return None if thumb is None else thumb > 0


def has_thumb(columns: Columns) -> bool:
    name = thumb_column(columns)
    return name is not None and as_thumb(columns.get(name)) is not None


def thumb_column(columns: Columns) -> str | None:
    if "label" in columns.mapping:
        return "label"
    return next((name for name in THUMBS if columns.find(name)), None)


def read_thumb(columns: Columns) -> Thumb:
    """Above 0 for a thumbs up. Most answers in a log were never rated, so those are dropped and are no bad rows."""
    name, against = thumb_column(columns), columns.find(*_AGAINST)
    if name is None:
        if against and as_thumb(columns.get(against)):
            columns.use(against)
            return False
        raise UnusableRow(
            "no vote",
            f"its columns ({columns.listing}) hold no thumbs up or down. If one does, name it, as in "
            "data.columns: {label: verdict}. For good answers alone, use method: sft",
        )
    label, value = columns.label(name), columns.get(name)
    if plain_name(label.strip('"')) in map(plain_name, _AGAINST):
        raise BadRow("unclear label", f"{label} marks the bad answers. Name a column that is true for the good ones")
    columns.use(name)
    if isinstance(value, dict) and (keys := Keys(value)).has(*_INNER_KEYS):
        value = keys.take(*_INNER_KEYS)
        columns.notes.skip(keys.rest, label)
    thumb = _spelled(value)
    if thumb is None and not (is_blank(value) or plain_name(str(value)) in _NO_VOTE):
        raise BadRow(
            "unclear label",
            f"{label} is {str(value)[:40]!r}, which is no thumbs up or down. Write true or false, 1 or 0, or up or "
            "down. If another column holds the vote, name it, as in data.columns: {label: verdict}",
        )
    if against:
        # With a column for each button, false in both means that neither was pressed.
        columns.use(against)
        is_up, is_down = bool(thumb and thumb > 0), bool(as_thumb(columns.get(against)))
        if is_up == is_down:
            raise UnusableRow("no vote", f"{label} and {columns.label(against)} say the same")
        return is_up
    if thumb is None:
        # A JSON row may leave the key out, and data.columns may have misspelt it.
        others = "" if label[1:-1] in columns.fields else f"; its columns are {columns.listing}"
        raise UnusableRow("no vote", f"it has no thumbs up or down in {label}{others}")
    return thumb


def _spelled(value: Any) -> Thumb | None:
    if not isinstance(value, str | int | float):
        return None
    text = str(value).strip().strip(":").replace("−", "-")
    try:
        return _NUMBERS.get(float(text))
    except ValueError:
        word = plain_name(text)
    # An emoji may be followed by a skin tone.
    if word in _UP or (word.startswith("👍") and len(word) <= 2):
        return True
    return False if word in _DOWN or (word.startswith("👎") and len(word) <= 2) else None
