"""What the gateway passes on to an engine, and what it keeps from it."""

import json
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from support.chat_server import Response, chat_server
from tuneyard.errors import TuneyardError
from tuneyard.launch.engine_quirks import LLAMA_CPP, OLLAMA, TRANSFORMERS
from tuneyard.launch.following import Follower
from tuneyard.launch.gateway import Backend, Gateway
from tuneyard.launch.serving import _vllm_command
from tuneyard.models.modelfile import modelfile, stops_in
from tuneyard.store.records import PromptDefaults
from tuneyard.store.runs import Run

TOOLS = [{"type": "function", "function": {"name": "paint"}}]
USER, TRAINED = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}
OWN = {"role": "system", "content": "Mine."}


@pytest.fixture
def front():
    """A client that has the key, and the requests that reached the engine."""
    received = []
    with chat_server(lambda body: received.append(body) or "Hello") as engine:
        gateway = Gateway("colours", "k3y")
        defaults = PromptDefaults(system="Be brief.", tools=TOOLS)
        gateway.backend = Backend(engine.url.removesuffix("/v1"), "/some/folder", "colours:abc", defaults)
        with TestClient(gateway.app, headers={"authorization": "Bearer k3y"}) as client:
            yield client, received
        assert gateway.backend.open_requests == 0


@pytest.mark.parametrize(
    ("sent", "passed_on"),
    [
        ({"messages": [USER]}, {"messages": [TRAINED, USER], "tools": TOOLS, "temperature": 0}),
        ({"messages": [OWN, USER], "tools": [], "temperature": 1}, {"messages": [OWN, USER], "temperature": 1}),
        (
            {"messages": [OWN | {"role": "developer"}, USER], "temperature": None},
            {"messages": [OWN, USER], "tools": TOOLS, "temperature": 0},
        ),
        (
            {"messages": [OWN, USER], "tools": [], "max_completion_tokens": 1},
            {"messages": [OWN, USER], "temperature": 0, "max_tokens": 1},
        ),
        (
            {"messages": [OWN, USER | {"content": [{"type": "text", "text": text} for text in "Hi"]}], "stop": "!"},
            {"messages": [OWN, USER], "tools": TOOLS, "temperature": 0, "stop": ["!"]},
        ),
    ],
)
def test_only_what_a_client_leaves_out_is_filled_in(front, sent, passed_on):
    client, received = front
    answer = client.post("/v1/chat/completions", json={"model": "anything", **sent}).json()
    assert answer["choices"][0]["message"]["content"] == "Hello"
    assert received == [{"model": "/some/folder", **passed_on}]


def test_a_bad_request_or_key_never_reaches_the_engine(front):
    client, received = front
    picture = {"type": "image_url", "image_url": {"url": "private/photo.png"}}
    for body in ([], {}, {"messages": []}, {"messages": ["Hi"]}, {"messages": [USER | {"content": [picture]}]}):
        assert client.post("/v1/chat/completions", json=body).status_code == 400
    assert client.post("/v1/chat/completions", json={"messages": [USER | {"content": picture}]}).status_code == 400
    for text in (b"{", b'{"temperature": NaN}', b'{"temperature": 1e999}', b'{"prompt": "\\ud800"}'):
        assert client.post("/v1/completions", content=text).status_code == 400
    assert client.post("/v1/chat/completions", content=b" " * 2**25 + b"{}").status_code == 413
    for key in ("", "Bearer other"):
        answer = client.post("/v1/chat/completions", json={"messages": [USER]}, headers={"authorization": key})
        assert answer.status_code == client.get("/v1/models", headers={"authorization": key}).status_code == 401
        assert client.get("/v1/models/colours", headers={"authorization": key}).status_code == 401
    for field in ({"stop": [1]}, {"max_tokens": 0}):
        assert client.post("/v1/chat/completions", json={"messages": [USER], **field}).status_code == 400
    assert received == []


def test_each_listed_model_can_be_retrieved(front):
    client, _ = front
    listed = client.get("/v1/models").json()["data"]
    assert [client.get(f"/v1/models/{name}").json() for name in ("colours", "colours:abc")] == listed
    assert client.get("/v1/models/other").status_code == 404


def asked(quirks, reply, **fields):
    with chat_server(lambda body: reply) as engine:
        gateway = Gateway("colours", None)
        gateway.backend = Backend(engine.url.removesuffix("/v1"), "theirs", "colours:abc", PromptDefaults(), {}, quirks)
        with TestClient(gateway.app, base_url="http://localhost") as client:
            return client.post("/v1/chat/completions", json={"messages": [USER], **fields})


@pytest.mark.parametrize("quirks", [TRANSFORMERS, OLLAMA])
def test_a_field_that_the_engine_would_ignore_is_refused(quirks):
    answer = asked(quirks, "Hello", n=2, tool_choice="required")
    assert (answer.status_code, "does not support n, tool_choice." in answer.text) == (400, True)
    assert asked(quirks, "Hello", n=1, tool_choice="auto", logprobs=False, presence_penalty=0.0).status_code == 200


@pytest.mark.parametrize(
    ("quirks", "refused", "accepted"),
    [
        (LLAMA_CPP, {"messages": [USER], "tool_choice": TOOLS[0]}, {"messages": [USER], "tool_choice": "required"}),
        (LLAMA_CPP, {"prompt": "a", "echo": True}, {"prompt": "a", "n": 2}),
        (OLLAMA, {"prompt": "a", "max_tokens": 0}, {"prompt": "a", "max_tokens": 1}),
        (OLLAMA, {"prompt": "a", "logprobs": 2}, {"messages": [USER], "logprobs": True}),
        (OLLAMA, {"messages": [USER], "n": 2}, {"messages": [USER], "frequency_penalty": 1}),
    ],
)
def test_a_field_is_refused_only_in_the_form_that_the_engine_ignores(quirks, refused, accepted):
    assert (list(refused)[1] in quirks.refusal(refused), quirks.refusal(accepted)) == (True, None)


