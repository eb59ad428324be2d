"""Where an engine departs from OpenAI's API, and what the gateway needs to make up for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# The values with which a field asks for nothing special.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("auto",),
}


@dataclass(frozen=True)
class Quirks:
    ignored: tuple[str, ...] = ()  # the fields that it accepts and does not act on
    ignored_without_chat: tuple[str, ...] = ()  # further ones, on /v1/completions
    ignores_named_tool: bool = False  # it takes a tool_choice that names a function for "auto"
    runs_gguf: bool = False  # such an engine sees no images, and answers a max_tokens of 0 with text
    keeps_stop_text: bool = False
    cuts_long_prompts: bool = False
    plain_model: str | None = None  # for /v1/completions, where the usual model would apply its chat template

    def refusal(self, body: Mapping[str, Any]) -> str | None:
        ignored = self.ignored + (() if "messages" in body else self.ignored_without_chat)
        asked = [key for key in ignored if body.get(key) not in (None, *_NEUTRAL[key])]
        if self.ignores_named_tool and isinstance(body.get("tool_choice"), dict):
            asked.append("a tool_choice that names a function")
        if self.runs_gguf and any(map(_has_image, body.get("messages", ()))):
            asked.append("images")
        if self.runs_gguf and body.get("max_tokens") == 0:
            asked.append("a max_tokens of 0")
        if not asked:
            return None
        return f"This server's engine does not support {', '.join(asked)}. Leave that out, or use another --engine."


TRANSFORMERS = Quirks(
    ignored=("n", "best_of", "echo", "logprobs", "presence_penalty", "response_format", "tool_choice"),
    ignored_without_chat=("suffix",),  # it only appends it to the answer
    keeps_stop_text=True,
)
LLAMA_CPP = Quirks(ignored_without_chat=("best_of", "echo", "suffix"), ignores_named_tool=True, runs_gguf=True)
OLLAMA = Quirks(
    ignored=("n", "best_of", "echo", "logit_bias", "tool_choice"),
    ignored_without_chat=("logprobs",),
    runs_gguf=True,
    cuts_long_prompts=True,
    plain_model="plain",
)


class StopCutter:
    """Ends one answer before its first stop text. In a stream, text that may begin one waits for the next chunk."""

    def __init__(self, stop: str | list[str] | None) -> None:
        self._stops = [text for text in ([stop] if isinstance(stop, str) else stop or []) if text]
        self._held, self._has_stopped = "", False

    def cut(self, choice: dict[str, Any]) -> None:
        holder = choice.get("message", choice.get("delta", choice))
        key = "text" if holder is choice else "content"
        given = holder.get(key) or ""
        text = "" if self._has_stopped else self._held + given
        end, self._held = len(text), ""
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            end, self._has_stopped = min(found), True
        elif not choice.get("finish_reason"):
            end = next((at for at in range(end) if any(stop.startswith(text[at:]) for stop in self._stops)), end)
            self._held = text[end:]
        if text[:end] != given:
            holder[key] = text[:end]


def ollama_length_probe(request: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """A route and a body to which Ollama answers 400 if the prompt is too long. Its OpenAI routes would cut it."""
    probe = {"model": request["model"], "stream": False, "truncate": False, "options": {"num_predict": 1}}
    if "messages" not in request:
        return "/api/generate", probe | {"prompt": request.get("prompt")}
    turns = [{"role": turn["role"], "content": turn.get("content") or ""} for turn in request["messages"]]
    return "/api/chat", probe | {"messages": turns}


def says_too_long(ollamas_error: str) -> bool:
    """Newer versions pass on llama-server's words."""
    return "context length" in ollamas_error or "context size" in ollamas_error


def _has_image(turn: Mapping[str, Any]) -> bool:
    return isinstance(turn.get("content"), list) and any(part["type"] == "image_url" for part in turn["content"])
