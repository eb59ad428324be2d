"""`tuneyard export --format gguf` on tiny models, with the real converters and engines."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest

from support.engines import needs_engines
from support.steps import Channel, prepare
from support.templates import assistant, call, tokenizer_for, user
from support.tiny import CHATML, colour_rows, save_model, write_colours
from tuneyard.errors import TuneyardError
from tuneyard.launch import converters, gguf_export
from tuneyard.launch.engine_trials import llama_server_options
from tuneyard.launch.engines import llama_server, ollama_import, ollama_server
from tuneyard.models.modelfile import Layout
from tuneyard.recipes import load_recipe
from tuneyard.store.exports import GGUFExport, GGUFFolder
from tuneyard.store.files import folder_hash
from tuneyard.store.temporary import remove_abandoned_folders
from tuneyard.worker.__main__ import run_job

LEARNS = ("lora.enabled=false", "train.max_steps=50", "train.learning_rate=0.005")


def trained(folder, *overrides, rows=None, tokenizer=None, **recipe):
    base = save_model(folder / "base", tokenizer=tokenizer, rope_theta=300.0)
    prepared = prepare(load_recipe(write_colours(folder, base, rows, **recipe), overrides))
    prepared.train()
    return prepared.run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("colours"), *LEARNS)


@pytest.fixture
def export(tuneyard, tmp_path):
    return lambda source, *flags: tuneyard("export", source, tmp_path / "out", "--format", "gguf", *flags)


def spoil(monkeypatch, name, change):
    """Changes a config of the merged model on its way to the converter."""

    def convert(model, file, log):
        (model / name).write_text(json.dumps(change(json.loads((model / name).read_bytes()))))
        (model / "chat_template.jinja").unlink()
        converters.convert(model, file, log)

    monkeypatch.setattr(gguf_export, "convert", convert)


@needs_engines
def test_both_engines_give_the_models_answers(run, export, tmp_path):
    before = folder_hash(run.folder)
    printed = export(run.folder, "--quantize", "Q8_0", "--json").json
    out = tmp_path / "out"
    assert printed == {"model_dir": str(out), "file": str(out / "model.gguf"), "agreement": 1.0}
    assert (out / "model.gguf").stat().st_size < (run.model / "model.safetensors").stat().st_size / 3
    lines = (out / "Modelfile").read_text().splitlines()
    assert 'SYSTEM """You name colours."""' in lines
    assert {line.split('"')[1] for line in lines if line.startswith("PARAMETER stop")} == {"<|im_end|>", "</s>"}
    record = GGUFExport.stored_in(out)
    assert [engine.engine for engine in record.engines] == ["llama-server", "Ollama"]
    assert record.metrics == record.engines[0].metrics == record.engines[1].metrics
    assert record.metrics["exact_match"] > 0.9
    assert folder_hash(run.folder) == before
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@needs_engines
def test_both_engines_apply_the_models_repetition_penalty(run, tmp_path):
    """One below 1 rewards repeating, and so makes the answers depend on it."""
    model = shutil.copytree(run.model, tmp_path / "model")
    config = json.loads((model / "generation_config.json").read_bytes())
    (model / "generation_config.json").write_text(json.dumps(config | {"repetition_penalty": 0.01}))
    gguf, log, here = GGUFFolder(tmp_path / "out"), tmp_path / "log", partial(run_job, channel=Channel())
    gguf_export.export_gguf(
        gguf_export.Conversion(run.recipe(), run.info().start, model, "f16", log, here), gguf.folder
    )
    question = {"model": "model", "messages": [user("Hello")], "temperature": 0, "max_tokens": 6}
    with ollama_server(tmp_path / "ollama", log) as ollama, llama_server(gguf.file, log) as llama:
        ollama_import(ollama, "model", gguf.modelfile, log)
        gguf.modelfile.write_text(re.sub(r"repeat_last_n \d+", "repeat_last_n -1", gguf.modelfile.read_text()))
        ollama_import(ollama, "older", gguf.modelfile, log)
        asked = [(ollama, {}), (ollama, {"model": "older"}), (llama, llama_server_options(0.01)), (llama, {})]
        answers = [server.post("/v1/chat/completions", question | own)["choices"][0] for server, own in asked]
    in_ollama, older, in_llama, without = (answer["message"]["content"].strip() for answer in answers)
    assert in_ollama == older == in_llama != without


@needs_engines
def test_a_spoiled_template_is_refused(run, export, tmp_path, monkeypatch):
    spoiled = CHATML.replace("<|im_end|>\n", "<|im_end|>")
    spoil(monkeypatch, "tokenizer_config.json", lambda config: config | {"chat_template": spoiled})
    outcome = export(run.folder)
    assert (outcome.code, list(tmp_path.iterdir())) == (1, [])
    assert "llama-server turns" in outcome.err
    assert "Its chat template differs" in outcome.err


@needs_engines
def test_a_spoiled_template_in_the_modelfile_is_refused(run, export, tmp_path, monkeypatch):
    right = Layout.go_template
    monkeypatch.setattr(Layout, "go_template", lambda layout: right(layout).replace("assistant\\n", "assistant "))
    outcome = export(run.folder)
    assert (outcome.code, list(tmp_path.iterdir())) == (1, [])
    assert "Ollama turns" in outcome.err


@needs_engines
def test_a_spoiled_rotary_base_is_refused(run, export, tmp_path, monkeypatch):
    def with_the_default_base(config):
        return config | {"rope_theta": 1e4, "rope_parameters": config["rope_parameters"] | {"rope_theta": 1e4}}

    spoil(monkeypatch, "config.json", with_the_default_base)
    outcome = export(run.folder)
    assert (outcome.code, list(tmp_path.iterdir())) == (1, [])
    assert "rotary base" in outcome.err


@needs_engines
@pytest.mark.parametrize(
    ("name", "system", "overrides"),
    [
        ("llama3_2", "You name colours.", ()),  # writes BOS and the date, and trims each turn
        ("qwen3", 'Say "{{ .Prompt }}", """ or\t"blue"', ("data.template_kwargs={enable_thinking: false}",)),
    ],
)
def test_real_chat_templates_give_the_same_tokens_in_both_engines(tmp_path, export, name, system, overrides):
    rows = [row | {"prompt": f" {row['prompt']}\n"} for row in colour_rows(30)]
    tokenizer = tokenizer_for(name, add_bos=True)
    run = trained(tmp_path, "train.max_steps=1", *overrides, rows=rows, tokenizer=tokenizer, system_prompt=system)
    assert export(run.folder, "--quantize", "f16").code == 0
    assert {"prompts in llama-server", "prompts in Ollama"} <= {
        check.subject for check in GGUFExport.stored_in(tmp_path / "out").checks
    }


