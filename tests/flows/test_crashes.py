"""A few of the kills of benchmarks/crashes.py, and the faults that need no kill."""

import errno
import runpy
from pathlib import Path

import pytest
import torch

from support.steps import prepare, relative_error
from tuneyard.errors import Interrupted, UserError
from tuneyard.flows import sft_flow
from tuneyard.training import schedule

CRASHES = Path(__file__).parents[2] / "benchmarks" / "crashes.py"


def test_a_run_that_is_killed_at_a_save_and_in_a_push_ends_with_the_same_bits(tmp_path, prefect_server):
    script = runpy.run_path(str(CRASHES))
    kill = script["Kill"]
    script["write_recipe"]("mlm", tmp_path / "mlm")
    kills = [kill("save", "trainer", step=20), kill("push", "flow", request="commit")]
    outcome = script["compare"](tmp_path / "mlm", kills)
    assert [outcome[name] for name in ("resumed", "same_weights", "same_metrics", "published_once")] == [True] * 4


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
