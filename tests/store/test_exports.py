"""Which file of a run counts as checked, and what an exported folder remembers of its run."""

import shutil

import pytest

from tuneyard.cli.export_gguf import export_and_show
from tuneyard.errors import UserError
from tuneyard.launch.serving import _llama_cpp
from tuneyard.store.exports import EngineResult, GGUFExport, GGUFFolder, checked_gguf, gguf_damage, link_release
from tuneyard.store.prompt_defaults import export_defaults, exported_defaults
from tuneyard.store.records import Check, PromptDefaults
from tuneyard.store.runs import Run

ANSWERS = EngineResult(engine="llama-server", rows=50, agreement=0.98, metrics={})
SCORED = GGUFExport(quantize="q8_0", converter="ollama", files={"model.gguf": 4}, engines=[ANSWERS])


def with_file(run_folder, own=SCORED):
    gguf = GGUFFolder.in_run(run_folder, "q8_0")
    SCORED.save_in(run_folder), own.save_in(gguf.folder), gguf.file.write_bytes(b"GGUF")
    return gguf


def test_a_file_that_was_not_scored_does_not_stand_in_for_one_that_was(tmp_path):
    assert with_file(tmp_path) == checked_gguf(tmp_path)
    with_file(tmp_path, SCORED.model_copy(update={"engines": []}))
    assert checked_gguf(tmp_path) is None
    assert "is not scored" in gguf_damage(tmp_path)


def test_a_file_that_was_cut_short_is_called_damaged_with_the_command_that_makes_it_again(tmp_path, caplog):
    run = tmp_path / "abc"
    assert gguf_damage(run) is None
    gguf = with_file(run)
    link_release(run)
    assert gguf_damage(run) is None
    gguf.file.write_bytes(b"GG")
    link_release(run)
    assert f"damaged or incomplete. `tuneyard export {run} --format gguf --quantize q8_0`" in caplog.text
    assert not (tmp_path / "current-gguf").is_symlink()


def test_exporting_again_leaves_the_file_that_passed_the_gate(tmp_path, capsys):
    gguf = with_file(tmp_path)
    export_and_show(None, None, tmp_path / "model", Run(tmp_path), "q8_0", gguf.folder, as_json=True)
    assert ('"agreement": 0.98' in capsys.readouterr().out, gguf.file.read_bytes()) == (True, b"GGUF")


def test_a_refused_file_is_not_made_again_to_be_served(tmp_path):
    worse = Check(kind="export", subject="answers", baseline="model", rows=50, passed=False, reason="It is worse.")
    SCORED.model_copy(update={"checks": [worse]}).save_in(tmp_path)
    with (
        pytest.raises(UserError, match="The q8_0 file is refused"),
        _llama_cpp(Run(tmp_path), tmp_path, tmp_path / "log"),
    ):
        pass


def test_an_exported_folder_is_asked_with_the_system_prompt_of_its_run(sft_recipe, tuneyard, tmp_path, monkeypatch):
    from support.steps import prepare
    from tuneyard.methods.chat import prediction
    from tuneyard.models.sources import resolve_source

    ours, asked, generate = prepare(sft_recipe("train.max_steps=1")), [], prediction.generate
    ours.train()

    def spy(model, tokenizer, prompts, *more):
        asked.append(tokenizer.decode(prompts[0]))
        return generate(model, tokenizer, prompts, *more)

    def is_told(*arguments):
        assert tuneyard("predict", *arguments, "Sky?", "--max-new-tokens", 1).code == 0
        return "<|im_start|>system\nYou name colours." in asked.pop()

    def pinned(folder):
        return resolve_source("model.name", str(folder), None, ours.recipe, None, True).commit

    monkeypatch.setattr(prediction, "generate", spy)
    assert tuneyard("export", ours.run.folder, "out").code == 0
    assert is_told("out") and not is_told("out", "--system", "")
    # As an earlier version wrote it. A run that started from that folder must keep its id after a new export.
    older = shutil.copytree("out", ours.run.merged_model, ignore=shutil.ignore_patterns("prompt_defaults.json"))
    assert is_told(older) and pinned(older) == pinned(tmp_path / "out")


def test_an_export_of_a_run_without_a_system_prompt_says_that_it_has_none(sft_recipe, tmp_path):
    from support.steps import prepare

    (out := tmp_path / "out").mkdir()
    assert exported_defaults(out) is None
    export_defaults(prepare(sft_recipe("data.system_prompt=null")).run, out)
    assert exported_defaults(out) == PromptDefaults()
