"""Reads a preference pair in any common shape, as a prompt and the two ways in which it goes on."""

import os
import re
from itertools import takewhile

from ...data.chat import dialogues
from ...data.chat.dialogues import CHOSEN, REJECTED
from ...data.chat.exchanges import pair_exchange
from ...data.chat.messages import Message, is_trained, read_messages
from ...data.chat.thumbs import has_thumb
from ...data.columns import Columns, is_empty
from ...data.rows import Row, RowFormat
from ...errors import BadRow, OtherMethodRow, UnusableRow
from ...recipes.chat import ChatDataSettings

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_MAPPING = "data.columns: {prompt: question, chosen: better, rejected: worse}"


def read(columns: Columns, data: ChatDataSettings) -> list[Row]:
    standardize(columns)
    chosen, rejected = columns.find(*CHOSEN), columns.find(*REJECTED)
    if not chosen and not rejected:
        if has_thumb(columns):
            raise OtherMethodRow("unknown shape", "it has one answer with a thumbs up or down, and is no pair", "kto")
        raise BadRow(
            "unknown shape", f"its columns ({columns.listing}) are no preference pair. Name them, as in {_MAPPING}"
        )
    names = (chosen or "chosen", rejected or "rejected")
    prompt = given_prompt(columns)
    sides = [_side(columns, name) for name in names]
    texts = all(len(side) == 1 and side[0]["role"] == "assistant" for side in sides)
    if dialogues.has_image(columns, [*prompt, *sides[0], *sides[1]]):
        raise BadRow("not text", "it holds an image or other media, which a text model cannot see. Remove the row")
    if sides[0] == sides[1]:
        raise UnusableRow("identical answers", f"{' and '.join(map(columns.label, names))} are the same")
    if texts and not prompt:
        return [_plain_texts(sides[0][0]["content"], sides[1][0]["content"], columns, names)]
    return [_dialogues(prompt, sides, columns, data)]


def standardize(columns: Columns) -> None:
    dialogues.standardize(columns)
    if columns.find(*CHOSEN) or is_empty(columns.get(columns.find(*REJECTED))):
        return
    # ms-swift names only the rejected answer. The chosen one is the dialogue's own.
    name = columns.find(*dialogues.MESSAGES)
    turns = dialogues.read_turns(columns, name) if name and not is_empty(columns.get(name)) else []
    if name and turns and turns[-1]["role"] == "assistant":
        asked = max((number for number, turn in enumerate(turns, 1) if turn["role"] == "user"), default=0)
        columns.remove(name)
        columns.put("messages", turns[:asked])
        columns.put("chosen", turns[asked:])
    elif (answer := columns.find(*dialogues.ANSWER)) and not is_empty(value := columns.get(answer)):
        columns.remove(answer)
        columns.put("chosen", value)


def given_prompt(columns: Columns) -> list[Message]:
    """The turns in a column of their own. There are none where the two answers carry their prompt."""
    filled = [
        name
        for name in (columns.find(*dialogues.PROMPT), columns.find(*dialogues.MESSAGES))
        if name and (name in columns.mapping or not is_empty(columns.get(name)))
    ]
    name = min(filled, key=lambda name: (name not in columns.mapping, name not in dialogues.MESSAGES), default=None)
    if name in dialogues.MESSAGES:
        messages = dialogues.read_turns(columns, name)
        dialogues.use_repeated_prompt(columns, messages)
        return messages
    if name and (turns := _transcript(columns.get(name), columns.label(name), open_ended=True)):
        columns.use(name)
        return turns
    return dialogues.read_prompt(columns) if name else []


def _side(columns: Columns, name: str) -> list[Message]:
    return _transcript(columns.value(name), columns.label(name)) or dialogues.read_answer(columns, name)