def test_an_image_that_ollama_would_drop_is_refused():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    turns = [USER | {"content": [picture]}]
    assert "does not support images" in asked(OLLAMA, "Hello", messages=turns).text
    assert asked(TRANSFORMERS, "Hello", messages=turns).status_code == 200


def test_a_clients_stop_text_does_not_replace_those_of_the_modelfile():
    stops = stops_in(modelfile(None, "Be brief.", ["<|im_end|>", "</s>"], {"temperature": 0}))
    backend = Backend("", "theirs", "colours:abc", PromptDefaults(), {}, OLLAMA, stops)
    sent = [backend.request_for({"messages": [USER], "stop": stop}).get("stop") for stop in ("END", [])]
    assert sent == [["END", "<|im_end|>", "</s>"], None]


@pytest.mark.parametrize(
    "said",
    [{"error": {"code": 400, "message": "Too long."}}, {"error": "Too long."}, {"detail": "Too long."}, "Too long."],
)
def test_an_engines_error_reaches_the_client_in_openais_shape(said):
    answer = asked(TRANSFORMERS, Response(400, said))
    error = {"message": "Too long.", "type": "invalid_request_error", "param": None, "code": None}
    assert (answer.status_code, answer.json()) == (400, {"error": error})


@pytest.mark.parametrize(
    ("pieces", "stop", "text"),
    [(["me", "ow"], ["w", "o"], "me"), (["a E", "N", "D b", "c"], "END", "a "), (["a E", "b EN"], "END", "a Eb EN")],
)
def test_an_answer_ends_before_the_stop_text_whole_or_streamed(pieces, stop, text):
    whole = {"model": "theirs", "choices": [{"message": {"content": "".join(pieces)}, "finish_reason": "stop"}]}
    assert asked(TRANSFORMERS, Response(200, whole), stop=stop).json()["choices"][0]["message"]["content"] == text
    choices = [*({"delta": {"content": piece}} for piece in pieces), {"delta": {}, "finish_reason": "stop"}]
    events = "".join(f"data: {json.dumps({'model': 'theirs', 'choices': [one]})}\n\n" for one in choices)
    lines = asked(TRANSFORMERS, Response(200, events), stop=stop, stream=True).text.split("data: ")[1:]
    assert "".join(json.loads(line)["choices"][0]["delta"].get("content", "") for line in lines) == text


def test_a_stream_that_the_engine_breaks_off_ends_with_an_error_event():
    cut_short = Response(200, 'data: {"model": "theirs"}\n\ndata: {"mod', {"Content-Length": 1000})
    with chat_server(lambda body: cut_short) as engine:
        gateway = Gateway("colours", None)
        gateway.backend = Backend(engine.url.removesuffix("/v1"), "theirs", "colours:abc", PromptDefaults())
        with TestClient(gateway.app, base_url="http://localhost") as client:
            text = client.post("/v1/chat/completions", json={"messages": [USER], "stream": True}).text
    first, last = (json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line)
    assert (first, last["error"]["type"]) == ({"model": "colours:abc"}, "server_error")
    assert gateway.backend.open_requests == 0


def test_an_old_engine_finishes_its_requests_and_one_that_dies_is_started_again():
    running, current, gateway = {}, ["a"], Gateway("colours", None)

    @contextmanager
    def load(run):
        if run.id == "bad":
            raise TuneyardError("It is broken.")
        running[run.id] = True
        engine = SimpleNamespace(name="engine", is_running=lambda: running[run.id])
        try:
            yield engine, Backend("", "", run.id, PromptDefaults())
        finally:
            del running[run.id]

    with Follower(gateway, lambda: Run(Path(current[0])), load) as follower:
        follower.start()
        old, current[0] = gateway.backend, "b"
        old.open_requests = 1
        follower.look(), follower.look()
        assert (gateway.backend.release, running) == ("b", {"a": True, "b": True})
        old.open_requests, current[0], running["b"] = 0, "bad", False
        follower.look()
        assert (gateway.backend.release, running) == ("b", {"b": True})
    assert running == {}


def test_neither_a_release_that_is_rolled_back_while_it_loads_nor_a_damaged_one_replaces_the_old():
    running, current, gateway = set(), ["a"], Gateway("colours", None)

    @contextmanager
    def load(run):
        if run.id == "damaged":
            raise KeyError("rope_theta")
        current[0] = "a"
        running.add(run.id)
        yield SimpleNamespace(is_running=lambda: True), Backend("", "", run.id, PromptDefaults())
        running.remove(run.id)

    with Follower(gateway, lambda: Run(Path(current[0])), load) as follower:
        follower.start()
        for current[0] in ("b", "damaged", None):  # with None, looking the release up fails
            follower.look()
            assert (gateway.backend.release, running) == ("a", {"a"})


def test_vllm_is_told_how_the_template_writes_tool_calls(sft_recipe, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("<tool_call>")
    command = " ".join(_vllm_command(sft_recipe(), tmp_path, 1234))
    assert command.startswith(f"vllm serve {tmp_path} --host 127.0.0.1 --port 1234")
    assert command.endswith("--enable-auto-tool-choice --tool-call-parser hermes")
