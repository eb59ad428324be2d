"""A data file that is written to while a run reads it."""

import hashlib
import json
import os
import threading
import time

import pytest

from support.tiny import colour_rows, write_rows
from tuneyard.data.files import snapshots
from tuneyard.data.inputs import data_files, inputs_key
from tuneyard.errors import TransientError
from tuneyard.flows import retrain_flow
from tuneyard.launch import launcher
from tuneyard.methods import row_format
from tuneyard.models.sources import resolve_start
from tuneyard.tasks.prepare_data import prepare_data


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def test_a_feed_that_grows_during_every_step_is_prepared_and_trained_once(
    sft_recipe, plain_flows, inline_jobs, tmp_path, monkeypatch
):
    recipe, feed = sft_recipe("train.max_steps=1", "evaluate.metrics=[]"), tmp_path / "rows.jsonl"
    found, run_here = feed.read_bytes(), launcher._launch

    def grow_then_run(*arguments):
        assert len(inline_jobs) < 4
        append(feed, json.dumps(colour_rows(1, 500 + len(inline_jobs))[0]) + "\n")
        run_here(*arguments)

    monkeypatch.setattr(launcher, "_launch", grow_then_run)
    result = retrain_flow(recipe)
    assert inline_jobs == ["prepare", "train", "evaluate"]
    info = json.loads((result.run_dir / "run.json").read_text())
    assert (info["data"]["rows_read"], *info["data"]["files"].values()) == (120, hashlib.sha256(found).hexdigest())
    assert list((tmp_path / "runs/.cache/snapshots").iterdir()) == []


@pytest.mark.parametrize("change", ["a line is finished later", "a line is never finished", "the file is replaced"])
def test_the_key_is_that_of_the_rows_that_were_read(sft_recipe, inline_jobs, tmp_path, change):
    recipe, feed = sft_recipe(), tmp_path / "rows.jsonl"
    line, start = json.dumps(colour_rows(1, 500)[0]) + "\n", resolve_start(recipe)
    read = feed.read_text()
    append(feed, line[:30])
    files = data_files(recipe)
    if change == "a line is finished later":
        threading.Timer(0.5, append, (feed, line[30:])).start()
    elif change == "a line is never finished":
        os.utime(feed, (0, time.time() - 60))
        read = feed.read_text()
    else:
        read = write_rows(feed, colour_rows(130, 1000)).read_text()
    data = prepare_data.__wrapped__(recipe, start, files)
    assert data.summary.rows_read == len(read.splitlines())
    assert sum(data.summary.dropped.values()) == (change == "a line is never finished")
    feed.write_text(read)
    assert data.inputs_key == inputs_key(recipe, start, data_files(recipe), row_format("sft"))


def test_a_large_quiet_file_is_copied_only_after_it_changed_while_it_was_read(
    sft_recipe, inline_jobs, tmp_path, monkeypatch
):
    recipe, feed, run_here, read = sft_recipe(), tmp_path / "rows.jsonl", launcher._launch, []
    monkeypatch.setattr(snapshots, "_LARGE_BYTES", 1000)
    os.utime(feed, (0, time.time() - 3600))
    start, files = resolve_start(recipe), data_files(recipe)

    def grow_then_run(assignment, *rest):
        read.extend(assignment.jobs[0].files["train"][0].paths)
        append(feed, json.dumps(colour_rows(1, 500 + len(read))[0]) + "\n")
        run_here(assignment, *rest)

    monkeypatch.setattr(launcher, "_launch", grow_then_run)
    with pytest.raises(TransientError, match="changed while"):
        prepare_data.__wrapped__(recipe, start, files)
    assert prepare_data.__wrapped__(recipe, start, files).summary.rows_read == 120
    assert [path == feed for path in read] == [True, False]


def test_a_file_dated_in_the_future_keeps_its_last_line_without_a_wait(sft_recipe, tmp_path, monkeypatch):
    recipe, feed = sft_recipe(), tmp_path / "rows.jsonl"
    feed.write_text(feed.read_text().rstrip())
    os.utime(feed, (0, time.time() + 3600))
    monkeypatch.setattr(snapshots, "SECONDS_TO_FINISH_A_LINE", 60)
    began = time.monotonic()
    with snapshots.snapshot(data_files(recipe), tmp_path / "cache") as copies:
        assert copies["train"][0].paths[0].read_bytes() == feed.read_bytes()
    assert time.monotonic() - began < 30
