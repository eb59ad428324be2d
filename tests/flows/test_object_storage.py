"""Whole commands with `output_dir` on a real S3 server. A machine is a work folder of its own."""

import json
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from importlib import import_module

import psutil
import pytest

from support.killer import NO_PREFECT
from support.s3_server import SECRET_KEY, s3_server
from support.steps import prepare
from support.tiny import COLOURS, colour_rows, write_rows
from tuneyard.flows import pipeline, promote_flow, retrain_flow, rollback_flow, sft_flow
from tuneyard.store import journal
from tuneyard.store.mirror import stored_files
from tuneyard.store.runs import find_run

QUICK = ("evaluate.max_new_tokens=2", "evaluate.max_rows=12", "gate.metric=loss")
WEIGHTS = "adapter_model.safetensors"
WRONG = dict(zip(COLOURS, reversed(COLOURS.values()), strict=True))

# The command, with its jobs in its own process. Training stands still after step 5, so the kill finds it there.
STALLING = """
import sys, time
from support.steps import Channel
from tuneyard.cli.main import main
from tuneyard.launch import launcher, warm
from tuneyard.store import journal
from tuneyard.worker.__main__ import run_job

class Stalling(Channel):
    def progress(self, progress):
        time.sleep(600 if progress.is_training and progress.done == 5 else 0)

journal.LEASE_SECONDS = 4
warm.start_early = lambda recipe: None
launcher._launch = lambda assignment, *_: run_job(assignment.jobs[0], Stalling())
main(sys.argv[1:])
"""


@pytest.fixture
def s3(monkeypatch, plain_flows):
    with s3_server(monkeypatch) as server:
        yield server


@pytest.fixture
def machine(monkeypatch, tmp_path, s3):
    """machine("b") moves the test to that machine."""

    def move_to(name):
        monkeypatch.setenv("TUNEYARD_WORK_DIR", str(tmp_path / "machines" / name))
        s3.requests.clear()
        return tmp_path / "machines" / name

    move_to("a")
    return move_to


def stored_checkpoints(run_url):
    run = find_run(run_url)
    return sorted({name.split("/")[1] for name in stored_files(run.checkpoints)}) if run else []


def releases(s3):
    return [release["run_id"] for release in json.loads(s3.read("colours/registry.json"))["releases"]]


def test_a_run_that_is_killed_and_loses_its_disk_ends_with_the_undisturbed_weights(
    sft_recipe, s3, machine, tuneyard, tmp_path, warm_python
):
    settings = (*QUICK, "train.max_steps=8", "train.save_steps=2", "train.save_total_limit=1", "lora.dropout=0.1")
    settings += ("train.keep=last", "data.validation_fraction=0")
    undisturbed = prepare(sft_recipe(*settings))
    undisturbed.train()
    command = ["run", str(tmp_path / "colours.yaml"), *settings, f"output_dir={s3.url}"]
    url, disk = f"{s3.url}/colours/{undisturbed.run.id}", machine("spot")
    flow = warm_python.start("-c", STALLING, *command, cwd=tmp_path, preludes=[NO_PREFECT])
    try:
        machine("laptop")
        while stored_checkpoints(url) != ["checkpoint-4"]:
            assert psutil.pid_exists(flow)
            time.sleep(0.5)
        assert [run["status"] for run in tuneyard("runs", s3.url, "--json").json["runs"]] == ["running"]
    finally:
        with suppress(ProcessLookupError):
            os.kill(flow, signal.SIGKILL)
        ended = warm_python.wait()
    assert ended.code == -signal.SIGKILL
    shutil.rmtree(disk)

    machine("next spot")
    result = tuneyard(*command, "--json").json
    assert (result["resumed_from_step"], result["model_dir"], result["released"]) == (4, f"{url}/model", True)
    assert s3.files.cat_file(f"{url}/model/{WEIGHTS}") == (undisturbed.run.model / WEIGHTS).read_bytes()
    assert stored_checkpoints(url) == ["checkpoint-8"]


