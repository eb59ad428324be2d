"""Asks the real engines how they read a prompt, what they predict, and what they answer."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import TransientError, TuneyardError, UserError
from ..evaluation.export_checks import Reading
from ..integrations.chat_endpoint import ChatClient, ChatRequest, Endpoint, Reply
from ..store.exports import Expected, GGUFFolder, Prompt
from .engines import Server, llama_server, ollama_import, ollama_server

logger = logging.getLogger(__name__)

_MODEL = "model"
_LISTED_TOKENS = 50
_PROMPTS_TOKENISED_BY_OLLAMA = 6
# transformers penalises every earlier token. Only older versions of llama.cpp take -1 for that.
_WHOLE_TEXT = 2**17
# With one slot, an answer does not depend on what else is in the batch.
_ONE_AT_A_TIME = ("--parallel", "1", "--cache-ram", "0")


def llama_server_options(repetition_penalty: float) -> dict[str, Any]:
    """Beside a temperature of 0, what a request needs to be answered as in evaluation."""
    return {"repeat_penalty": repetition_penalty, "repeat_last_n": _WHOLE_TEXT}


@dataclass(frozen=True)
class _Trial:
    server: Server
    chat: ChatClient
    expected: Expected

    def request(self, prompt: Prompt) -> ChatRequest:
        return ChatRequest(prompt.messages or [], prompt.tools, self.expected.max_new_tokens)

    def answers(self, prompts: Sequence[Prompt]) -> list[Reply]:
        """A request that fails counts as an empty answer: llama-server fails on text that it cannot parse."""
        replies = []
        for prompt in prompts:
            try:
                replies.append(self.chat.ask(self.request(prompt)))
            except (TransientError, UserError) as error:
                if not self.server.is_running():
                    raise TransientError(f"{self.server.name} ended while it answered the test rows.") from None
                logger.warning("%s gave no answer to a test row: %s", self.server.name, error)
                replies.append(Reply(message={"role": "assistant", "content": ""}, stopped=False))
        return replies


class LlamaServerTrial(_Trial):
    def request(self, prompt: Prompt) -> ChatRequest:
        arguments = {"chat_template_kwargs": prompt.arguments} if prompt.arguments else {}
        options = llama_server_options(self.expected.repetition_penalty) | arguments
        return replace(super().request(prompt), options=options)

    def reading(self, prompt: Prompt) -> Reading:
        text = prompt.text
        if prompt.messages:
            text = self.server.post("/apply-template", self.chat.body(self.request(prompt)))["prompt"]
        ids = self.server.post("/tokenize", {"content": text, "add_special": True})["tokens"]
        return Reading(prompt, text, same_tokens=ids == prompt.ids)


class OllamaTrial(_Trial):
    def request(self, prompt: Prompt) -> ChatRequest:
        """Without the training system prompt, which the Modelfile must supply."""
        usual, messages = {"role": "system", "content": self.expected.system}, prompt.messages or []
        return replace(super().request(prompt), messages=messages[1:] if messages[:1] == [usual] else messages)

    def reading(self, prompt: Prompt) -> Reading:
        text, asked = prompt.text, {"model": _MODEL, "stream": False, "options": {"num_predict": 1}}
        if prompt.messages:
            messages = self.chat.body(self.request(prompt))["messages"]
            rendered = self.server.post("/api/chat", asked | {"messages": messages, "_debug_render_only": True})
            text = rendered.get("_debug_info", {}).get("rendered_template")
            if text is None:
                raise TuneyardError("this version of Ollama cannot show a rendered prompt. Update it.")
        same_text = text == prompt.text.removeprefix(self.expected.bos or "")
        if not same_text or prompt not in self.expected.prompts[:_PROMPTS_TOKENISED_BY_OLLAMA]:
            return Reading(prompt, text, same_tokens=same_text)
        # Only generating gives its tokens: without BOS, and with an answer that may merge with the last of them.
        found = self.server.post("/api/generate", asked | {"prompt": text, "template": "{{ .Prompt }}"})
        ids = prompt.ids[bool(self.expected.bos) : -1]
        same = found.get("context", [])[: len(ids)] == ids and found.get("prompt_eval_count") == len(prompt.ids)
        return Reading(prompt, text, same_tokens=same)


@contextmanager
def llama_server_trial(gguf: GGUFFolder, expected: Expected, log: Path) -> Iterator[LlamaServerTrial]:
    with llama_server(gguf.file, log, expected.context + 1, _ONE_AT_A_TIME) as server, _client(server) as chat:
        yield LlamaServerTrial(server, chat, expected)


@contextmanager
def ollama_trial(gguf: GGUFFolder, expected: Expected, home: Path, log: Path) -> Iterator[OllamaTrial]:
    with ollama_server(home, log) as server, _client(server) as chat:
        ollama_import(server, _MODEL, gguf.modelfile, log)
        yield OllamaTrial(server, chat, expected)


def next_tokens(file: Path, expected: Expected, log: Path) -> list[dict[int, float]]:
    """For each of `expected.next_tokens`, the log-probabilities of the file's likeliest tokens."""
    # They are taken before the bias. Without it, a token that is half a character would come with none.
    asked = {"n_predict": 1, "n_probs": _LISTED_TOKENS, "temperature": 0, "logit_bias": [["a", 1000]]}
    context = max(len(place.ids) for place in expected.next_tokens) + 8
    with llama_server(file, log, context, (*_ONE_AT_A_TIME, "--no-jinja", "--chat-template", "chatml")) as server:
        found = [server.post("/completion", asked | {"prompt": place.ids}) for place in expected.next_tokens]
    return [
        {one["id"]: one["logprob"] for one in each["completion_probabilities"][0]["top_logprobs"]} for each in found
    ]


def _client(server: Server) -> ChatClient:
    return ChatClient(Endpoint(base_url=f"{server.url}/v1", model=_MODEL), timeout=1800, attempts=1)
