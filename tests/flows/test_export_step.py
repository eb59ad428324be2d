"""`export` in a recipe: before training, before the gate, and with each change of release."""

import re
import shutil
import sys

import pytest

from support.engines import needs_engines
from support.tiny import colour_rows, save_model
from tuneyard.errors import UserError
from tuneyard.flows import pipeline, sft_flow
from tuneyard.launch import converters, gguf_export
from tuneyard.launch.engines import run_program
from tuneyard.recipes import MLMRecipe
from tuneyard.store.files import folder_hash
from tuneyard.store.runs import ReleaseLine
from tuneyard.tasks.promote import promote
from tuneyard.tasks.rollback import roll_back

LEARNS = ("lora.enabled=false", "train.max_steps=50", "train.learning_rate=0.005")
GGUF, REPO = "export.format=gguf", "tester/colours"

pytestmark = pytest.mark.usefixtures("plain_flows")


def quantiser_that_mutes_the_layers(name, command, *rest):
    """No real type does a tiny model enough harm."""
    harm = ["--override-kv", "llama.attention.layer_norm_rms_epsilon=float:1000"]
    run_program(name, [command[0], *harm * (name == "llama-quantize"), *command[1:]], *rest)


@needs_engines
def test_the_file_is_judged_and_follows_releases_and_rollbacks(sft_recipe, inline_jobs, hub, monkeypatch):
    def run(*overrides):
        inline_jobs.clear()
        return sft_flow(sft_recipe(*LEARNS, f"hub.repo_id={REPO}", *overrides))

    def released():
        link = releases.folder / "current-gguf"
        here = (link / "model.gguf").read_bytes() if link.is_symlink() else None
        files = hub.repos[REPO].files() if REPO in hub.repos else {}
        assert (files.get("model.gguf"), "Modelfile" in files) == (here, bool(here))
        return str(link.readlink()) if here else None

    releases = ReleaseLine.of(sft_recipe())
    with monkeypatch.context() as patch:
        patch.setattr(converters, "run_program", quantiser_that_mutes_the_layers)
        refused = run(GGUF, "export.quantize=q4_0")
    assert (refused.gate.verdict, refused.released, released()) == ("refused", False, None)
    assert "In llama-server, its exact_match is measurably worse" in refused.gate.reason

    first = run(GGUF)
    assert (first.run_id, first.released, inline_jobs) == (refused.run_id, True, ["gguf_source"])
    assert released() == f"{first.run_id}/gguf-q8_0"
    scored = {
        check.subject: check for check in first.gate.checks if (check.kind, check.metric) == ("export", "exact_match")
    }
    assert {name: (check.value, check.baseline_value) for name, check in scored.items()} == dict.fromkeys(
        ("answers in llama-server", "answers in Ollama"), (first.metrics.after["exact_match"],) * 2
    )
    for page in (hub.repos[REPO].files()["README.md"].decode(), (first.run_dir / "report.html").read_text()):
        assert re.search(r"(?s)GGUF q8\\?_0.*Unconverted.*llama.*Ollama.*same answer.*100\.0%", page)
    assert (run(GGUF).unchanged, inline_jobs) == (True, [])

    second = run("seed=1", "gate.safeguards=false", "gate.tolerance=1")
    assert (second.released, released()) == (True, None)
    roll_back(releases, None)
    assert released() == f"{first.run_id}/gguf-q8_0"


@needs_engines
def test_a_run_that_is_killed_while_it_exports_ends_the_same_and_its_promotion_releases_the_file(
    sft_recipe, inline_jobs, hub, monkeypatch, tmp_path
):
    recipe = sft_recipe("train.max_steps=1", GGUF, "gate.approval=manual", f"hub.repo_id={REPO}", rows=colour_rows(20))
    runs, link = tmp_path / "runs", tmp_path / "runs" / "colours" / "current-gguf"

    def copy_the_disk_before(module, name):
        """The copy is what a kill at that moment leaves."""
        function = getattr(module, name)

        def call(*arguments):
            if not (tmp_path / name).exists():
                shutil.copytree(runs, tmp_path / name, symlinks=True)
            return function(*arguments)

        monkeypatch.setattr(module, name, call)

    def outcome():
        result = sft_flow(recipe)
        names = {path.relative_to(runs) for path in runs.rglob("*") if not path.name.endswith(".lock")}
        return result.gate, names, folder_hash(result.run_dir / "gguf-q8_0")

    copy_the_disk_before(gguf_export, "move_into_place")
    copy_the_disk_before(pipeline, "gate")
    undisturbed = outcome()
    for moment, jobs in (("move_into_place", ["gguf_source"]), ("gate", [])):
        shutil.rmtree(runs)
        (tmp_path / moment).rename(runs)
        (tmp_path / moment).mkdir()
        inline_jobs.clear()
        assert (outcome(), inline_jobs) == (undisturbed, jobs)

    assert (undisturbed[0].verdict, link.is_symlink()) == ("waiting", False)
    promoted = promote(*ReleaseLine.of(recipe).runs())
    assert link.resolve() == promoted.run_dir / "gguf-q8_0"
    assert hub.repos[REPO].files()["model.gguf"] == (link / "model.gguf").read_bytes()


@pytest.mark.parametrize("missing", ["llama-quantize", "llama-server", "ollama"])
def test_a_missing_program_is_named_before_training(sft_recipe, inline_jobs, tuneyard, monkeypatch, missing):
    present = {"llama-quantize", "llama-server", "ollama"} - {missing}
    monkeypatch.setattr("shutil.which", lambda name: name if name in present else None)
    with pytest.raises(UserError, match=f"export.format: .*{missing} is not on the PATH. Install"):
        sft_flow(sft_recipe(GGUF))
    outcome = tuneyard("check", "colours.yaml", GGUF)
    assert (outcome.code, missing in outcome.err, inline_jobs) == (2, True, [])


def test_all_missing_programs_are_named_at_once(sft_recipe, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: None)
    with pytest.raises(UserError, match="llama-quantize, llama-server and ollama are not on the PATH") as refusal:
        converters.check_programs(sft_recipe(GGUF))
    assert [str(refusal.value).count(text) for text in ("Install llama.cpp", "Install Ollama", ".py")] == [1, 1, 1]


def test_the_package_that_llama_cpps_script_imports_late_is_named_before_training(sft_recipe, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(UserError, match="pip install sentencepiece"):
        converters.check_programs(sft_recipe(GGUF))


@needs_engines
def test_an_architecture_that_cannot_be_converted_is_named_before_training(sft_recipe, inline_jobs, tmp_path):
    with pytest.raises(UserError, match="cannot convert a OPTForCausalLM"):
        sft_flow(sft_recipe(GGUF, f"model.name={save_model(tmp_path / 'opt', 'opt', ffn_dim=8)}"))
    assert inline_jobs == []


def test_a_method_that_cannot_be_converted_is_named():
    with pytest.raises(UserError, match="the method mlm cannot be converted"):
        converters.check_programs(MLMRecipe(model={"name": "x"}, data={"train": "x"}))
