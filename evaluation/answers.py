"""Gives a row's answer as metrics see it: parsed, and without its reasoning."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..data.chat.classes import answer_of, without_reasoning
from ..data.chat.messages import Message, text_of
from ..store.records import FullPrompt, RowScore
from ..store.samples import SampleRow

MALFORMED_CALL = "malformed_call"  # the key that marks a parsed answer which starts a call and holds none

Answered = tuple[RowScore, dict[str, Any]]  # an answer, and the content of its row

# How chat templates open a call. An endpoint passes these on as text when its own parser fails.
_CALL_MARK = re.compile(
    r"<[^<>\s]{0,20}(tool.?call|function.?call|invoke.?tool|python_tag|start_action|function=|DSML)"
    r"|\[TOOL_CALLS\]|\bto=functions\.",
    re.IGNORECASE,
)
_CALL_AS_JSON = re.compile(r"""\{\s*["']name["']\s*:[^,{}]*,\s*["'](arguments|parameters|args)["']""")


def question_of(content: dict[str, Any]) -> list[Message] | None:
    """The turns that a model is asked to answer. None for a row that is no dialogue."""
    if "messages" in content:
        return content["messages"][:-1]
    return content["prompt"] if isinstance(content.get("prompt"), list) else None


def answered_row(index: int, row: SampleRow, message: Message, stopped: bool) -> RowScore:
    """The score of a dialogue that an endpoint has answered. It has no loss."""
    answer, reference = plain_message(message), plain_message(answer_of(row.content) or {})
    return RowScore(
        index=index,
        group=row.group,
        values={"stop_rate": float(stopped)},
        prompt=prompt_text(question_of(row.content) or []),
        answer=_as_text(answer),
        reference=_as_text(reference),
        answer_message=answer if "tool_calls" in answer else None,
        reference_message=reference if "tool_calls" in reference else None,
    )


def plain_message(message: Message) -> Message:
    """Its text and its calls. Arguments that are no JSON object make the whole turn text, as in a template's parser."""
    text = without_reasoning(text_of(message)) if message.get("content") else ""
    functions = [_function(call["function"]) for call in message.get("tool_calls") or ()]
    if not all(isinstance(function["arguments"], dict) for function in functions):
        text, functions = text + "".join(json.dumps(one, ensure_ascii=False) for one in functions), []
    calls = [{"type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})


def _function(function: dict[str, Any]) -> dict[str, Any]:
    arguments: Any = function.get("arguments") or {}
    with suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(arguments)
    return {"name": function["name"], "arguments": arguments}


def final_messages(score: RowScore) -> tuple[Message, Message]:
    """The answer and the reference, as chat messages."""
    answer, reference = (
        message or {"role": "assistant", "content": without_reasoning(text or "")}
        for message, text in ((score.answer_message, score.answer), (score.reference_message, score.reference))
    )
    return answer, reference


def has_malformed_call(score: RowScore, content: dict[str, Any]) -> bool:
    """Whether the answer starts a tool call that could not be parsed."""
    answer, reference = final_messages(score)
    if "tool_calls" in answer:
        return False
    # A reference that is text may itself speak of calls.
    may_call = "tool_calls" in reference or (content.get("tools") and not _starts_call(score.reference, reference))
    return bool(may_call) and _starts_call(score.answer, answer)


def _starts_call(written: str | None, parsed: Message) -> bool:
    return bool(_CALL_MARK.search(without_reasoning(written or "")) or _CALL_AS_JSON.search(parsed["content"]))


def final_texts(score: RowScore) -> tuple[str, str]:
    """The answer and the reference without reasoning or a template's wrapper. Tool calls are JSON."""
    answer, reference = map(_as_text, final_messages(score))
    return answer, reference


def _as_text(message: Message) -> str:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if not calls:
        return message["content"]
    value = calls[0] if len(calls) == 1 else calls
    text = message["content"].strip()
    return json.dumps({"content": text, "tool_calls": calls} if text else value, ensure_ascii=False)


def full_prompt(content: dict[str, Any]) -> FullPrompt | None:
    """None for a row that is no dialogue."""
    if not (messages := question_of(content)):
        return None
    # A system turn that comes later keeps its place.
    system, turns = (text_of(messages[0]), messages[1:]) if messages[0]["role"] == "system" else ("", messages)
    return FullPrompt(
        system=system,
        tools=json.dumps(content["tools"], ensure_ascii=False) if content.get("tools") else "",
        prompt=_turns_as_text(list(map(with_calls_as_text, turns))),
    )


def with_calls_as_text(turn: Message) -> Message:
    return turn | {"content": _as_text(plain_message(turn))} if turn.get("tool_calls") else turn


def prompt_text(messages: Sequence[Message]) -> str:
    """The turns before an answer, for the report. The system turn is the same in most rows and is left out."""
    return _turns_as_text([message for message in messages if message["role"] != "system"] or messages)


def _turns_as_text(turns: Sequence[Message]) -> str:
    if len(turns) == 1:
        return text_of(turns[0])
    return "\n".join(f"{message['role']}: {text_of(message)}" for message in turns)
