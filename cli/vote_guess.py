"""Guesses which columns of a feedback log hold the vote, the prompt and the answer, for `tuneyard init kto`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..data.chat.thumbs import read_thumb, thumb_column
from ..data.columns import Columns, folded
from ..errors import BadRow, UnusableRow
from ..methods import row_format
from ..recipes import KTORecipe
from .column_guess import guess_columns, header_words

ROWS_LOOKED_AT = 1000  # most answers of a log were never rated
_MOST_UNCLEAR = 0.1

Rows = Sequence[dict[str, Any]]


class Votes(NamedTuple):
    """The values of one column, read as votes."""

    up: int
    down: int
    unclear: int

    @property
    def are_votes(self) -> bool:
        """Star ratings are not, although a 1 among them could be one."""
        return self.unclear < _MOST_UNCLEAR * sum(self)


def guess_rated_columns(recipe: KTORecipe, rows: Rows) -> tuple[dict[str, str], str]:
    """What `data.columns` needs, and a sentence about the votes. A header's words count only if its values fit."""
    wanted = dict(recipe.info.column_hints)
    hints = wanted.pop("label").split()
    votes = {name: _votes_in(name, rows) for name in dict.fromkeys(name for row in rows for name in row) if name}
    detected = thumb_column(Columns(dict.fromkeys(votes), {}))
    hinted = [name for name in votes if folded(name) == detected]
    hinted += [name for hint in hints for name in votes if hint in header_words(name)]
    two_sided = [name for name, own in votes.items() if own.are_votes and own.up and own.down]
    # A column of true and false may be any flag, and words such as up and down are clearer.
    two_sided.sort(key=lambda name: any(str(row.get(name)).lower() in ("true", "1") for row in rows))
    vote = next((name for name in (*hinted, *two_sided) if votes[name].are_votes), None)

    texts, guess = _without(rows, [*hinted, *two_sided]), {}
    if not any(_is_dialogue(recipe, row) for row in _without(rows, [vote])):
        guess = guess_columns(wanted, texts) or guess_columns(wanted, _without(rows, [vote]))
    if vote is None:
        return guess, (
            f"Warning: No column of the first {len(rows):,} rows holds a thumbs up or down. Convert any star ratings "
            "to up and down, and name that column in data.columns.label."
        )
    example = next((row[vote] for row in rows if _votes_in(vote, [row]).up), None)
    meaning = "" if example is None else f" {str(example)[:40]!r} is a thumbs up."
    found = f"The votes are in {vote!r}: {votes[vote].up:,} up and {votes[vote].down:,} down in {len(rows):,} rows."
    return guess | ({} if folded(vote) == detected else {"label": vote}), found + meaning


def _votes_in(name: str, rows: Rows) -> Votes:
    counts = Counter[str]()
    for row in rows:
        try:
            counts["up" if read_thumb(Columns({name: row.get(name)}, {"label": name})) > 0 else "down"] += 1
        except BadRow as problem:
            counts["unclear"] += not isinstance(problem, UnusableRow)
    return Votes(counts["up"], counts["down"], counts["unclear"])


def _without(rows: Rows, names: Sequence[str | None]) -> Rows:
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


def _is_dialogue(recipe: KTORecipe, row: dict[str, Any]) -> bool:
    """Whether its prompt and answer are found without `data.columns`."""
    try:
        return bool(row_format("kto").read(Columns(row | {"vote": True}, {"label": "vote"}), recipe.data))
    except BadRow:
        return False
