"""A client for any OpenAI-compatible chat endpoint: concurrent, retried, and careful with keys."""

from __future__ import annotations

import json
import logging
import os
import random
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from multiprocessing.pool import ThreadPool
from typing import TYPE_CHECKING, Any, Self

from ..errors import TransientError, UserError
from ..store.records import Record

# Every heavy step imports this module for `Endpoint`, also on a host that has only the model libraries.
if TYPE_CHECKING:
    import httpx
    from tenacity import RetryCallState

logger = logging.getLogger(__name__)

ATTEMPTS = 6
FIRST_WAIT = 1.0  # seconds; each further wait is twice as long
_LONGEST_WAIT = 120.0
_NAMED = re.compile(r"(.*?)@?(https?://.*)", re.IGNORECASE | re.DOTALL)
# A host with a port, or with a path that ends in a version. No revision of a Hub id looks like that.
_WITHOUT_SCHEME = re.compile(
    r"(.+@)?([\w.-]+|\[[\da-f:]+\]):\d+(/.*)?|.+@(localhost|[\d.]{7,}|[\w.-]+\.[a-z]{2,})(/[\w.-]+)*/v\d\w*(/.*)?",
    re.IGNORECASE,
)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_OPENAI = "https://api.openai.com/v1"
# Values of finish_reason: the server failed part of the way, or it cut the answer short.
_FAILED = re.compile("error|abort|cancel|insufficient_system_resource", re.IGNORECASE)
_CUT = ("length", "model_length", "max_tokens", "content_filter")


class Endpoint(Record):
    """A model behind a URL. It holds no key, so it may be stored and shown."""

    base_url: str
    model: str

    @classmethod
    def at(cls, base_url: str, model: str, what: str = "The endpoint") -> Self:
        """`what` is the key or argument to blame. No message repeats the URL, which may hold a key."""
        import httpx

        try:
            url = httpx.URL(base_url.strip())
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise UserError(f"{what} is not a web address. Write it like http://localhost:8000/v1.")
        if url.userinfo or url.query or url.fragment:
            raise UserError(
                f"{what} has a password, a ? or a # in its URL. Leave that out, and put the key in "
                f"{_key_variable(url.host)}."
            )
        return cls(base_url=str(url).rstrip("/").removesuffix("/chat/completions"), model=model)

    @classmethod
    def named_by(cls, argument: str) -> Self | None:
        """From NAME@URL. None for an argument without a web address."""
        if not (match := _NAMED.fullmatch(argument)):
            if "://" not in argument and _WITHOUT_SCHEME.fullmatch(argument) and not os.path.exists(argument):  # noqa: PTH110 (may be too long)
                raise UserError(
                    "An endpoint's address needs http:// or https://. Write NAME@URL, like "
                    "qwen3@http://localhost:8000/v1."
                )
            return None
        if not match[1]:
            raise UserError("An endpoint needs its model's name. Write NAME@URL, like qwen3@http://localhost:8000/v1.")
        return cls.at(match[2], match[1])

    def __str__(self) -> str:
        return f"{self.model}@{self.base_url}"

    @property
    def identity(self) -> str:
        """Names its cached replies."""
        return str(self)

    @property
    def key_variable(self) -> str:
        """The environment variable whose key goes to this host, and to no other."""
        import httpx

        return _key_variable(httpx.URL(self.base_url).host)

    def key_from_environment(self) -> str | None:
        """OPENAI_API_KEY goes only where OpenAI's own client would send it."""
        import httpx

        ours = httpx.URL(self.base_url)
        names = [self.key_variable]
        with suppress(httpx.InvalidURL):
            theirs = httpx.URL(os.environ.get("OPENAI_BASE_URL") or _OPENAI)
            if (ours.scheme, ours.host, ours.port) == (theirs.scheme, theirs.host, theirs.port):
                names.append("OPENAI_API_KEY")
        return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def _key_variable(host: str) -> str:
    # A hyphen and a dot stay apart, or two hosts could share a variable.
    return "TUNEYARD_KEY_" + re.sub("[^A-Z0-9_]", "_", host.upper().replace("-", "__"))


@dataclass(frozen=True)
class ChatRequest:
    messages: Sequence[Mapping[str, Any]]  # as data/chat reads them; an image is a URL or a data URL
    tools: Sequence[Mapping[str, Any]] | None = None
    max_tokens: int = 256
    options: Mapping[str, Any] = field(default_factory=dict)  # further keys of the request's body


class Reply(Record):
    # An assistant's turn as data/chat reads one. A call whose arguments are no JSON object is left in its content.
    message: dict[str, Any]
    stopped: bool  # whether the model ended the answer itself


