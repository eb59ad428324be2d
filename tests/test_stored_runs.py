"""Today's code opens what each release stored. The scripts in `stored/` made those runs."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from support.steps import prepare, relative_error, weights_in
from support.tiny import colour_rows, write_rows
from tuneyard.methods import encoding
from tuneyard.recipes import load_recipe

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("stored/*/expected.json"))
CASES = sorted(path.parent for path in Path(__file__).parent.glob("stored/*-cases/*/expected.json"))
assert RELEASES and CASES


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def expected(request, tmp_path):
    """Copies a release's files to the folder that `tuneyard` works in."""
    shutil.copytree(request.param, tmp_path, symlinks=True, dirs_exist_ok=True)
    return json.loads((tmp_path / "expected.json").read_text())


def test_the_runs_are_listed(expected, tuneyard):
    runs = tuneyard("runs", "--json").json["runs"]
    assert [(run["run_id"], run["status"]) for run in runs] == [
        (expected["released"], "current"),
        (expected["interrupted"], "unfinished"),
    ]
    assert (runs[0]["metrics"], runs[0]["gate"]["verdict"]) == (expected["metrics"], "passed")
    assert {"name", "run_dir", "created", "rows", "steps"} <= set(runs[0])
    assert "train.max_steps" in tuneyard("runs", expected["released"], expected["interrupted"]).out


def test_the_finished_run_is_reused_and_answers_as_it_did(expected, tuneyard, inline_jobs):
    result = tuneyard("run", "colours.yaml", "--json").json
    assert (result["run_id"], result["cached"], result["released"]) == (expected["released"], True, True)
    assert "train" not in inline_jobs
    assert result["metrics"]["after"] == pytest.approx(expected["metrics"], rel=1e-3)
    # Running the recipe has told the run where its base model lies now.
    answer = tuneyard("predict", "colours", expected["prompt"], "--max-new-tokens", 6, "--json").json
    assert answer["prediction"] == expected["answer"]


def test_the_interrupted_run_resumes_and_is_judged_against_the_release(expected, tuneyard, inline_jobs, tmp_path):
    # As above, for the release that the gate will load.
    assert tuneyard("run", "colours.yaml").code == 0
    result = tuneyard("run", "colours.yaml", *expected["overrides"], "--json").json
    assert (result["run_id"], result["resumed_from_step"]) == (expected["interrupted"], expected["stopped_after"])
    last = Path(result["run_dir"]) / "checkpoints" / f"checkpoint-{result['steps']}"
    assert relative_error(weights_in(last), weights_in(tmp_path / "undisturbed")) < 1e-3
    assert (result["gate"]["baseline"], result["gate"]["judged"]) == (expected["released"], True)


@pytest.mark.parametrize("case", CASES, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_each_methods_run_and_each_verdict_is_reused_and_stands(case, tuneyard, plain_flows, inline_jobs, tmp_path):
    shutil.copytree(case, tmp_path, symlinks=True, dirs_exist_ok=True)
    stored = json.loads((tmp_path / "expected.json").read_text())
    registry = (tmp_path / "runs/case/registry.json").read_bytes()
    trials = {}
    # The second time, the runs have been opened by today's code once.
    for run in stored * 2:
        printed = tuneyard(*run["command"], "--json").json
        result = printed.get("result", printed)
        trials |= {trial["run_id"]: "unfinished" for trial in printed.get("trials", ())}
        assert (result["run_id"], result["cached"], result["rescored"]) == (run["run_id"], True, False)
        for key, values in run["metrics"].items():
            assert result["metrics"][key] == values
        assert {key: result["gate"][key] for key in run["gate"]} == run["gate"]
    assert set(inline_jobs) <= {"prepare"}
    listed = {run["run_id"]: run["status"] for run in tuneyard("runs", "--json").json["runs"]}
    assert listed == trials | {run["run_id"]: run["status"] for run in stored}
    assert (tmp_path / "runs/case/registry.json").read_bytes() == registry
    assert tuneyard("export", "case", "exported").code == 0
    assert (tmp_path / "exported/model.safetensors").is_file()


def test_a_stored_refusal_stands_when_the_test_file_changes_with_the_upgrade(
    tuneyard, plain_flows, inline_jobs, tmp_path
):
    shutil.copytree(Path(__file__).parent / "stored/0.1.0-cases/verdicts", tmp_path, symlinks=True, dirs_exist_ok=True)
    stored = json.loads((tmp_path / "expected.json").read_text())
    assert tuneyard(*stored[0]["command"]).code == 0  # tells the release where its base model lies now
    write_rows(tmp_path / "test.jsonl", colour_rows(3, first=2000))
    result = tuneyard(*stored[2]["command"], "--json").json
    assert (result["run_id"], result["gate"]["verdict"], result["rows"]["test"]) == (stored[2]["run_id"], "refused", 3)
    assert "train" not in inline_jobs


@pytest.mark.parametrize(("case", "change"), [("dpo", "token"), ("verdicts", "length")])
def test_a_stored_run_is_not_reused_once_its_rows_come_out_differently(case, change, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "stored/0.1.0-cases" / case, tmp_path, symlinks=True, dirs_exist_ok=True)
    recipe = load_recipe(tmp_path / "case.yaml")
    encoder = encoding(recipe.method).encoder
    encode = encoder.encode

    def corrected(self, content):
        encoded = encode(self, content)
        encoded.record["ids"][0][-1] -= 1
        return replace(encoded, trained_tokens=encoded.trained_tokens + (change == "length"))

    monkeypatch.setattr(encoder, "encode", corrected)
    assert prepare(recipe).run.id not in (tmp_path / "expected.json").read_text()


@pytest.mark.parametrize("name", ["registry.json", "run.json", "result.json"])
def test_a_newer_format_is_refused_and_left_alone(expected, tuneyard, tmp_path, name):
    file = next(tmp_path.rglob(name))
    newer = json.dumps(json.loads(file.read_text()) | {"format_version": 1000})
    file.write_text(newer)
    outcome = tuneyard("runs")
    assert (outcome.code, file.read_text()) == (2, newer)
    assert f"{name} was written by a newer Tuneyard" in outcome.err


@pytest.mark.parametrize("folder", RELEASES + CASES, ids=lambda folder: folder.name)
def test_the_stored_files_are_small_and_name_no_machines_folders(folder):
    files = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    assert sum(map(len, files.values())) < (1_600_000 if folder in CASES else 750_000)
    assert not [file for file, content in files.items() if re.search(rb"/(work|root|home|Users)/", content)]
