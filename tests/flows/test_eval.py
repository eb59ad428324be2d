"""`tuneyard eval` and `predict`, on runs, folders, Hub ids and endpoints."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from support.chat_server import Response, chat_server
from support.engines import needs_engines
from support.steps import prepare
from support.tiny import COLOURS, colour_rows, make_tokenizer, save_model, write_colours, write_rows
from tuneyard.data.chat.parsing import CHATML
from tuneyard.recipes import load_recipe
from tuneyard.reports.comparison import comparison_markdown
from tuneyard.store.comparisons import EvalResult
from tuneyard.store.prompt_defaults import prompt_defaults
from tuneyard.store.records import PromptDefaults

SYSTEM = "You name colours."
TOOLS = [{"type": "function", "function": {"name": "look", "description": "See"}}]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_llama):
    """A run whose rows have a system turn, other names for their columns, and a slice."""
    folder = tmp_path_factory.mktemp("eval")
    rows = [
        {"Ask": row["prompt"], "Say": row["completion"], "system": SYSTEM, "half": number % 2}
        for number, row in enumerate(colour_rows(120))
    ]
    write_rows(folder / "known.jsonl", colour_rows(12))
    overrides = [
        *("train.max_steps=40", "data.columns={prompt: Ask, completion: Say}", "evaluate.slices=half"),
        f"evaluate.sets.known={{data: {folder}/known.jsonl, metric: exact_match}}",
    ]
    prepared = prepare(load_recipe(write_colours(folder, tiny_llama, rows, system_prompt=None), overrides))
    prepared.train()
    return prepared


@pytest.fixture
def quickly(tuneyard, plain_flows):
    return tuneyard


def knows_all_but_snow(body):
    thing = body["messages"][-1]["content"].split()[-1].strip("?")
    return f"It is {'<b>cold</b>' if thing == 'snow' else COLOURS[thing]}."


def test_a_run_its_base_and_an_endpoint_are_compared_on_the_runs_rows(trained, tuneyard, inline_jobs, tiny_llama):
    before, after = trained.evaluate()
    kept = sorted(trained.run.release_line.folder.rglob("*"))
    with chat_server(knows_all_but_snow) as server:
        names = [str(tiny_llama), str(trained.run.folder), f"big@{server.url}"]
        result = tuneyard("eval", *names, "--json").json
    base, run, hosted = result["models"]
    assert [model["model"] for model in result["models"]] == names and run["run_id"] == trained.run.id
    assert (base["metrics"], run["metrics"]) == (pytest.approx(before.metrics), pytest.approx(after.metrics))
    right = sum("snow" not in row.prompt for row in after.rows) / len(after.rows)
    assert hosted["metrics"] == {"exact_match": pytest.approx(right), "stop_rate": 1}
    slices = {(one["column"], one["value"]): one["metrics"]["exact_match"] for one in hosted["slices"]}
    assert (slices["class", "It is white."], slices["class", "It is blue."]) == (0, 1) and ("half", "1") in slices

    gains = {(one["model"], one["set"], one["metric"]): one for one in result["comparisons"]}
    loss = gains[names[1], None, "loss"]
    assert loss["gain"] == pytest.approx(before.metrics["loss"] - after.metrics["loss"])
    assert 0 < loss["interval"][0] < loss["gain"] < loss["interval"][1]
    assert (names[2], "known", "exact_match") in gains and (names[2], None, "loss") not in gains

    unseen = sum(any(row.prompt == known["prompt"] for known in colour_rows(12)) for row in after.rows)
    assert (run["trained_rows"], run["sets"]["known"]["trained_rows"]) == (0, 12 - unseen)
    assert [warning for warning in result["warnings"] if "trained on" in warning] == [
        f"Set known: {names[1]} was trained on {12 - unseen} of these 12 prompts, which flatters it."
    ]
    page = Path(result["report"]).read_text()
    assert "&lt;b&gt;cold" in page and "<b>cold" not in page
    with Path(result["predictions"]).open(encoding="utf-8-sig") as file:
        answers = [row[f"{names[1]}: answer"] for row in csv.DictReader(file) if row["set"] == "test"]
    assert answers == [row.answer for row in after.rows]
    assert sorted(trained.run.release_line.folder.rglob("*")) == kept and "train" not in inline_jobs


def test_a_file_gets_the_runs_system_turn_and_no_model_is_asked_twice(trained, quickly, inline_jobs, tmp_path):
    write_rows(tmp_path / "new.jsonl", colour_rows(12, first=500))
    (tmp_path / "own.py").write_text("def short(prediction, reference):\n    return len(prediction) < 14\n")
    with chat_server(knows_all_but_snow) as server:
        command = ["eval", f"big@{server.url}", trained.run.folder, "--data", "new.jsonl"]
        first = quickly(*command)
        assert first.code == 0 and "Test rows: 12 rows" in first.out and "95% interval" in first.out, first.err
        assert [body["messages"][0]["content"] for body in server.requests] == [SYSTEM] * 12
        again = quickly(*command, "evaluate.metrics=own:short", "--json").json
        assert (len(server.requests), inline_jobs) == (12, ["ask", "comparison_metrics"])
        snow = sum("snow" in row["prompt"] for row in colour_rows(12, first=500))
        assert again["models"][0]["metrics"]["short"] == pytest.approx(1 - snow / 12)
        assert quickly(*command, "--fresh").code == 0
        assert (len(server.requests), inline_jobs.count("ask")) == (24, 2)


def test_an_endpoint_gives_no_loss_and_the_models_after_it_are_compared_on_theirs(trained, quickly, tiny_llama):
    with chat_server(knows_all_but_snow) as server:
        names = [f"big@{server.url}", str(tiny_llama), str(trained.run.folder)]
        settings = ["evaluate.sets.known.metric=loss", "evaluate.max_rows=2", "evaluate.max_new_tokens=1"]
        result = quickly("eval", *names, *settings, "--json").json
    pairs = {(one["set"], one["metric"], one["model"]): one["baseline"] for one in result["comparisons"]}
    assert pairs["known", "loss", names[2]] == pairs[None, "loss", names[2]] == names[1]
    assert pairs[None, "exact_match", names[2]] == names[0]
    assert f"Set known: {names[0]} is not scored on these rows: it only chats, and gives no loss." in result["warnings"]
    assert not any("too long" in one or "Train longer" in one for one in result["warnings"])
    assert "| Model | Against | Metric |" in comparison_markdown(EvalResult(**result))


def test_a_run_is_scored_on_its_own_rows_when_its_feed_has_changed_or_gone(quickly, tiny_llama, tmp_path):
    recipe = write_colours(tmp_path, tiny_llama, colour_rows(40))
    prepared = prepare(load_recipe(recipe, ["train.max_steps=1", "evaluate.metrics=[]"]))
    prepared.train()
    feed, command = Path(prepared.recipe.data.train[0]), ["eval", prepared.run.folder, "evaluate.max_new_tokens=1"]

    def scored(*more):
        result = quickly(*command, *more, "--json").json
        return result["models"][0]["metrics"]["loss"], any("rows differ" in one for one in result["warnings"])

    loss, warned = scored()
    write_rows(feed, [row | {"completion": "No idea."} for row in colour_rows(40)])
    assert not warned and scored() == (loss, False)
    assert scored(f"data.train={shutil.copy(feed, tmp_path / 'today.jsonl')}")[1]
    feed.unlink()
    assert scored() == (loss, False)
    shutil.rmtree(prepared.data.folder)
    assert "no longer has the test rows" in quickly(*command).err
    shutil.copy(tmp_path / "today.jsonl", feed)
    today, warned = scored()
    assert warned and today != loss


@needs_engines
def test_a_gguf_file_answers_as_its_run_does_and_brings_its_system_turn(trained, quickly, tmp_path, monkeypatch):
    from tuneyard.integrations.chat_endpoint import ChatClient

    assert quickly("export", trained.run.folder, "out", "--format", "gguf", "--quantize", "f16").code == 0
    sent, body = [], ChatClient.body
    monkeypatch.setattr(ChatClient, "body", lambda *given: sent.append(body(*given)) or sent[-1])
    rows = colour_rows(12, first=500)
    command = ["eval", "out/model.gguf", trained.run.folder, "--data", write_rows(tmp_path / "new.jsonl", rows)]
    result = quickly(*command, "evaluate.max_new_tokens=8", "--json").json
    with Path(result["predictions"]).open(encoding="utf-8-sig") as file:
        pairs = [(row["out/model.gguf: answer"], row[f"{trained.run.folder}: answer"]) for row in csv.DictReader(file)]
    assert len(pairs) == 12 and all(ours == theirs != "" for ours, theirs in pairs)
    assert "loss" not in result["models"][0]["metrics"]
    assert quickly(*command, "evaluate.max_new_tokens=8").code == 0 and len(sent) == 12
    assert quickly("predict", "out/model.gguf", rows[0]["prompt"], "--max-new-tokens", 8).out.strip() == pairs[0][1]
    assert [one["messages"][0]["content"] for one in sent] == [SYSTEM] * 13


def test_losses_are_not_compared_across_tokenizers(quickly, hub, tiny_llama, tmp_path):
    tokenizer = make_tokenizer(markers=("<|im_start|>", "<|im_end|>", "picture 5"))
    hub.seed("tester/other", save_model(tmp_path / "other", tokenizer=tokenizer))
    write_rows(tmp_path / "new.jsonl", colour_rows(3))
    result = quickly("eval", tiny_llama, "tester/other", "--data", "new.jsonl", "--json").json
    assert all("loss" in model["metrics"] for model in result["models"])
    assert {one["metric"]: one["interval"] for one in result["comparisons"]} == {"exact_match": None, "stop_rate": None}
    assert any("different tokenizers" in warning for warning in result["warnings"])


def test_a_file_of_plain_text_names_the_metrics_that_it_loses(quickly, tiny_llama, tmp_path):
    write_rows(tmp_path / "new.jsonl", [{"text": "The sky", "want": "blue"}])
    outcome = quickly("eval", tiny_llama, "--data", "new.jsonl", "evaluate.metrics=[exact_match,macro_f1]", "--json")
    assert outcome.json["warnings"][0].startswith("exact_match and macro_f1 cannot be scored")
    assert "trained" not in outcome.err


def test_a_refused_row_counts_as_wrong_and_a_judge_grades_every_row(quickly, tmp_path):
    from prefect.blocks.system import Secret

    def answer(body):
        if body["model"] == "judge":
            return json.dumps({"grade": 1 if "<answer>\n\n" in body["messages"][-1]["content"] else 5})
        return Response(400, "Filtered") if "picture 0:" in body["messages"][-1]["content"] else "Blue"

    write_rows(tmp_path / "new.jsonl", colour_rows(4))
    Secret(value="hush").save("tuneyard-key-localhost", overwrite=True)
    with chat_server(answer, key="hush") as server:
        url = server.url.replace("127.0.0.1", "localhost")
        judge = f"evaluate.judge={{model: judge, base_url: '{url}', key_block: tuneyard-key-localhost}}"
        settings = ["evaluate.metrics=judge", judge, "evaluate.judge.rubric=Rule #1: be right"]
        result = quickly("eval", f"big@{url}", "--data", "new.jsonl", *settings, "--json").json
    assert result["models"][0]["metrics"] == {"judge": 0.75, "stop_rate": 0.75}
    assert "refused 1 row" in result["warnings"][0] and "Rule #1: be right" in str(server.requests[-1])
    assert not any(b"hush" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs/absent"], "is not a run"),
        (["absent.gguf", "--data", "new.jsonl"], "There is no file absent.gguf"),
        (["big@URL"], "Name a file with --data"),
        (["big@127.0.0.1:8000/v1"], "needs http://"),
        (["big@api.example.com/v1"], "needs http://"),
        (["big@URL", "tester/other@v1.0/v2", "big@URL"], "/v1 is named more than once"),
        (["URL", "--data", "new.jsonl"], "NAME@URL"),
        (["big@URL", "--data", "absent.jsonl"], "--data: "),
        (["big@URL", "--data", "new.jsonl", "evaluate.metrics=[]"], "gives no loss"),
        (["big@URL", "--data", "new.jsonl", "evaluate.metrics=judge"], "needs evaluate.judge"),
        (["big@URL", "--data", "new.jsonl", "evaluate.slices=absent"], "absent"),
        (["big@URL", "--data", "new.jsonl"], "Every row was refused"),
    ],
)
def test_a_mistake_gets_one_plain_message(quickly, tmp_path, arguments, message):
    (tmp_path / "runs").mkdir()
    write_rows(tmp_path / "new.jsonl", colour_rows(2))
    with chat_server(lambda body: Response(400, "No such model")) as server:
        outcome = quickly("eval", *(word.replace("URL", server.url) for word in arguments))
    assert (outcome.code, outcome.out, message in outcome.err) == (2, "", True), outcome.err


@pytest.mark.parametrize("method", ["dpo", "vlm", "mlm", "speech"])
def test_a_stored_run_of_each_method_scores_as_it_did(method, quickly, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored/0.1.0-cases" / method, tmp_path, True, dirs_exist_ok=True)
    stored = json.loads((tmp_path / "expected.json").read_text())[0]
    assert quickly(*stored["command"]).code == 0  # tells the run where its files lie now
    assert quickly("export", "case", "merged").code == 0
    run, merged = quickly("eval", "case", "merged", "--json").json["models"]
    relative = {"loss", "reward_accuracy", "reward_margin"} if method == "dpo" else set()
    expected = {name: value for name, value in stored["metrics"]["after"].items() if name not in relative}
    assert not relative & run["metrics"].keys()
    for model in (run, merged):
        assert {name: model["metrics"][name] for name in expected} == pytest.approx(expected, rel=1e-2, abs=1e-3)


def test_predict_keeps_the_system_turn_and_tools_of_training_without_the_cache(tuneyard, tmp_path, monkeypatch):
    from tuneyard.methods.chat import prediction

    tokenizer = make_tokenizer(CHATML.read_text())
    base = save_model(tmp_path / "base", tokenizer=tokenizer, max_position_embeddings=1024)
    rows = [row | {"system": SYSTEM, "tools": TOOLS} for row in colour_rows(12)]
    prepared = prepare(load_recipe(write_colours(tmp_path, base, rows, system_prompt=None), ["train.max_steps=1"]))
    prepared.train()
    shutil.rmtree(tmp_path / "runs" / ".cache")
    prompts, generate = [], prediction.generate
    monkeypatch.setattr(prediction, "generate", lambda *given: prompts.append(given[2][0]) or generate(*given))

    def asked(model, *options):
        assert (outcome := tuneyard("predict", model, "Hi", "--max-new-tokens", 1, *options)).code == 0, outcome.err
        return tokenizer.decode(prompts[-1])

    def rendered(system, tools):
        turns = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": "Hi"}]
        return tokenizer.apply_chat_template(turns, tools=tools, tokenize=False, add_generation_prompt=True)

    other = [{"type": "function", "function": {"name": "listen"}}]
    (tmp_path / "tools.json").write_text(json.dumps(other))
    assert asked(prepared.run.folder) == rendered(SYSTEM, TOOLS)
    assert asked(prepared.run.folder, "--system", "Hush.", "--tools", "tools.json") == rendered("Hush.", other)
    assert asked(prepared.run.folder, "--system", "", "--tools", "") == asked("base") == rendered(None, None)
    assert asked(shutil.copytree(prepared.run.model, tmp_path / "adapter")) == rendered(None, None)


def test_a_run_that_stored_no_system_turn_gets_that_of_its_cached_rows(trained, tmp_path):
    """As in version 0.1.0."""
    shutil.copytree(trained.run.release_line.folder.parent, tmp_path / "runs", symlinks=True)
    run = type(trained.run)(tmp_path / "runs" / trained.run.release_line.name / trained.run.id)
    run.info().model_copy(update={"prompt_defaults": None}).save_in(run.folder)
    assert prompt_defaults(run) == PromptDefaults(system=SYSTEM)
    shutil.rmtree(tmp_path / "runs" / ".cache")
    assert prompt_defaults(run) == PromptDefaults()


def test_predict_asks_an_endpoint_and_names_the_columns_that_it_does_not_send(tuneyard, tmp_path):
    from PIL import Image

    Image.new("RGB", (4, 4)).save(tmp_path / "dot.png")
    rows = [{"prompt": "The sky?", "completion": "Blue", "mood": "calm", "id": 1}, {"prompt": "?", "image": "dot.png"}]
    with chat_server(lambda body: "Hello") as server:
        outcome = tuneyard("predict", f"big@{server.url}", "--file", write_rows(tmp_path / "ask.jsonl", rows))
    assert outcome.lines == [row | {"prediction": "Hello", "stopped": True} for row in rows]
    assert 'columns and keys: "mood" (1 row).' in outcome.err
    text, picture = sorted((body["messages"][0]["content"] for body in server.requests), key=lambda one: len(str(one)))
    assert text == "The sky?" and picture[0]["image_url"]["url"].startswith("data:image/png;base64,")


def test_predict_reads_the_key_block_only_for_an_endpoint_that_wants_a_key(tuneyard, monkeypatch):
    blocks, starts = {"tuneyard-key-127-0-0-1": "hush"}, []
    monkeypatch.setattr("tuneyard.tasks.runtime.secrets._load", lambda key, block, flow_run_id: blocks.get(block))
    monkeypatch.setattr("tuneyard.cli.prefect_server.require_server", lambda: starts.append(True))
    with chat_server(lambda body: "Hello") as server:
        assert (tuneyard("predict", f"big@{server.url}", "Hi").out, starts) == ("Hello\n", [])
        server.key = "hush"
        assert tuneyard("predict", f"big@{server.url}", stdin="Hi\nBye\n").out == "Hello\nHello\n"
        assert server.authorizations == [None, None, "Bearer hush", "Bearer hush"]
        blocks.clear()
        assert "Put it in TUNEYARD_KEY_127_0_0_1" in tuneyard("predict", f"big@{server.url}", "Hi").err