@needs_engines
def test_a_model_that_is_given_tools_gets_no_modelfile(tmp_path, export):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "weather", "description": "Sky.", "parameters": parameters}}]
    turns = [assistant("", tool_calls=[call()]), {"role": "tool", "content": "blue"}, assistant("It is blue.")]
    rows = [{"messages": [user(f"Picture {number}?"), *turns], "tools": tools} for number in range(20)]
    run = trained(tmp_path, "train.max_steps=1", "data.chat_template=chatml", rows=rows)
    outcome = export(run.folder, "--quantize", "f16")
    assert outcome.code == 0, outcome.err
    assert "No Modelfile is written: Ollama's templates cannot write tools" in outcome.err
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["export.json", "model.gguf"]


@needs_engines
def test_a_run_whose_rows_are_gone_is_checked_on_probes_and_has_no_agreement(tmp_path, export):
    run = trained(tmp_path, "train.max_steps=1", rows=colour_rows(20))
    shutil.rmtree(tmp_path / "runs" / ".cache")
    (tmp_path / "rows.jsonl").unlink()
    outcome = export(run.folder, "--json")
    assert outcome.json["agreement"] is None
    assert "answers were not scored" in outcome.err
    assert Path(outcome.json["file"]).is_file()


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--quantize", "q8_0"], "needs --format gguf"), (["--format", "gguf", "--quantize", "q9"], "q4_k_m")],
)
def test_a_wrong_type_is_refused_at_once(tuneyard, flags, message):
    outcome = tuneyard("export", "anything", *flags)
    assert (outcome.code, message in outcome.err) == (2, True)


@pytest.mark.parametrize("flags", [[], ["--format", "gguf"]])
@pytest.mark.parametrize("out", ["rows.jsonl/out", "rows.jsonl/a/b", "n" * 300])
def test_a_folder_that_cannot_be_made_is_refused_in_one_line(run, tuneyard, tmp_path, out, flags):
    (tmp_path / "rows.jsonl").touch()
    outcome = tuneyard("export", run.folder, tmp_path / out, *flags)
    assert (outcome.code, outcome.err.count("\n"), "cannot be made" in outcome.err) == (2, 1, True), outcome.err


@pytest.mark.parametrize(("message", "logs"), [("It is broken.", 0), ("It failed. See {}.", 1)])
def test_a_failed_export_leaves_only_a_log_that_it_names_and_clears_up_after_a_killed_one(
    run, export, tmp_path, monkeypatch, message, logs
):
    def fail(conversion, *_):
        conversion.log.write_text("It began.")
        raise TuneyardError(message.format(conversion.log))

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("tuneyard.cli.export_gguf.check_programs", lambda *_: None)
    monkeypatch.setattr("tuneyard.cli.export_gguf.check_architecture", lambda *_: None)
    monkeypatch.setattr("tuneyard.launch.gguf_export._convert", fail)
    (tmp_path / ".partial-0123abcd-out" / "model").mkdir(parents=True)
    assert export(run.folder).code == 1
    remove_abandoned_folders()
    assert (len([*tmp_path.rglob("*.log")]), [*tmp_path.glob(".partial-*")]) == (logs, [])


def test_the_next_command_deletes_the_log_of_a_killed_export(run, export, tmp_path, monkeypatch):
    def leave_what_a_kill_would(conversion, *_):
        conversion.log.write_text("It began.")
        shutil.copytree(tmp_path / "before", tmp_path / "after")
        raise TuneyardError("It was killed.")

    (tmp_path / "before").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "before"))
    monkeypatch.setattr("tuneyard.cli.export_gguf.check_programs", lambda *_: None)
    monkeypatch.setattr("tuneyard.cli.export_gguf.check_architecture", lambda *_: None)
    monkeypatch.setattr("tuneyard.launch.gguf_export._convert", leave_what_a_kill_would)
    export(run.folder)
    assert [*(tmp_path / "after").rglob("*.log")]
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "after"))
    remove_abandoned_folders()
    assert [*(tmp_path / "after").iterdir()] == []
