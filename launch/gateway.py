"""The one address of a served release line. It passes each request to the engine that holds the current release."""

import json
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import httpx
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from ..store.records import PromptDefaults
from .engine_quirks import Quirks, StopCutter, ollama_length_probe, says_too_long

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_LARGEST_REQUEST = 32 * 2**20
_ENGINE_STOPPED = "The engine stopped answering. It is being started again."
LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")


@dataclass
class Backend:
    """An engine that holds one release."""

    url: str
    model: str  # the engine's name for it
    release: str  # the name that clients see: NAME:RUN_ID
    defaults: PromptDefaults
    options: Mapping[str, Any] = field(default_factory=dict)  # what this engine needs to decode as evaluation did
    quirks: Quirks = field(default_factory=Quirks)
    stops: Sequence[str] = ()  # the model's own stop texts, if the engine would replace them with a client's
    open_requests: int = 0

    def request_for(self, body: dict[str, Any]) -> dict[str, Any]:
        """Fills in what the client left out, as training and evaluation had it."""
        given = {key: value for key, value in body.items() if value is not None}
        filled = {"temperature": 0, **self.options, **given, "model": self.model}
        if "max_completion_tokens" in filled:  # Ollama knows only the older name
            filled["max_tokens"] = filled.pop("max_completion_tokens")
        if stop := filled.pop("stop", None):  # on /v1/completions, llama-server reads only a list
            filled["stop"] = [*([stop] if isinstance(stop, str) else stop), *self.stops]
        if "messages" in given:
            turns = [_as_in_training(turn) for turn in given["messages"]]
            if self.defaults.system and turns[0]["role"] != "system":
                turns.insert(0, {"role": "system", "content": self.defaults.system})
            filled["messages"] = turns
            if tools := filled.pop("tools", self.defaults.tools):
                filled["tools"] = tools
        elif self.quirks.plain_model:
            filled["model"] = self.quirks.plain_model
        return filled


def _as_in_training(turn: dict[str, Any]) -> dict[str, Any]:
    """Each engine would put something of its own between the parts of a text."""
    parts = turn.get("content")
    if isinstance(parts, list) and all(part["type"] == "text" for part in parts):
        turn = turn | {"content": "".join(part["text"] for part in parts)}
    return turn | {"role": "system"} if turn["role"] == "developer" else turn


class Gateway:
    def __init__(self, name: str, api_key: str | None) -> None:
        self.backend: Backend | None = None
        self._name, self._api_key = name, api_key
        # A connection for each request: an engine may close an idle one just as it is used again.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx.AsyncClient(timeout=None, trust_env=False, limits=limits)
        routes = [Route(path, self._forward, methods=["POST"]) for path in (_CHAT, _COMPLETIONS)]
        routes += [Route("/v1/models", self._models), Route("/v1/models/{name:path}", self._model)]
        routes += [Route("/health", self._health)]
        # Without a key, a web page could reach us under a name of its own that resolves to loopback.
        hosts = ["*"] if api_key else [*LOOPBACK_NAMES, "[::1]"]
        self.app = Starlette(routes=routes, middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=hosts)])

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"}) if self.backend else _error(503, "No model is loaded.")

    async def _models(self, request: Request) -> Response:
        return self._refusal(request) or JSONResponse({"object": "list", "data": list(self._listed().values())})

    async def _model(self, request: Request) -> Response:
        if refusal := self._refusal(request):
            return refusal
        model = self._listed().get(request.path_params["name"])
        return JSONResponse(model) if model else _error(404, f"There is no such model. This server has {self._name}.")

    def _listed(self) -> dict[str, dict[str, Any]]:
        names = [self._name, *([self.backend.release] if self.backend else [])]
        return {name: {"id": name, "object": "model", "created": 0, "owned_by": "tuneyard"} for name in names}

    def _refusal(self, request: Request) -> Response | None:
        given = request.headers.get("authorization", "").encode()
        if self._api_key and not secrets.compare_digest(given, f"Bearer {self._api_key}".encode()):
            return _error(401, "The API key is wrong or missing.")
        return None

    async def _forward(self, request: Request) -> Response:
        if refusal := self._refusal(request):
            return refusal
        content = bytearray()
        try:
            async for part in request.stream():
                content += part
                if len(content) > _LARGEST_REQUEST:
                    return _error(413, f"A request may have at most {_LARGEST_REQUEST >> 20} MiB.")
            body = _checked(json.loads(content), is_chat=request.url.path == _CHAT)
        except ClientDisconnect:
            return _error(400, "The request was cut short.")
        except (ValueError, RecursionError) as error:
            return _error(400, f"The request is not valid: {error}.")
        if (backend := self.backend) is None:
            return _error(503, "The model is loading. Try again in a moment.")
        if unsupported := backend.quirks.refusal(body):
            return _error(400, unsupported)
        filled = backend.request_for(body)
        cutter = StopCutter(body["stop"]) if backend.quirks.keeps_stop_text and body.get("stop") else None
        async with AsyncExitStack() as held:
            backend.open_requests += 1
            held.callback(_one_less, backend)
            try:
                if backend.quirks.cuts_long_prompts and await self._is_too_long(backend, filled):
                    return _error(400, "The prompt is longer than the model's context. Shorten it.")
                sent = self._client.stream("POST", backend.url + request.url.path, json=filled)
                answer = await held.enter_async_context(sent)
                if answer.is_success and body.get("stream"):
                    until_the_end = held.pop_all()
                    lines = _events(answer, backend, cutter, until_the_end)
                    finish = BackgroundTask(until_the_end.aclose)
                    return StreamingResponse(lines, media_type="text/event-stream", background=finish)
                text = (await answer.aread()).decode(errors="replace")
            except httpx.TransportError:
                return _error(502, _ENGINE_STOPPED)
        if answer.is_error:
            return _error(answer.status_code, _engine_message(text)[:2000])
        return Response(_for_client(text, backend, cutter), media_type="application/json")

    async def _is_too_long(self, backend: Backend, request: dict[str, Any]) -> bool:
        path, probe = ollama_length_probe(request)
        answer = await self._client.post(backend.url + path, json=probe)
        return answer.is_error and says_too_long(answer.text)


