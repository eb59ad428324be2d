"""`tuneyard serve`, with real engines and the stock OpenAI client."""

import json
import re
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import pytest

from support.engines import needs_engines
from support.services import service
from support.worker import eventually
from tuneyard.cli.serve import _listener
from tuneyard.errors import UserError
from tuneyard.flows import sft_flow
from tuneyard.store.runs import Run

TOOLS = [{"type": "function", "function": {"name": "paint", "description": "Paint it.", "parameters": {}}}]
SYSTEM = {"role": "system", "content": "You name colours."}
LEARN = ("lora.enabled=false", "train.learning_rate=1e-2", "train.max_steps=60", "train.batch_size=8")
SETTINGS = (*LEARN, "data.chat_template=chatml", "data.test_fraction=0.2", "gate.tolerance=99", "gate.safeguards=false")
UNTAUGHT = ("gate.approval=manual", "train.max_steps=1", "evaluate.max_new_tokens=1")


def rows(word):
    call = {"type": "function", "function": {"name": "paint", "arguments": {"colour": word}}}
    answers = {"Name": {"content": word}, "Paint": {"content": "", "tool_calls": [call]}}
    return [
        {
            "messages": [SYSTEM, {"role": "user", "content": f"{verb} {n}"}, {"role": "assistant", **answer}],
            "tools": TOOLS,
        }
        for n in range(20)
        for verb, answer in answers.items()
    ]


@pytest.fixture
def served(warm_python, tmp_path):
    @contextmanager
    def serve(line, *options):
        with service(warm_python, "serve", line, "--port", 0, *options, folder=tmp_path) as server:
            yield openai.OpenAI(base_url=server.out.read_text().strip(), api_key="none", max_retries=0), server.err
            engine_log = Path(re.search(r"log is (.+)\.", server.err.read_text())[1])
            assert engine_log.is_file()
        assert not engine_log.parent.exists()

    return serve


def ask(client, text, **options):
    return client.chat.completions.create(model="colours", messages=[{"role": "user", "content": text}], **options)


def answers_as_evaluation_did(client, result):
    run = Run(result.run_dir)
    scored = run.scores(run.evaluation().after).rows
    assert result.metrics.after["exact_match"] == 1
    assert {row.prompt.split()[0] for row in scored} == {"Name", "Paint"}
    for row in scored:
        message = ask(client, row.prompt).choices[0].message
        deltas = [chunk.choices[0].delta for chunk in ask(client, row.prompt, stream=True) if chunk.choices]
        if row.prompt.startswith("Name"):
            assert message.content == "".join(delta.content or "" for delta in deltas) == row.answer
            continue
        streamed = [call.function for delta in deltas for call in delta.tool_calls or ()]
        for parts in ([call.function for call in message.tool_calls], streamed):
            assert "".join(part.name or "" for part in parts) == "paint"
            assert json.loads("".join(part.arguments or "" for part in parts)) == {"colour": "red"}


def test_a_client_gets_the_scored_answers_through_a_release_a_broken_one_and_a_rollback(
    sft_recipe, plain_flows, served, tuneyard
):
    red = sft_flow(sft_recipe(*SETTINGS, rows=rows("red")))
    blue = sft_flow(sft_recipe(*SETTINGS, "gate.approval=manual", rows=rows("blue")))
    broken = sft_flow(sft_recipe(*SETTINGS, *UNTAUGHT, rows=rows("blue")))
    line, seen, failures, done = red.run_dir.parent, [], [], threading.Event()
    with served(line) as (client, log):
        answers_as_evaluation_did(client, red)
        assert ask(client, "Name 1", stop=["d"]).choices[0].message.content == "re"

        def keep_asking():
            while not done.wait(0.3):
                try:
                    answer = ask(client, "Name 1")
                    seen.append((answer.model, answer.choices[0].message.content))
                except openai.OpenAIError as error:
                    failures.append(error)

        (thread := threading.Thread(target=keep_asking, daemon=True)).start()
        assert tuneyard("promote", blue.run_dir).code == 0
        eventually(lambda: (f"colours:{blue.run_id}", "blue") in seen)
        weights = broken.model_dir / "model.safetensors"
        weights.write_bytes(bytes(weights.stat().st_size))
        assert tuneyard("promote", broken.run_dir).code == 0
        eventually(lambda: f"{blue.run_id} is still served" in log.read_text())
        assert ask(client, "Name 1").choices[0].message.content == "blue"
        assert tuneyard("rollback", line, "--to", red.run_id).code == 0
        eventually(lambda: seen[-1] == (f"colours:{red.run_id}", "red"))
        done.set()
        thread.join()
        assert failures == []
        assert set(seen) == {(f"colours:{red.run_id}", "red"), (f"colours:{blue.run_id}", "blue")}
        assert httpx.get(f"{client.base_url}models", headers={"host": "elsewhere.example"}).status_code == 400


@needs_engines
def test_llama_cpp_serves_a_release_that_has_no_file_with_its_tool_calls(sft_recipe, plain_flows, served):
    red = sft_flow(sft_recipe(*SETTINGS, rows=rows("red")))
    with served(red.run_dir.parent, "--engine", "llama.cpp") as (client, log):
        answers_as_evaluation_did(client, red)
        assert "not scored" in log.read_text()


@needs_engines
def test_ollama_serves_the_file_that_passed_the_gate(sft_recipe, plain_flows, served):
    result = sft_flow(sft_recipe(*LEARN, "export.format=gguf", "evaluate.max_rows=10"))
    run = Run(result.run_dir)
    scored = run.scores(run.evaluation().after).rows
    with served(run.folder.parent, "--engine", "ollama") as (client, log):
        assert [ask(client, row.prompt).choices[0].message.content for row in scored] == [row.answer for row in scored]
        assert len({row.answer for row in scored}) > 1
        assert "converted" not in log.read_text()
        assert ask(client, scored[0].prompt, max_completion_tokens=1).choices[0].finish_reason == "length"
        assert client.completions.create(model="colours", prompt="a", max_tokens=1).usage.prompt_tokens <= 2
        with pytest.raises(openai.BadRequestError, match="longer than the model's context"):
            ask(client, "a b " * 5000)


def test_another_host_needs_a_key(tuneyard):
    outcome = tuneyard("serve", "colours", "--host", "0.0.0.0")
    assert (outcome.code, "TUNEYARD_SERVE_API_KEY" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("runs/colours/abc", "belongs to one run. This command takes a name, and works on its current release."),
        ("abc", "belongs to one run"),
        ("runs/colours/abc/merged", "belongs to one run"),
        ("exported", "is a model. This command takes a name"),
        ("exported/model.gguf", "is a model"),
        ("colors", "Did you mean colours?"),
        ("runs/colors", "Did you mean colours?"),
    ],
)
def test_what_is_not_a_name_is_told_apart(tuneyard, tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    for file in (tmp_path / "runs/colours/abc/run.json", tmp_path / "exported/model.gguf"):
        file.parent.mkdir(parents=True)
        file.write_text("{}")
    outcome = tuneyard("serve", name)
    assert (outcome.code, message in outcome.err) == (2, True), outcome.err


def test_a_port_out_of_range_is_refused_in_plain_sentences():
    with pytest.raises(UserError, match=r"0-65535\. Give another"):
        _listener("127.0.0.1", 99999)
