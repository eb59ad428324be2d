"""A few of the kills of benchmarks/crashes.py, and the faults that need no kill."""

import errno
import json
from dataclasses import replace

import pytest
import torch

from support.benchmarks import benchmark
from support.killer import Blow
from support.steps import prepare, relative_error
from support.tiny import colour_rows
from tuneyard.errors import Interrupted, UserError
from tuneyard.flows import sft_flow
from tuneyard.training import schedule

crashes, plans = benchmark("crashes"), benchmark("crash_plan")


def kills_at(bench, **victims):
    """victims["flow"] is part of a moment. The kill falls on the first such moment."""
    kills = [
        plans.Kill("at a moment", next(one for one in bench.calm.moments if part in one[0]), Blow(victim))
        for victim, part in victims.items()
    ]
    return plans.Plan(kills)


def test_a_run_that_is_killed_at_a_save_and_in_a_push_ends_with_the_same_bits(warm_python, tmp_path, prefect_server):
    scenario = replace(crashes.SCENARIOS["mlm"], with_prefect=True)
    with crashes.bench("mlm", scenario, warm_python, tmp_path / "mlm") as bench:
        outcome = bench.strike(plan=kills_at(bench, job="checkpoint-6/trainer_state.json", flow="Hub commit"))
        repo = bench.world.hub.repos["tester/tiny"]
    assert ([kill["victim"] for kill in outcome.kills], outcome.problems) == (["job", "flow"], [])
    model = tmp_path / "mlm/runs/tiny/current"
    assert 0 < json.loads((model.resolve().parent / "training.json").read_text())["resumed_from_step"] < 6
    assert repo.files()["model.safetensors"] == (model / "model.safetensors").read_bytes()
    assert (len(repo.branches["main"]), len(repo.tags)) == (2, 1)


def test_the_benchmark_passes_seeded_kills_and_notices_each_fault(warm_python, tmp_path):
    scenario = replace(crashes.SCENARIOS["sft"], kills=3)
    with crashes.bench("sft", scenario, warm_python, tmp_path / "sft") as bench:
        seeded = bench.strike(seed=0)
        assert seeded.kills and not seeded.problems
        # Each falls between a piece of work and the clearing up after it. The repeat finds the work done.
        late = kills_at(bench, all="delete runs/.cache/snapshots", flow="checkpoints/.partial-checkpoint-4")
        assert (len((outcome := bench.strike(plan=late)).kills), outcome.problems) == (2, [])
        for fault, moment, sign in [
            ("forget_random_state", "step 5", "checkpoint-8/adapter_model.safetensors: "),
            ("keep_partial_files", "rename runs/tiny/registry.json", "registry.json is left"),
        ]:
            assert sign in "".join(bench.strike(fault=fault, plan=kills_at(bench, all=moment)).problems)


def test_a_process_that_outlives_its_command_is_noticed(warm_python, tmp_path):
    leaves_one = "import subprocess, sys; subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'])"
    ended = warm_python.run("-c", leaves_one, cwd=tmp_path, patience=0.5)
    assert (ended.code, bool(ended.left), warm_python.processes()) == (0, True, [])


def test_data_whose_preparation_was_killed_at_its_end_is_deleted_once_it_is_old(sft_recipe, monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("tuneyard.worker.prepare.drop_old_versions", lambda *_: 1 / 0)
        prepare(sft_recipe(rows=colour_rows(20)))
    (first,) = (tmp_path / "runs/.cache/data").glob("[!.]*/")
    for count in (21, 22):
        assert first.is_dir()
        prepare(sft_recipe(rows=colour_rows(count)))
    assert not first.exists()


def test_the_metrics_file_has_reached_a_checkpoint_when_that_appears(sft_recipe, monkeypatch):
    prepared = prepare(sft_recipe("train.max_steps=3", "train.save_steps=2", "train.logging_steps=1"))
    last_steps = []

    def upload(tracking, checkpoint):
        last_steps.append(prepared.run.metrics.read_text().split()[-1].partition(",")[0])

    monkeypatch.setattr("tuneyard.training.tracking.Tracking.upload", upload)
    prepared.train()
    assert last_steps[-2:] == ["2", "3"]


def test_a_full_disk_keeps_the_last_checkpoint(sft_recipe, monkeypatch):
    straight, struck = (prepare(sft_recipe("train.max_steps=4", "train.save_steps=2", f"name={name}")) for name in "ab")
    straight.train()
    save = torch.save

    def until_full(values, path):
        if "checkpoint-4" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        save(values, path)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(torch, "save", until_full)
        struck.train()
    assert struck.train().resumed_from_step == 2
    assert relative_error(struck.weights(), straight.weights()) == 0


def test_changed_settings_do_not_resume_a_checkpoint_and_the_keys_are_named(sft_recipe, inline_jobs, caplog):
    with pytest.raises(Interrupted):
        prepare(sft_recipe("train.max_steps=4")).train(stop_after=2)
    result = sft_flow(sft_recipe("train.max_steps=2", "seed=1", "evaluate.max_new_tokens=2"))
    assert result.resumed_from_step is None
    assert "is not resumed: it differs in seed, train.max_steps." in caplog.text


def test_a_checkpoint_is_taken_by_the_clock(sft_recipe, monkeypatch):
    monkeypatch.setattr(schedule, "SECONDS_BETWEEN_SAVES", 0)
    prepared = prepare(sft_recipe("train.max_steps=3", "train.save_total_limit=9"))
    prepared.train()
    assert sorted(path.name for path in prepared.run.checkpoints.iterdir()) == [f"checkpoint-{n}" for n in (1, 2, 3)]


def test_a_checkpoint_of_a_newer_format_is_refused_and_kept(sft_recipe):
    prepared = prepare(sft_recipe("train.max_steps=4"))
    with pytest.raises(Interrupted):
        prepared.train(stop_after=2)
    manifest = prepared.run.checkpoints / "checkpoint-2" / "tuneyard.json"
    manifest.write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="newer Tuneyard"):
        prepared.train()
    assert manifest.is_file()