def _transcript(value: object, label: str, open_ended: bool = False) -> list[Message]:
    """The turns of a text in the style "Human: … Assistant: …". An `open_ended` one stops where the answer begins."""
    before, *parts = _SPEAKER.split(value) if isinstance(value, str) else [""]
    if before or len(parts) < 4 or (open_ended and (parts[-2], parts[-1].strip()) != ("Assistant", "")):
        return []
    turns = [{"role": role, "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]
    return read_messages(turns[:-1] if open_ended else turns, label)


def _dialogues(given: list[Message], sides: list[list[Message]], columns: Columns, data: ChatDataSettings) -> Row:
    given = _as_context(given)
    warning = None
    # Some data sets keep an answer at the end of the dialogue too.
    if side := next((side for side in sides if given[-len(side) :] == _as_context(side)), None):
        given = given[: -len(side)] or given
    elif len(given) > 1 and {given[-1]["role"], *(side[0]["role"] for side in sides)} == {"assistant"}:
        given = given[:-1]
        columns.notes.warn("Some prompts end on an answer of their own. It is left out.")
    chosen, rejected = (dialogues.with_system(_joined(given, side), columns, data.system_prompt) for side in sides)
    same = takewhile(lambda turns: turns[0] == turns[1], zip(_as_context(chosen), _as_context(rejected), strict=False))
    prompt = [turn for turn, _ in same]
    chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    if not chosen and not rejected:
        raise UnusableRow("identical answers", "its two dialogues are the same")
    if any(side and side[0]["role"] != "assistant" for side in (chosen, rejected)):
        raise BadRow("different prompts", "its two dialogues part before an answer. Give both the same prompt")
    if not all(side and is_trained(side[0]) for side in (chosen, rejected)):
        raise BadRow("no answer", "one of its dialogues has no answer after the turns that they share. Add it")
    if all(turn["role"] == "system" for turn in prompt):
        raise BadRow("no prompt", f"its answers follow no prompt. Add one, or name its column, as in {_MAPPING}")
    kept = {"", *(turn["content"].strip() for turn in (*prompt, *chosen, *rejected))}
    if any(turn["content"].strip() not in kept for turn in given):
        warning = "Some pairs are whole dialogues whose prompt column says something else. That column is not used."
    if not (is_trained(chosen[-1]) and is_trained(rejected[-1])):
        columns.notes.warn("Some dialogues go on after their last answer. They are compared up to that answer.")
    content = {"prompt": prompt, "chosen": _up_to_last_answer(chosen), "rejected": _up_to_last_answer(rejected)}
    return Row(content | dialogues.tools_of(columns), dialogues.first_user_turn(prompt), warning)


def _joined(prompt: list[Message], side: list[Message]) -> list[Message]:
    """A side is the answer alone, the dialogue's next turns, or the whole dialogue with the prompt repeated."""
    if not prompt or side[0]["role"] == "system":
        return side
    repeats = prompt[-1]["role"] == "user" or dialogues.first_user_turn(prompt) == dialogues.first_user_turn(side)
    if side[0]["role"] == "user" and repeats:
        return [turn for turn in prompt[:1] if turn["role"] == "system"] + side
    return prompt + side


def _as_context(turns: list[Message]) -> list[Message]:
    return [{key: value for key, value in turn.items() if key != "weight"} for turn in turns]


def _up_to_last_answer(turns: list[Message]) -> list[Message]:
    return turns[: max(index for index, turn in enumerate(turns) if is_trained(turn)) + 1]


def _plain_texts(chosen: str, rejected: str, columns: Columns, names: tuple[str, str]) -> Row:
    """Two texts whose prompt is the whole words that they begin with."""
    if empty := columns.find("prompt", "messages"):
        columns.value(empty)
    common = os.path.commonprefix([chosen + " ", rejected + " "])  # noqa: RUF071 (these are not paths)
    # Scripts without spaces part at any character.
    words = re.match(r"(?s).*(\S(?=\s)|[\u0e00-\u0eff\u3000-\u9fff])", common)
    if words is None:
        raise BadRow(
            "no prompt",
            f"it has no prompt column ({columns.listing}), and its answers share no beginning. "
            f"Name the prompt's column, as in {_MAPPING}",
        )
    prompt, others = words[0], columns.others(*names)
    warning = (
        "Some pairs have no prompt, so they are trained as plain text after the words that both begin with, "
        "without a chat template or a system prompt."
    )
    if others:
        columns.use(others[0])
        warning += f" If that is wrong, name the prompt's column, as in data.columns: {{prompt: {others[0][:60]}}}."
    content = {"prompt": prompt, "chosen": chosen[len(prompt) :], "rejected": rejected[len(prompt) :]}
    return Row(content, prompt.strip(), warning, guessed=bool(others))


ROWS = RowFormat(
    columns=("prompt", "chosen", "rejected", "messages", "input", "system", "tools", "history"),
    read=read,
    aliases=(
        *(*CHOSEN, *REJECTED, *dialogues.MESSAGES, *dialogues.PROMPT),
        *(*dialogues.CONTEXT, *dialogues.SYSTEM, *dialogues.TOOLS, "contents", "inputs"),
    ),
    standardize=standardize,
    exchange=pair_exchange,
)
