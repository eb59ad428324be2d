"""Nights of retraining, against a real Prefect server, a real S3 server and the stand-in Hub."""

import json
import os
import sys
import time

import fsspec
import pytest
from moto.server import ThreadedMotoServer
from prefect import get_client

from support.steps import weights_in
from support.tiny import COLOURS, colour_rows, write_rows
from tuneyard.errors import TuneyardError
from tuneyard.flows import retrain_flow
from tuneyard.store.files import locked

WRONG = dict(zip(COLOURS, reversed(COLOURS.values()), strict=True))
QUICK = ("evaluate.max_new_tokens=5", "train.num_train_epochs=2")


@pytest.fixture
def bucket(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    s3 = fsspec.filesystem("s3")
    s3.mkdir("feed")
    yield lambda name, rows: s3.pipe(f"feed/{name}", "".join(json.dumps(row) + "\n" for row in rows).encode())
    s3.rm("feed", recursive=True)  # moto's buckets outlive its server
    s3.clear_instance_cache()
    server.stop()


def events_of(name, count):
    """The kinds of the line's events, oldest first, once the server has stored `count`."""
    query = {"filter": {"resource": {"id": [f"tuneyard.model.{name}"]}, "order": "ASC"}}
    with get_client(sync_client=True) as client:
        for _ in range(300):
            events = client.request("POST", "/events/filter", json=query).json()["events"]
            if len(events) >= count:
                break
            time.sleep(0.2)
    return [event["event"].removeprefix("tuneyard.model.") for event in events]


def test_release_no_change_better_data_corrupted_labels_rollback_and_the_night_after(
    sft_recipe, inline_jobs, bucket, hub, tuneyard, tmp_path
):
    test = write_rows(tmp_path / "test.jsonl", colour_rows(30, first=5000))
    settings = ("name=nightly", "data.train=s3://feed/", f"data.test={test}", "data.max_age=1h", "hub.repo_id=colours")
    recipe, line = sft_recipe(*QUICK, *settings).model_dump(), tmp_path / "runs" / "nightly"

    def served():
        """The run that the registry names. The stable path and the Hub must hold its weights."""
        current = json.loads((line / "registry.json").read_text())["current"]
        weights = (line / current / "model" / "adapter_model.safetensors").read_bytes()
        assert (line / "current" / "adapter_model.safetensors").read_bytes() == weights
        assert hub.repos["tester/colours"].files()["adapter_model.safetensors"] == weights
        return current

    def idle_night():
        inline_jobs.clear()
        commits = hub.requests.count("commit")
        result = retrain_flow(recipe)
        assert (result.cached, inline_jobs, hub.requests.count("commit")) == (True, [], commits)
        return result

    bucket("monday.jsonl", colour_rows(24))
    first = retrain_flow(recipe)
    assert served() == first.run_id == idle_night().run_id

    bucket("tuesday.jsonl", colour_rows(200, first=24))
    better = retrain_flow(recipe)
    assert (better.gate.baseline, better.gate.interval[0] > 0, served()) == (first.run_id, True, better.run_id)

    bucket("tuesday.jsonl", colour_rows(200, first=24, answers=WRONG))
    spoiled = retrain_flow(recipe)
    assert (spoiled.gate.verdict, spoiled.released, served()) == ("refused", False, better.run_id)
    assert "against the current release: 30 rows worse" in (spoiled.run_dir / "report.html").read_text()

    assert tuneyard("rollback", "nightly", "--json").json["run_id"] == first.run_id == served()
    assert (idle_night().gate.verdict, served()) == ("refused", first.run_id)
    bucket("tuesday.jsonl", colour_rows(200, first=24))
    again = retrain_flow(recipe)
    assert (again.run_id, again.cached, again.released, served()) == (better.run_id, True, False, first.run_id)

    assert [run["status"] for run in tuneyard("runs", "--json").json["runs"]] == ["current", "rolled back", "refused"]
    assert set(hub.repos["tester/colours"].tags) == {f"run-{first.run_id}", f"run-{better.run_id}"}
    assert events_of("nightly", 4) == ["released", "released", "refused", "rolled-back"]
    assert [result.model_dir.is_dir() for result in (first, better, spoiled)] == [True] * 3
    assert not list(line.glob("*/checkpoints"))
    assert len([path for path in (tmp_path / "runs/.cache/data").iterdir() if path.is_dir()]) == 1
    assert tuneyard("rollback", "nightly").code == 2
    assert tuneyard("promote", better.run_id).code == 0
    assert served() == better.run_id


@pytest.mark.parametrize("lora", [True, False])
def test_new_data_trains_on_from_the_release_and_old_data_does_not(sft_recipe, plain_flows, lora):
    def night(rows, *overrides):
        recipe = sft_recipe(
            "train.max_steps=6",
            "train.learning_rate=2e-3",
            "evaluate.max_new_tokens=2",
            f"lora.enabled={lora}",
            *overrides,
            rows=rows,
        )
        return retrain_flow(recipe.model_dump(), start_from="release")

    first = night(colour_rows(100))
    assert night(colour_rows(100)).cached
    second = night(colour_rows(160))
    assert (second.released, second.gate.baseline) == (True, first.run_id)
    assert second.metrics.before["loss"] == pytest.approx(second.gate.baseline_value)
    assert weights_in(second.model_dir).keys() == weights_in(first.model_dir).keys()
    again = night(colour_rows(160))
    assert (again.run_id, again.cached) == (second.run_id, True)
    # Most of these test rows were training rows of the release, or of the run that it went on from.
    wider = night(colour_rows(160), "data.test_fraction=0.8")
    assert wider.gate.rows == second.gate.rows < wider.rows.test / 2


def test_manual_approval_waits_for_promote_and_runs_shows_what_differs(sft_recipe, inline_jobs, tuneyard, tmp_path):
    settings = ("name=manual", "train.max_steps=2", "evaluate.max_new_tokens=2", "gate.approval=manual")
    first, second = (retrain_flow(sft_recipe(*settings, f"seed={seed}").model_dump()) for seed in (1, 2))
    assert (first.gate.verdict, first.released, (tmp_path / "runs/manual/current").exists()) == (
        "waiting",
        False,
        False,
    )
    assert tuneyard("promote", first.run_id).code == 0
    assert (tmp_path / "runs/manual/current").resolve() == first.model_dir
    assert events_of("manual", 3) == ["waiting", "waiting", "released"]
    table = [line.split() for line in tuneyard("runs", first.run_id, second.run_id).out.splitlines()]
    assert (" ".join(table[1]), table[-1]) == ("status current, by hand superseded", ["seed", "1", "2"])


def test_labels_that_went_bad_in_the_test_split_too_are_not_released(sft_recipe, plain_flows):
    assert retrain_flow(sft_recipe(*QUICK).model_dump()).released
    spoiled = retrain_flow(sft_recipe(*QUICK, rows=colour_rows(120, answers=WRONG)).model_dump())
    assert (spoiled.gate.gain > 0, spoiled.gate.verdict, spoiled.released) == (True, "waiting", False)


def test_changed_answers_in_the_feed_and_a_lost_record_of_it_hold_a_model_that_scores_no_worse(sft_recipe, plain_flows):
    def night(rows, *overrides):
        settings = ("train.max_steps=1", "train.learning_rate=1e-9", "evaluate.metrics=[]", "evaluate.max_new_tokens=1")
        return retrain_flow(sft_recipe(*settings, *overrides, rows=rows).model_dump())

    def failed(result):
        return {check.kind for check in result.gate.checks if not check.passed}

    record = night(colour_rows(120)).run_dir / "feed.json"
    record.rename(kept := record.with_name("kept"))
    assert failed(night(colour_rows(130))) == {"feed"}
    kept.rename(record)
    assert night(colour_rows(130)).released
    # Even the best release, which is no longer current, is kept whole.
    assert record.is_file() and (record.parent / "model" / "adapter_model.safetensors").is_file()

    rows = colour_rows(130, answers=COLOURS | {"sky": "green"})
    held = night(rows)
    assert (held.gate.verdict, failed(held)) == ("waiting", {"feed"})
    assert '"It is blue." to "It is green."' in held.gate.reason
    assert night(rows, "gate.safeguards=false").released


def test_a_dead_feed_is_a_failure(sft_recipe, inline_jobs, bucket, tmp_path):
    recipe = sft_recipe("data.max_age=2d").model_dump()
    os.utime(tmp_path / "rows.jsonl", (0, time.time() - 49 * 3600))
    with pytest.raises(TuneyardError, match=r"rows\.jsonl, is 49 h 0 min old"):
        retrain_flow(recipe)
    replay = write_rows(tmp_path / "replay.jsonl", colour_rows(24, first=100))
    with pytest.raises(TuneyardError, match=r"rows\.jsonl, is 49 h 0 min old"):
        retrain_flow(recipe, [f"data.train=[{tmp_path / 'rows.jsonl'}, {{path: {replay}, weight: 0.2}}]"])
    bucket("old.jsonl", colour_rows(24))
    time.sleep(2)
    with pytest.raises(TuneyardError, match=r"s3://feed/old\.jsonl, is [\d.]+ s old"):
        retrain_flow(recipe, ["data.train=s3://feed/", "data.max_age=1s"])
    assert inline_jobs == []


def test_rollback_mends_the_repository_that_was_really_pushed_to(sft_recipe, plain_flows, hub, tuneyard):
    settings = ("train.max_steps=2", "evaluate.max_new_tokens=2", "gate.tolerance=9")
    first, _ = (retrain_flow(sft_recipe(*settings, f"seed={seed}").model_dump()) for seed in (1, 2))
    assert tuneyard("push", "colours", "hub.repo_id=by-hand").code == 0
    assert tuneyard("rollback", "colours").code == 0
    name = "adapter_model.safetensors"
    assert hub.repos["tester/by-hand"].files()[name] == (first.model_dir / name).read_bytes()


def test_a_failed_push_is_announced_and_a_later_refused_night_finishes_it(sft_recipe, inline_jobs, hub, tmp_path):
    settings = ("name=unpushed", "train.max_steps=2", "evaluate.max_new_tokens=2", "hub.repo_id=colours")
    hub.fail("commit", 403, 1)
    with pytest.raises(TuneyardError, match="denied"):
        retrain_flow(sft_recipe(*settings).model_dump())
    assert not retrain_flow(sft_recipe(*settings, "seed=1", "gate.min_gain=99").model_dump()).released
    name = "adapter_model.safetensors"
    assert hub.repos["tester/colours"].files()[name] == (tmp_path / "runs/unpushed/current" / name).read_bytes()
    assert events_of("unpushed", 2) == ["released", "refused"]


def test_a_scheduled_run_steps_aside_for_one_at_work(sft_recipe, inline_jobs, monkeypatch, tmp_path):
    monkeypatch.setattr(sys.modules[retrain_flow.fn.__module__], "started_by_schedule", lambda: True)
    with locked(tmp_path / "runs/colours/.retrain.lock", "colours"):
        assert retrain_flow(sft_recipe().model_dump(), return_state=True).name == "Skipped"
    assert inline_jobs == []
