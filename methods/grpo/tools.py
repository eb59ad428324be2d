"""The user's Python tools: their schemas, the calls in an answer, and the tokens of their results."""

import json
from typing import Any

from transformers.utils import get_json_schema

from ...data.chat.messages import Message
from ...data.chat.parsing import parse_without_parser
from ...data.chat.template import ChatTemplate
from ...data.chat.tokens import decode, token_ids
from ...errors import BadRow, UserError
from ...evaluation.user_calls import TimedOut, call_in_time
from ...recipes.grpo import GRPOSettings
from ...recipes.user_code import import_object

_KEY = "grpo.tools"
_RESULT = "Probe7Result"


class Toolbox:
    def __init__(self, settings: GRPOSettings, template: ChatTemplate, tokenizer: Any) -> None:
        self._template, self._tokenizer, self._seconds = template, tokenizer, settings.timeout
        functions = {reference: import_object(reference, _KEY) for reference in settings.tools}
        self.schemas = [_schema(reference, function) for reference, function in functions.items()]
        self._functions = dict(zip((one["function"]["name"] for one in self.schemas), functions.values(), strict=True))
        if self.schemas:
            # A template that cannot show a result is found before training.
            try:
                self.result_ids([{"role": "tool", "name": next(iter(self._functions)), "content": "1"}], {})
            except (BadRow, UserError, ValueError) as error:
                raise UserError(
                    f"{_KEY}: the chat template cannot write a tool call and its result. Set data.chat_template to "
                    "chatml, or to a Jinja file that can."
                ) from error

    def added_to(self, content: dict[str, Any]) -> dict[str, Any]:
        """The row with our schemas beside its own. Where both have a name, the row's schema stays."""
        own = content.get("tools") or []
        names = {tool["function"]["name"] for tool in own}
        more = [schema for schema in self.schemas if schema["function"]["name"] not in names]
        return content | {"tools": own + more} if more else content

    def parse(self, prompt: str, text: str, content: dict[str, Any]) -> Message:
        tools = self.added_to(content).get("tools")
        if turn := self._template.parse(prompt, text, tools):
            return turn
        return parse_without_parser(text) if tools else {"role": "assistant", "content": text}

    def call(self, function: dict[str, Any]) -> tuple[Message, bool]:
        """A tool's turn, and whether the call worked. As in TRL, the model reads an error as the result."""
        name, worked = function["name"], False
        try:
            if name not in self._functions:
                raise ValueError(f"Tool {name} not found.")
            result, worked = call_in_time(self._seconds, self._functions[name], **function["arguments"]), True
        except TimedOut:
            result = {"error": f"No result after {self._seconds:g} seconds."}
        except (Exception, SystemExit) as error:
            result = {"error": str(error)}
        # Half a character, as a tool may echo from the model's JSON, cannot be tokenised.
        return {"role": "tool", "name": name, "content": str(result).encode(errors="replace").decode()}, worked

    def result_ids(self, results: list[Message], content: dict[str, Any]) -> list[int]:
        """What the template writes after the token that ends a call, up to the model's next turn.

        The earlier turns keep the tokens that were sampled, so only this end of a short dialogue is rendered.
        """
        marked = self._after_calls([result | {"content": _RESULT} for result in results], content)
        before = marked[: marked.index(_RESULT)]
        # OLMo 3 ends only a dialogue's last turn with its stop token, and the others with another.
        between_turns = token_ids(self._tokenizer, self._template.endings.next_question)[:1]
        stops = [stop for stop in self._template.stop_tokens if stop in before]
        start = max(before.rindex(stop) + len(stop) for stop in stops or [decode(self._tokenizer, between_turns)])
        return token_ids(self._tokenizer, self._after_calls(results, content)[start:])

    def _after_calls(self, results: list[Message], content: dict[str, Any]) -> str:
        ids = [f"call{number:05}" for number in range(len(results))]  # Mistral asks for nine characters
        calls: list[dict[str, Any]] = [
            {"id": id_, "type": "function", "function": {"name": self._known(result["name"]), "arguments": {}}}
            for id_, result in zip(ids, results, strict=True)
        ]
        turns: list[Message] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": calls, "weight": 0},
            *(
                result | {"tool_call_id": call["id"], "name": call["function"]["name"]}
                for call, result in zip(calls, results, strict=True)
            ),
        ]
        return self._template.prompt(self._template.dialogue(turns, self.added_to(content)))[0]

    def _known(self, name: str) -> str:
        """Some templates print the name before the result, and an invented one may hold anything."""
        return name if name in self._functions else "unknown"


def _schema(reference: str, function: Any) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(get_json_schema(function)))
    except Exception as error:  # transformers raises kinds of its own, and whatever `typing` does
        raise UserError(
            f"{_KEY}: {reference} cannot be described to the model ({str(error).rstrip('.')}). Give the function type "
            "hints, and a docstring with an Args: section."
        ) from None