def test_checkpoints_that_were_pruned_just_before_a_kill_are_deleted_in_the_store(sft_recipe, s3, machine):
    settings = ("train.max_steps=2", "train.save_steps=1", "data.validation_fraction=0", "data.test_fraction=0")
    first = sft_flow(sft_recipe(*settings, f"output_dir={s3.url}"))
    url = f"{s3.url}/colours/{first.run_id}"
    assert stored_checkpoints(url) == ["checkpoint-1", "checkpoint-2"]
    shutil.rmtree(first.run_dir / "checkpoints" / "checkpoint-1")
    assert sft_flow(sft_recipe(*settings, f"output_dir={s3.url}", "train.save_total_limit=1")).cached
    assert stored_checkpoints(url) == ["checkpoint-2"]


def test_a_replaced_runs_result_is_stored_if_a_kill_came_before_its_upload(sft_recipe, s3, machine, monkeypatch):
    settings = (*QUICK, "train.max_steps=1", "gate.tolerance=9", f"output_dir={s3.url}")
    first, second = (sft_recipe(*settings, f"seed={seed}") for seed in (1, 2))
    name = f"colours/{sft_flow(first).run_id}/result.json"
    with monkeypatch.context() as patch:
        patch.setattr("tuneyard.store.leases._was_changed", lambda *_: False)
        assert sft_flow(second).released
    assert json.loads(s3.read(name))["status"] == "current"
    sft_flow(second)
    assert json.loads(s3.read(name))["status"] == "replaced"


@pytest.mark.parametrize("loser_is_worse", [False, True], ids=["both survive", "a worse loser is refused"])
def test_the_loser_of_a_race_is_judged_again_against_the_winner(
    sft_recipe, s3, machine, monkeypatch, tmp_path, loser_is_worse
):
    """Machine a passes the gate as a first release, and freezes. Machine b takes its lease and releases."""
    test = write_rows(tmp_path / "test.jsonl", colour_rows(12, first=5000))
    settings = (*QUICK, f"data.test={test}", f"output_dir={s3.url}")
    short, long = (sft_recipe(*settings, f"train.max_steps={steps}") for steps in (3, 12))
    loser, winner = (short, long) if loser_is_worse else (long, short)
    release, results = pipeline.release, []

    def after_the_other(recipe, run, trained, verdict):
        with monkeypatch.context() as patch:
            patch.setattr(pipeline, "release", release)
            if not results:
                assert (verdict.passed, verdict.baseline) == (True, "starting model")
                patch.setattr(journal, "LEASE_SECONDS", 2)
                machine("b")
                results.append(sft_flow(winner))
                machine("a")
        return release(recipe, run, trained, verdict)

    monkeypatch.setattr(pipeline, "release", after_the_other)
    second, first = sft_flow(loser), results[0]
    assert (first.released, second.gate.baseline, second.released) == (True, first.run_id, not loser_is_worse)
    assert releases(s3) == [first.run_id, second.run_id][: 1 if loser_is_worse else 2]