class Rejected(UserError):
    """The endpoint will not answer this one request, which may be too long. It may answer others."""


class _Busy(TransientError):
    def __init__(self, message: str, wait: float | None = None) -> None:
        super().__init__(message)
        self.wait = wait


class ChatClient:
    """Asks for greedy answers. Without `key`, it uses the one that the environment holds for this host."""

    def __init__(
        self,
        endpoint: Endpoint,
        key: str | None = None,
        concurrency: int = 8,
        timeout: float = 300,
        attempts: int | None = None,
    ) -> None:
        import httpx

        self.endpoint, self._concurrency, self._attempts = endpoint, concurrency, attempts or ATTEMPTS
        self._key = key or endpoint.key_from_environment()
        if self._key and not re.fullmatch("[!-~]+", self._key):
            raise UserError(f"The key for {endpoint.base_url} has a space or an unusual character. Copy it again.")
        self._closed = threading.Event()
        self._unsupported: set[str] = set()
        # No redirect is followed, so neither the key nor the rows reach another host.
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
            trust_env=httpx.URL(endpoint.base_url).host not in _LOOPBACK,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._http.close()

    def ask(self, request: ChatRequest) -> Reply:
        """Raises Rejected, another UserError for a wrong key, model or URL, or TransientError after the retries."""
        from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, stop_when_event_set

        retrying = Retrying(
            retry=retry_if_exception_type(_Busy),
            stop=stop_after_attempt(self._attempts) | stop_when_event_set(self._closed),
            wait=_wait,
            sleep=self._sleep,
            reraise=True,
        )
        try:
            return retrying(self._ask_once, request)
        except _Busy as error:
            raise TransientError(str(error)) from None

    def ask_each(self, requests: Sequence[ChatRequest]) -> Iterator[tuple[int, Reply | Rejected]]:
        """Each request's index and outcome, as it arrives. Any other failure ends them all."""

        def numbered(index: int) -> tuple[int, Reply | Rejected]:
            try:
                return index, self.ask(requests[index])
            except Rejected as error:
                return index, error

        # Its threads are daemons, so Ctrl-C does not wait for a slow answer.
        with ThreadPool(self._concurrency) as pool:
            yield from pool.imap_unordered(numbered, range(len(requests)))

    def ask_all(self, requests: Sequence[ChatRequest]) -> list[Reply]:
        """In the order of the requests. Raises the first rejection."""
        replies = {}
        for index, outcome in self.ask_each(requests):
            if isinstance(outcome, Rejected):
                raise outcome
            replies[index] = outcome
        return [replies[index] for index in range(len(requests))]

    def _sleep(self, seconds: float) -> None:
        self._closed.wait(seconds)

    def _ask_once(self, request: ChatRequest) -> Reply:
        import httpx

        body = self.body(request)
        try:
            response = self._http.post(
                f"{self.endpoint.base_url}/chat/completions",
                content=json.dumps(body),
                headers={"Content-Type": "application/json"},
            )
        except httpx.RequestError as error:
            cause = self._without_key(str(error) or type(error).__name__)
            raise _Busy(f"{self.endpoint} cannot be reached: {cause}. Check the URL and the server.") from None
        if response.is_success:
            try:
                return self._completed(response.json())
            except (ValueError, LookupError, TypeError, AttributeError):
                # Gateways report a failure behind them in this way.
                raise _Busy(f"{self.endpoint} sent no chat completion: {self._said(response)}") from None
        # OpenAI's reasoning models take the limit under another name, and no temperature.
        problem = _problem(response)
        name = problem.get("param")
        if (
            str(problem.get("code")).startswith("unsupported_")
            and name in ("max_tokens", "temperature")
            and name in body
        ):
            if name == "temperature" and name not in self._unsupported:
                logger.warning("%s takes no temperature, so its answers vary by chance.", self.endpoint)
            self._unsupported.add(name)
            return self._ask_once(request)
        raise self._failure(response)

    def _completed(self, completion: dict[str, Any]) -> Reply:
        """A server that fails after it has begun still sends status 200, with the part of the answer that it has."""
        choice = completion["choices"][0]
        error, reason = choice.get("error") or completion.get("error"), str(choice.get("finish_reason"))
        if error or _FAILED.search(reason):
            cause = (error.get("message") if isinstance(error, dict) else error) or f'finish_reason is "{reason}"'
            raise _Busy(f"{self.endpoint} failed while it answered: {self._quoted(str(cause))}")
        # Ollama gives no reason when it breaks off an answer that repeats one token. Some servers never give one.
        broken_off = completion.get("system_fingerprint") == "fp_ollama" and not choice.get("finish_reason")
        return _reply(choice | {"finish_reason": "length"} if broken_off else choice)

    def body(self, request: ChatRequest) -> dict[str, Any]:
        limit = "max_completion_tokens" if "max_tokens" in self._unsupported else "max_tokens"
        body = {"model": self.endpoint.model, "messages": _wire_messages(request.messages), limit: request.max_tokens}
        body |= {} if "temperature" in self._unsupported else {"temperature": 0}
        return body | ({"tools": list(request.tools)} if request.tools else {}) | dict(request.options)

    def _failure(self, response: httpx.Response) -> Exception:
        status = response.status_code
        said = f"{self.endpoint} answered {status}: {self._said(response)}"
        if status in (401, 403):
            fix = "Check the key." if self._key else f"No key was sent. Put it in {self.endpoint.key_variable}."
            return UserError(f"{said} {fix}")
        if status == 402 or _problem(response).get("code") == "insufficient_quota":
            return UserError(f"{said} Check the account's credit.")
        if status in (408, 409, 429) or status >= 500:
            return _Busy(said, _retry_after(response))
        if status in (400, 413, 422):
            return Rejected(said)
        return UserError(f"{said} Check the model's name, and the URL, which usually ends in /v1.")

    def _said(self, response: httpx.Response) -> str:
        return self._quoted(str(_problem(response).get("message") or response.text or response.reason_phrase))

    def _quoted(self, text: str) -> str:
        text = self._without_key(text)
        return "".join(filter(str.isprintable, " ".join(text.split())))[:300].rstrip(".") + "."

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "***") if self._key else text


