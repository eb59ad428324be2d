"""Reads a GRPO row: a prompt, a reference answer if there is one, and the other columns for the rewards.

A row with a reference has SFT's shape, `messages`. One without has its turns under `prompt`.
"""

from typing import Any

from ...data.chat import dialogues
from ...data.chat.dialects.hub import refuse_transcript
from ...data.chat.exchanges import dialogue_exchange
from ...data.chat.flags import refuse_rejected
from ...data.chat.messages import Message, is_trained, text_of
from ...data.columns import Columns, folded, is_empty, plain_text
from ...data.rows import Exchange, Row, RowFormat
from ...errors import BadRow
from ...evaluation.metrics import COLUMNS
from ...recipes.chat import ChatDataSettings

_REFERENCE = (*dialogues.ANSWER, "reference", "solution", "ground_truth")
# The content holds these already, and they may be long.
_NOT_REPEATED = {*dialogues.MESSAGES, *dialogues.TOOLS, *dialogues.SYSTEM, "prompt", "chat_template_kwargs"}


def read(columns: Columns, data: ChatDataSettings) -> list[Row]:
    given = dict(columns.fields)
    refuse_transcript(columns)
    dialogues.standardize(columns)
    turns = _dialogue(columns)
    dialogues.require_text(columns, turns)
    group, has_turns = dialogues.first_user_turn(turns), _has_turns(columns)
    turns = dialogues.with_system(turns, columns, data.system_prompt)
    # A dialogue that goes on after its last answer asks what it ends with.
    has_reference = len(turns) > 1 and is_trained(turns[-1])
    if not has_reference and (not turns or turns[-1]["role"] in ("system", "assistant")):
        raise BadRow("no prompt", "it does not end with a question. Add a user's turn, or name it in data.columns")
    if has_reference:
        refuse_rejected(columns, text_of(turns[-1]))
    content = {"messages" if has_reference else "prompt": turns} | dialogues.tools_of(columns)
    guessed = not has_reference and not has_turns and bool(columns.unused())
    others = {key: value for key, value in given.items() if value is not None and folded(key) not in _NOT_REPEATED}
    if not has_turns:
        others["prompt"] = text_of(turns[-2 if has_reference else -1])
    columns.use(*columns.fields)
    return [Row(content | ({COLUMNS: others} if others else {}), group, guessed=guessed)]


def _dialogue(columns: Columns) -> list[Message]:
    answer = columns.find(*_REFERENCE)
    is_answered = answer is not None and not is_empty(columns.get(answer))
    if answer in columns.mapping and answer and columns.get(answer) is None and not _has_column(columns, answer):
        columns.value(answer)  # says that the column is missing
    name = columns.find(*dialogues.MESSAGES)
    if name and "prompt" not in columns.mapping and not is_empty(columns.get(name)):
        if (turns := dialogues.read_dialogue(columns) if answer in dialogues.ANSWER and is_answered else None) is None:
            turns = dialogues.read_turns(columns, name)
    elif columns.find(*dialogues.PROMPT):
        turns = (is_answered and answer in dialogues.ANSWER and dialogues.read_dialogue(columns)) or None
        turns = turns or dialogues.read_prompt(columns)
    elif columns.find("problem", "text"):
        turns = [{"role": "user", "content": plain_text(columns, columns.find("problem", "text") or "text")}]
    else:
        raise BadRow(
            "unknown shape",
            f"its columns ({columns.listing}) hold no prompt. Say which is which, "
            "as in data.columns: {prompt: question, completion: answer}",
        )
    if answer and is_answered and turns and turns[-1]["role"] != "assistant":
        return turns + dialogues.read_answer(columns, answer)
    return turns


def _has_column(columns: Columns, name: str) -> bool:
    return folded(columns.mapping[name]) in map(folded, columns.fields)


def _has_turns(columns: Columns) -> bool:
    """Whether the file gave the prompt as a list of turns, which decides the form that TRL's rewards expect."""
    name = columns.find(*dialogues.MESSAGES)
    return bool(name and columns.is_used(name)) or isinstance(columns.get(columns.find(*dialogues.PROMPT)), list)


def _exchange(content: dict[str, Any]) -> Exchange:
    return dialogue_exchange({"messages": content.get("messages") or content["prompt"]})


ROWS = RowFormat(
    columns=dialogues.COLUMNS,
    read=read,
    aliases=(*dialogues.ALIASES, *_REFERENCE, "problem", "text"),
    standardize=dialogues.standardize_text,
    exchange=_exchange,
)
