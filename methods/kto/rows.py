"""Reads a KTO row: a dialogue in any of SFT's shapes, with a thumbs up or down on its last answer.

A thumbs up has SFT's shape, `messages`. A thumbs down has `prompt` and `completion`, so that no metric takes its
answer for a reference.
"""

from dataclasses import replace
from typing import Any

from ...data.chat import dialogues
from ...data.chat.exchanges import dialogue_exchange
from ...data.chat.messages import Message
from ...data.chat.thumbs import THUMBS, Thumb, as_thumb, read_thumb, thumb_column
from ...data.columns import Columns
from ...data.rows import THUMBS_DOWN, Exchange, Row, RowFormat
from ...errors import BadRow, OtherMethodRow
from ...recipes.chat import ChatDataSettings
from ..sft import rows as sft


def read(columns: Columns, data: ChatDataSettings) -> list[Row]:
    if not thumb_column(columns) and columns.find(*dialogues.CHOSEN) and columns.find(*dialogues.REJECTED):
        raise OtherMethodRow("unknown shape", "it is a preference pair", "dpo")
    thumb = read_thumb(columns)
    columns.use(*(name for name in THUMBS if as_thumb(columns.get(name)) == (thumb > 0)))  # they repeat the vote
    rows = [_rated(row, thumb, columns) for row in sft.read(columns, data)]
    if thumb is not True and thumb == 1 and (name := thumb_column(columns)) in ("rating", "user_rating"):
        doubt = (
            f"A 1 in {columns.label(name)} is read as a thumbs up. If it means one star, name the column that holds "
            "the vote, as in data.columns: {label: thumbs}."
        )
        return [replace(row, warning=row.warning or doubt) for row in rows]
    return rows


def _rated(row: Row, thumb: Thumb, columns: Columns) -> Row:
    if "messages" not in row.content:
        raise BadRow(
            "unknown shape",
            f"its columns ({columns.listing}) are no prompt and answer. Say which is which, "
            "as in data.columns: {prompt: question, completion: answer, label: thumbs}",
        )
    rest = dict(row.content)
    turns = rest.pop("messages")
    # The vote is on all that followed the last question, such as a tool call and the answer after it.
    asked = max((place for place, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    turns = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns[:asked]] + turns[asked:]
    dialogue = {"messages": turns} if thumb > 0 else {"prompt": turns[:-1], "completion": turns[-1:]}
    return replace(row, content=dialogue | {"label": thumb} | rest)


def is_desirable(content: dict[str, Any]) -> bool:
    return content["label"] > 0


def turns_of(content: dict[str, Any]) -> list[Message]:
    return content["messages"] if is_desirable(content) else content["prompt"] + content["completion"]


def _exchange(content: dict[str, Any]) -> Exchange:
    later_prompt, answer, _ = dialogue_exchange({"messages": turns_of(content)})
    return Exchange(later_prompt, *((answer, THUMBS_DOWN) if is_desirable(content) else (THUMBS_DOWN, answer)))


ROWS = RowFormat(
    columns=(*dialogues.COLUMNS, "label"),
    read=read,
    aliases=(*dialogues.ALIASES, *THUMBS),
    standardize=dialogues.standardize_text,
    exchange=_exchange,
)