def test_every_command_works_from_a_machine_that_has_nothing(sft_recipe, s3, machine, tuneyard, hub, tmp_path):
    test = write_rows(tmp_path / "test.jsonl", colour_rows(12, first=5000))
    line, settings = f"{s3.url}/colours", (*QUICK, f"data.test={test}", f"output_dir={s3.url}")
    first = retrain_flow(sft_recipe(*settings, "train.max_steps=3"))
    weights = (first.model_dir / WEIGHTS).read_bytes()

    machine("idle night")
    assert retrain_flow(sft_recipe(*settings, "train.max_steps=3")).cached
    assert s3.weights_fetched() == []

    machine("second night")
    second = retrain_flow(sft_recipe(*settings, "train.max_steps=6"), start_from="release")
    assert (releases(s3), s3.weights_fetched()) == ([first.run_id, second.run_id], [first.run_id])
    assert f"adapter: {line}/{first.run_id}/model\n" in s3.read(f"colours/{second.run_id}/recipe.yaml").decode()
    assert not [name for name in s3.names(f"colours/{first.run_id}") if name.endswith(".pt")], "pruned"

    machine("bad night")
    write_rows(test, colour_rows(12, first=6000))
    third = retrain_flow(sft_recipe(*settings, "train.max_steps=1", rows=colour_rows(120, answers=WRONG)))
    assert (third.released, s3.weights_fetched()) == (False, [second.run_id])

    machine("list")
    listed = {run["run_dir"]: run["status"] for run in tuneyard("runs", s3.url, "--json").json["runs"]}
    assert [listed[f"{line}/{one.run_id}"] for one in (first, second)] == ["replaced", "current"]
    assert tuneyard("check", "colours.yaml", *settings, "--json").json["rows_read"]
    machine("promote in the UI")
    assert promote_flow.fn(line, third.run_id).released
    machine("rollback in the UI")
    assert rollback_flow.fn(line).run_id == second.run_id
    machine("promote")
    assert tuneyard("promote", f"{line}/{third.run_id}", "--json").json["released"]
    machine("rollback")
    assert tuneyard("rollback", line, "--to", first.run_id, "--json").json["run_dir"] == f"{line}/{first.run_id}"
    assert s3.weights_fetched() == []
    assert json.loads(s3.read(f"colours/{third.run_id}/result.json"))["released"] is False

    machine("second night")  # it still has the release that was rolled back
    assert find_run(f"{line}/current").id == first.run_id
    machine("predict")
    assert tuneyard("predict", line, "What colour is the sky?", "--max-new-tokens", 2).code == 0
    assert s3.weights_fetched() == [first.run_id]
    machine("eval")
    compared = tuneyard("eval", line, f"{line}/{third.run_id}", "--json").json
    assert [model["run_id"] for model in compared["models"]] == [first.run_id, third.run_id]
    assert compared["models"][0]["metrics"]["loss"] != compared["models"][1]["metrics"]["loss"]
    assert third.run_id.encode() in s3.files.cat_file(compared["report"])
    machine("export")
    merged = tuneyard("export", f"{line}/{first.run_id}/model", "--json").json["model_dir"]
    assert s3.files.exists(f"{merged}/model.safetensors")
    machine("predict from the export")
    assert tuneyard("predict", merged, "What colour is the sky?", "--max-new-tokens", 2).code == 0
    machine("push")
    assert tuneyard("push", line, "hub.repo_id=colours").code == 0
    assert hub.repos["tester/colours"].files()[WEIGHTS] == weights
    assert json.loads(s3.read("colours/hub.json"))["repos"]["colours"]["run_id"] == first.run_id
    for name, adapter in {"by name": "colours", "by URL": line}.items():
        machine(name)
        start = prepare(sft_recipe(*settings, "name=onward", f"model.adapter={adapter}")).start
        assert (start.adapter.path / WEIGHTS).read_bytes() == weights

    for name, content in s3.objects().items():
        assert SECRET_KEY.encode() not in content
        is_for_readers = name.endswith((".json", ".yaml", ".html")) and "/." not in name
        assert not is_for_readers or str(tmp_path / "machines").encode() not in content, name


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no conditions", "cannot write conditionally"),
        ("no bucket", "does not exist"),
        ("no rights", "refuses access"),
        ("no s3fs", "pip install"),
    ],
)
@pytest.mark.parametrize("command", ["run", "check"])
def test_a_store_that_will_not_do_is_refused_before_training(
    sft_recipe, s3, machine, tuneyard, inline_jobs, monkeypatch, command, fault, message
):
    sft_recipe()
    s3.ignores_conditions = fault == "no conditions"
    s3.fault = lambda method, path, body: 403 if fault == "no rights" and method == "PUT" else None
    url = "s3://absent/runs" if fault == "no bucket" else s3.url
    with monkeypatch.context() as patch:
        if fault == "no s3fs":
            patch.setitem(sys.modules, "s3fs", None)
            patch.delitem(import_module("fsspec.registry")._registry, "s3")
        outcome = tuneyard(command, "colours.yaml", f"output_dir={url}")
    assert (outcome.code, inline_jobs, s3.names()) == (2, [], [])
    assert message in outcome.err
    assert SECRET_KEY not in outcome.err


def test_machines_that_train_together_are_told_to_share_a_work_folder(sft_recipe, tuneyard, monkeypatch):
    sft_recipe()
    monkeypatch.delenv("TUNEYARD_WORK_DIR", raising=False)
    outcome = tuneyard("join", "colours.yaml", "output_dir=memory://team/runs")
    assert (outcome.code, "Set TUNEYARD_WORK_DIR" in outcome.err) == (2, True)
