import logging
import threading
import time

import pytest

from support.chat_server import Response, chat_server, completion
from tuneyard.errors import TransientError, UserError
from tuneyard.integrations import chat_endpoint
from tuneyard.integrations.chat_endpoint import ChatClient, ChatRequest, Endpoint, Rejected

HELLO = ChatRequest([{"role": "user", "content": "Hello"}])


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(chat_endpoint, "FIRST_WAIT", 0.001)


def client(server, **options):
    return ChatClient(Endpoint.at(server.url, "m"), **options)


def in_turn(*responses):
    remaining = iter(responses)
    return lambda body: next(remaining)


def test_requests_run_at_once_and_come_back_in_order():
    together = threading.Barrier(4, timeout=30)

    def echo(body):
        together.wait()
        return body["messages"][0]["content"]

    with chat_server(echo) as server, client(server, concurrency=4) as chat:
        replies = chat.ask_all([ChatRequest([{"role": "user", "content": str(n)}]) for n in range(12)])
    assert [reply.message["content"] for reply in replies] == [str(n) for n in range(12)]


def test_calls_and_results_travel_in_the_apis_form_and_come_back_in_ours():
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Köln"}}}
    wire = {"id": "x", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Köln"}'}}
    tools = [{"type": "function", "function": {"name": "weather"}}]
    messages = [
        *HELLO.messages,
        {"role": "assistant", "content": "", "tool_calls": [call, call], "weight": 0},
        {"role": "tool", "content": "rain"},
        {"role": "tool", "content": "sun"},
    ]
    answer = completion({"content": None, "tool_calls": [wire]}, "tool_calls")
    with chat_server(in_turn(answer)) as server, client(server) as chat:
        reply = chat.ask(ChatRequest(messages, tools))
    assert reply.stopped and reply.message == {"role": "assistant", "content": "", "tool_calls": [call]}
    _, asked, first, second = server.requests[0]["messages"]
    assert server.requests[0]["tools"] == tools and "weight" not in asked
    assert [one["function"] for one in asked["tool_calls"]] == [wire["function"]] * 2
    assert [one["id"] for one in asked["tool_calls"]] == [first["tool_call_id"], second["tool_call_id"]]
    assert first["tool_call_id"] != second["tool_call_id"]


def test_a_call_that_was_cut_short_is_text_and_did_not_stop():
    cut = {"tool_calls": [{"function": {"name": "weather", "arguments": '{"city": "K'}}]}
    with chat_server(in_turn(completion(cut, "length"))) as server, client(server) as chat:
        reply = chat.ask(HELLO)
    assert not reply.stopped and "tool_calls" not in reply.message and "weather" in reply.message["content"]


def test_an_answer_without_a_finish_reason_was_broken_off_only_if_ollama_gave_it():
    answers = completion("no no no", None, system_fingerprint="fp_ollama"), completion("Hi", None)
    with chat_server(in_turn(*answers)) as server, client(server) as chat:
        assert [chat.ask(HELLO).stopped for _ in answers] == [False, True]


def test_faults_that_may_pass_are_retried_after_the_wait_that_the_server_asks():
    faults = [Response(503), Response(200, "<html>"), Response(429, headers={"Retry-After": "0.3"})]
    with chat_server(in_turn(*faults, "Hi")) as server, client(server) as chat:
        started = time.monotonic()
        assert chat.ask(HELLO).message["content"] == "Hi"
    assert time.monotonic() - started >= 0.3


@pytest.mark.parametrize(
    "failure",
    [
        *(completion("Hal", reason) for reason in ("error", "abort", "insufficient_system_resource")),
        Response(200, {"choices": [{"message": {"content": "Hal"}, "error": {"message": "Provider is down"}}]}),
        Response(200, {"choices": [{"message": {"content": "Hal"}}], "error": {"message": "Provider is down"}}),
    ],
)
def test_an_answer_that_ends_in_an_error_is_asked_again_and_never_returned(failure):
    with chat_server(in_turn(failure, "Hallo", failure, failure)) as server, client(server, attempts=2) as chat:
        assert chat.ask(HELLO).message["content"] == "Hallo"
        with pytest.raises(TransientError, match="failed while it answered"):
            chat.ask(HELLO)


def test_a_server_that_never_answers_is_given_up():
    over = threading.Event()
    with chat_server(lambda body: over.wait(30) and "late") as server, client(server, timeout=0.1, attempts=2) as chat:
        with pytest.raises(TransientError, match="cannot be reached"):
            chat.ask(HELLO)
        over.set()


@pytest.mark.parametrize("status", [307, 400, 401, 404])
def test_mistakes_and_redirects_are_not_retried(status):
    with chat_server(lambda body: Response(status, {"error": "No"}, {"Location": "/v1/chat/completions"})) as server:
        with client(server) as chat, pytest.raises(UserError, match=f"answered {status}: No") as error:
            chat.ask(HELLO)
        assert len(server.requests) == 1 and isinstance(error.value, Rejected) == (status == 400)


def test_a_reasoning_model_is_asked_without_the_settings_that_it_refuses():
    def strict(body):
        for name, code in (("max_tokens", "unsupported_parameter"), ("temperature", "unsupported_value")):
            if name in body:
                return Response(400, {"error": {"message": "No", "param": name, "code": code}})
        return str(body["max_completion_tokens"])

    with chat_server(strict) as server, client(server) as chat:
        assert [chat.ask(HELLO).message["content"] for _ in range(2)] == ["256", "256"]
    assert len(server.requests) == 4


def test_a_key_goes_only_to_its_own_host(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    monkeypatch.setenv("TUNEYARD_KEY_LOCALHOST", "for-another-host")

    def sent():
        with client(server) as chat:
            chat.ask(HELLO)
        return server.authorizations[-1]

    with chat_server(lambda body: "Hi") as server:
        assert sent() is None
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        assert sent() == "Bearer for-openai"
        monkeypatch.setenv("TUNEYARD_KEY_127_0_0_1", "for-this-host\n")
        assert sent() == "Bearer for-this-host"


def test_a_key_that_the_server_repeats_is_not_shown(caplog):
    caplog.set_level(logging.DEBUG)
    with chat_server(lambda body: "Hi", key="right") as server:
        with client(server, key="wrong-key") as chat, pytest.raises(UserError, match="Check the key") as error:
            chat.ask(HELLO)
        with client(server) as chat, pytest.raises(UserError, match="Put it in TUNEYARD_KEY_127_0_0_1"):
            chat.ask(HELLO)
    assert "wrong-key" not in str(error.value) + caplog.text


def test_one_argument_names_a_model_and_its_endpoint():
    endpoint = Endpoint.named_by("org/qwen3:8b@q4@http://localhost:8000/v1/chat/completions")
    assert (endpoint.model, endpoint.base_url) == ("org/qwen3:8b@q4", "http://localhost:8000/v1")
    assert Endpoint.named_by("org/model") is None
    for wrong in ("http://localhost/v1", "m@http://", "m@http://u:hush@localhost/v1", "m@http://localhost/v1?key=hush"):
        with pytest.raises(UserError) as error:
            Endpoint.named_by(wrong)
        assert "hush" not in str(error.value)
