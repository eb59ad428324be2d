"""Each tutorial runs as it is written, with a tiny model in place of SmolLM2."""

import csv
import json
import os
import re
from collections import Counter
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote

import pytest

from support.chat_server import chat_server
from support.engines import needs_engines
from support.killer import without_prefects_engine
from support.manual import TUTORIALS, Reader
from support.tiny import make_tokenizer, save_model
from support.worker import finished
from tuneyard.examples import tutorial_data
from tuneyard.launch.engines import ollama_server

pytestmark = pytest.mark.filterwarnings("ignore:Artifact creation outside of a flow")

# For the tasks that the tiny model cannot learn, and where it may get worse by chance.
LENIENT_GATE = "\ngate:\n  tolerance: 2\n  safeguards: false\n"


def page(start):
    [file] = TUTORIALS.glob(f"{start}*.md")
    return file.read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The tutorials share one folder, as a reader's do."""
    folder = tmp_path_factory.mktemp("tutorials")
    save_model(folder / "tiny", tokenizer=make_tokenizer(), max_position_embeddings=2048)
    return folder


@pytest.fixture
def reader(home, tuneyard, inline_jobs, monkeypatch):
    replacements = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": str(home / "tiny"),
        "http://127.0.0.1:4200/api": os.environ["PREFECT_API_URL"],
    }
    monkeypatch.chdir(home)
    with closing(Reader(tuneyard, monkeypatch, replacements)) as reader:
        if (home / "tutorial").exists():
            monkeypatch.chdir(home / "tutorial")
        else:
            reader.follow(page("README"))
        yield reader


@pytest.fixture
def first_tutorial(reader, monkeypatch, printed_by_the_first):
    """Follows it once, for all that need its run."""
    if not printed_by_the_first:
        # Random weights need more than an adapter to learn where an answer ends.
        reader.replacements["\ntrain:\n"] = "\nlora: {enabled: false}\ntrain:\n"
        reader.replacements["learning_rate: 1.0e-3"] = "learning_rate: 5.0e-3"
        with monkeypatch.context() as patch:
            without_prefects_engine(patch.setattr)
            reader.follow(page(1))
        printed_by_the_first.update(reader.printed)
        reader.printed.clear()
    return printed_by_the_first


@pytest.fixture(scope="module")
def printed_by_the_first():
    return {}


@pytest.fixture
def plain_flows(monkeypatch):
    without_prefects_engine(monkeypatch.setattr)


def result_of(name):
    return json.loads((Path("runs", name, "current").resolve().parent / "result.json").read_text())


def test_tickets_are_classified_and_each_class_is_scored(first_tutorial):
    assert re.search(
        r"\[\[(billing|shipping|returns|account|product)<", first_tutorial["tuneyard check tickets.yaml --show 1"]
    )
    assert "Released." in first_tutorial["tuneyard run tickets.yaml"]
    assert re.findall(r"(?m)^returns +(\S+)$", first_tutorial["python"])[1:] == ["3"]
    with Path("checked.csv").open(newline="") as file:
        assert set(Counter(row["Team"] for row in csv.DictReader(file)).values()) == {12}


def test_tool_calls_are_trained_and_scored(reader, plain_flows):
    reader.replacements["\ngate:\n"] = LENIENT_GATE
    reader.replacements["num_train_epochs: 3"] = "num_train_epochs: 1"
    reader.follow(page(2))
    assert "[[<tool_call>" in reader.output_of("tuneyard check")
    assert {"tool_call_parses", "tool_name_match", "tool_call_match"} <= set(result_of("assistant")["metrics"]["after"])


def test_a_hosted_model_is_compared_on_rows_that_neither_has_seen(reader, plain_flows, monkeypatch):
    with chat_server(lambda body: "billing", key="your-key") as hosted:
        monkeypatch.setenv("OPENAI_BASE_URL", hosted.url)
        reader.replacements["https://api.openai.com/v1"] = hosted.url
        reader.follow(page(3))
    assert {request["model"] for request in hosted.requests} == {"ft:gpt-4o-mini-2024-07-18:acme:router:abc123"}
    asked = {request["messages"][-1]["content"] for request in hosted.requests}
    trained = {
        json.loads(line)["messages"][1]["content"] for line in Path("openai/train.jsonl").read_text().splitlines()
    }
    assert (len(asked), asked & trained) == (60, set())
    # One team in five is billing.
    assert "20.0%" in reader.output_of("tuneyard eval ft:")


def test_the_hosted_settings_are_those_of_openais_client():
    from openai.types.fine_tuning import DpoHyperparameters, JobCreateParams, ReinforcementMethod

    theirs = {*JobCreateParams.__annotations__, *DpoHyperparameters.model_fields, *ReinforcementMethod.model_fields}
    table = page(3).partition("| in OpenAI's job |")[2].partition("\n\n")[0]
    named = {name for line in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", re.split("[|:]", line)[1])}
    assert len(named) > 10
    assert named - theirs == set()


def test_new_data_waits_until_it_is_approved_through_the_uis_link(reader, first_tutorial):
    from prefect import get_client

    first = result_of("tickets")["run_id"]
    before_approval, after_approval = page(4).split("## Approve the model")
    with get_client(sync_client=True) as client:
        reader.follow(before_approval)
        scheduled = client.read_deployment_by_name("tuneyard-retrain/tickets")
        client.pause_deployment(scheduled.id)  # the server outlives this test
        assert [entry.schedule.cron for entry in scheduled.schedules] == ["0 2 * * *"]
        assert "Waiting" in reader.output_of("tuneyard retrain")
        assert result_of("tickets")["run_id"] == first

        links = client.request("GET", "/artifacts/tickets-release/latest").json()["data"]
        new, deployment, form = re.search(r"Release run (\w+)\].*/([\w-]+)/run\?parameters=(.*)\)", links).groups()
        approval = client.create_flow_run_from_deployment(deployment, parameters=json.loads(unquote(form)))
        assert finished(client, approval.id).state.is_completed()
    reader.follow(after_approval)
    assert re.search(rf"(?s){first} .* replaced .*{new} .* current", reader.output_of("tuneyard runs"))


def test_the_rewards_are_tried_and_trained_on(reader, plain_flows):
    reader.replacements["\ngrpo:\n"] = f"{LENIENT_GATE}grpo:\n"
    reader.follow(page(5))
    # What `check` finds needs no model, so it is what the page shows.
    assert re.search(r"(?m)^Rewards .*", page(5))[0] in reader.output_of("tuneyard check")
    scores = result_of("subjects")["metrics"]["after"]
    assert scores["reward"] == pytest.approx(scores["names_the_facts"] + scores["is_short"])


@needs_engines
def test_ollama_answers_the_same_by_hand_and_behind_serve(reader, first_tutorial, plain_flows, tmp_path):
    assert result_of("tickets")["metrics"]["after"]["stop_rate"] == 1, "Ollama would write for minutes."
    with ollama_server(tmp_path / "ollama", tmp_path / "ollama.log") as ollama:
        reader.env = ollama.env
        reader.follow(page(6))
    assert "nothing was trained" in reader.output_of("tuneyard run")
    by_hand = reader.output_of("ollama run").strip()
    assert by_hand
    assert reader.output_of("python").strip() == f"tickets:{result_of('tickets')['run_id']} {by_hand}"


def test_the_data_never_overwrites_a_folder(tmp_path, capsys):
    (tmp_path / "checked.csv").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        tutorial_data.main([str(tmp_path)])
    assert "Name a new folder" in capsys.readouterr().err
    assert (tmp_path / "checked.csv").read_text() == "mine"