def _checked(body: Any, is_chat: bool) -> dict[str, Any]:
    if not isinstance(body, dict):
        raise ValueError("it must be a JSON object")
    # Python reads NaN and half a surrogate pair, and neither can be passed on.
    json.dumps(body, allow_nan=False, ensure_ascii=False).encode()
    stop = body.get("stop") or []
    if not (isinstance(stop, str) or (isinstance(stop, list) and all(isinstance(text, str) for text in stop))):
        raise ValueError("stop must be text, or a list of texts")
    if not is_chat:
        return {key: value for key, value in body.items() if key != "messages"}
    if any(isinstance(body.get(key), int) and body[key] < 1 for key in ("max_tokens", "max_completion_tokens")):
        raise ValueError("an answer must be allowed at least one token")
    turns = body.get("messages")
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) and "role" in turn for turn in turns)):
        raise ValueError("messages must be a list of turns, each with a role")
    if not all(isinstance(turn.get("content"), str | list | None) for turn in turns):
        raise ValueError("a turn's content must be text, or a list of parts")
    for part in (part for turn in turns if isinstance(turn.get("content"), list) for part in turn["content"]):
        # An engine would open any address or local file that a client names.
        match part:
            case {"type": "text", "text": str()}:
                continue
            case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith("data:image/"):
                continue
        raise ValueError("a content part must be text, or an image in a data: URL")
    return body


async def _events(
    answer: httpx.Response, backend: Backend, cutter: StopCutter | None, held: AsyncExitStack
) -> AsyncIterator[bytes]:
    async with held:
        # Split as bytes: text would also be split at the Unicode line separators inside an answer.
        rest = b""
        try:
            async for received in answer.aiter_bytes():
                *lines, rest = (rest + received).split(b"\n")
                texts = (line.decode(errors="replace") for line in lines)
                events = (
                    f"data: {_for_client(text[6:], backend, cutter)}" if text.startswith("data: ") else text
                    for text in texts
                )
                yield "".join(f"{event}\n" for event in events).encode()
        except httpx.TransportError:
            # OpenAI's clients raise this event as an error. The empty line ends any event before it.
            yield b"\ndata: " + _error(502, _ENGINE_STOPPED).body + b"\n\n"


def _for_client(text: str, backend: Backend, cutter: StopCutter | None) -> str:
    """The engine's JSON, with the release in place of its own name for the model, and without stop text."""
    with suppress(ValueError):
        if "model" in (answer := json.loads(text)):
            if cutter and answer.get("choices"):
                cutter.cut(answer["choices"][0])
            return json.dumps(answer | {"model": backend.release})
    return text


def _engine_message(text: str) -> str:
    """An OpenAI client shows `message`, which must not be the engine's whole JSON."""
    with suppress(ValueError):
        match json.loads(text):
            case {"error": {"message": str(message)}} | {"error": str(message)} | {"detail": str(message)}:
                return message
    return text


def _one_less(backend: Backend) -> None:
    backend.open_requests -= 1


def _error(status: int, message: str) -> Response:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return JSONResponse({"error": {"message": message, "type": kind, "param": None, "code": None}}, status)