def _problem(response: httpx.Response) -> dict[str, Any]:
    try:
        body = response.json()
        error = body.get("error") or body.get("detail") or body
    except (ValueError, AttributeError):
        return {}
    return error if isinstance(error, dict) else {"message": error}


def _retry_after(response: httpx.Response) -> float | None:
    """The header holds seconds or a date."""
    value = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    try:
        return max(0.0, (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds())
    except (ValueError, TypeError):
        return None


def _wait(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    asked = error.wait if isinstance(error, _Busy) else None
    # The random part keeps the threads from all returning at once.
    own = FIRST_WAIT * 2 ** (state.attempt_number - 1) * random.uniform(1, 1.5)
    return min(max(own, asked or 0), _LONGEST_WAIT)


def _wire_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The API wants arguments as JSON text, and an id that ties each result to its call."""
    turns: list[dict[str, Any]] = []
    unanswered: list[str] = []
    for number, message in enumerate(messages):
        turn = {"role": message["role"], "content": _wire_content(message.get("content") or "")}
        if calls := message.get("tool_calls"):
            # Mistral's ids must be nine letters or digits.
            unanswered = [call.get("id") or f"c{number:05}{place:03}" for place, call in enumerate(calls)]
            turn["tool_calls"] = [
                {"id": identity, "type": "function", "function": _wire_function(call["function"])}
                for identity, call in zip(unanswered, calls, strict=True)
            ]
        if message["role"] == "tool":
            given = message.get("tool_call_id")
            turn["tool_call_id"] = unanswered[0] if unanswered and given not in unanswered else given or "c00000000"
            unanswered = [identity for identity in unanswered if identity != turn["tool_call_id"]]
        elif message.get("name"):
            turn["name"] = message["name"]
        turns.append(turn)
    return turns


def _wire_function(function: Mapping[str, Any]) -> dict[str, str]:
    return {"name": function["name"], "arguments": json.dumps(function.get("arguments") or {}, ensure_ascii=False)}


def _wire_content(content: Any) -> Any:
    if isinstance(content, str):
        return content
    return [
        {"type": "image_url", "image_url": {"url": part["image"]}} if part["type"] == "image" else part
        for part in content
    ]


def _reply(choice: dict[str, Any]) -> Reply:
    given = choice["message"]
    content = given.get("content") or given.get("refusal") or ""
    if not isinstance(content, str):
        content = "".join(part.get("text") or "" for part in content)
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if isinstance(reasoning := given.get("reasoning_content") or given.get("reasoning"), str) and reasoning:
        message["reasoning_content"] = reasoning
    functions = [call["function"] for call in given.get("tool_calls") or ()]
    calls = [_read_call(function) for function in functions]
    if not all(calls):
        written = ({key: function.get(key) for key in ("name", "arguments")} for function in functions)
        message["content"] += "\n".join(json.dumps(function, ensure_ascii=False) for function in written)
    elif calls:
        message["tool_calls"] = calls
    return Reply(message=message, stopped=choice.get("finish_reason") not in _CUT)


def _read_call(function: dict[str, Any]) -> dict[str, Any] | None:
    arguments = function.get("arguments") or {}
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict) or not isinstance(function.get("name"), str):
        return None
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
