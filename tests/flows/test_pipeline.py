"""The whole flow, with the heavy steps in this process. Without `plain_flows`, it runs on a real Prefect server."""

import json
import shutil
import time

import pytest
from prefect import get_client
from prefect.blocks.system import Secret
from prefect.client.schemas.filters import ArtifactFilter

from support.hub_server import READ_TOKEN, WRITE_TOKEN
from support.steps import Channel, prepare, relative_error, weights_in
from support.tiny import COLOURS, colour_rows, write_rows
from tuneyard.data import inputs
from tuneyard.errors import Interrupted, OutOfMemory, TransientError
from tuneyard.flows import RunResult, UserError, sft_flow
from tuneyard.launch import launcher
from tuneyard.methods.sft.encoding import SFTEncoder
from tuneyard.worker import train

QUICK = ("train.max_steps=4", "evaluate.max_new_tokens=2")
WRONG = dict.fromkeys(COLOURS, "Hello there you")


def registry(result):
    return json.loads((result.run_dir.parent / "registry.json").read_text())


def test_a_run_leaves_its_files_and_artifacts_and_running_again_does_nothing(sft_recipe, inline_jobs):
    recipe = sft_recipe("train.num_train_epochs=2", "name=Colours 1")
    first = sft_flow(recipe)
    assert inline_jobs == ["prepare", "train", "evaluate"]
    assert (first.cached, first.released, first.gate.judged) == (False, True, True)
    assert first.metrics.after["loss"] < first.metrics.before["loss"] / 2
    assert RunResult.model_validate_json((first.run_dir / "result.json").read_text()) == first
    files = {"recipe.yaml", "report.html", "metrics.csv", "train.log", "checkpoints", "model", "dropped.csv"}
    assert files <= {path.name for path in first.run_dir.iterdir()}
    assert "learning_rate: 0.01" in (first.run_dir / "train.log").read_text()
    with get_client(sync_client=True) as client:
        (report,) = client.read_artifacts(artifact_filter=ArtifactFilter(key={"any_": ["colours-1-report"]}))
    assert "exact" in report.data

    again = sft_flow(recipe.model_dump(mode="json"))
    assert inline_jobs == ["prepare", "train", "evaluate"]
    assert again == first.model_copy(update={"cached": True, "unchanged": True})


def test_only_what_a_change_touches_is_done_again(sft_recipe, plain_flows, inline_jobs):
    def steps(*overrides, fresh=False):
        inline_jobs.clear()
        return sft_flow(sft_recipe(*QUICK), list(overrides), fresh), list(inline_jobs)

    first, _ = steps()
    assert steps("compute.micro_batch_tokens=50", "gate.metric=token_accuracy", "train.save_steps=1")[1] == []
    assert steps("evaluate.metrics=[valid_json]")[1] == []
    assert steps("evaluate.max_new_tokens=3")[1] == ["evaluate"]
    shutil.rmtree(first.model_dir)
    assert steps()[1] == ["train", "evaluate"]
    fresh, ran = steps(fresh=True)
    assert (fresh.run_id, ran[0], first.model_dir.is_dir()) == (f"{first.run_id}-2", "train", True)
    assert steps()[0].run_id == fresh.run_id
    assert steps("train.learning_rate=0.02")[1] == ["train", "evaluate"]


def test_the_processes_that_train_also_score(sft_recipe, plain_flows, monkeypatch):
    run_here, launches = launcher._launch, []

    def noting(assignment, *rest):
        launches.append([job.kind for job in assignment.jobs])
        run_here(assignment, *rest)

    monkeypatch.setattr(launcher, "_launch", noting)
    sft_flow(sft_recipe(*QUICK))
    assert sft_flow(sft_recipe(*QUICK, "seed=1")).gate.baseline != "starting model"
    assert launches == [["prepare"], ["train", "evaluate"], ["train", "evaluate"]]


def test_other_test_rows_are_scored_and_nothing_is_trained(sft_recipe, plain_flows, inline_jobs, tmp_path):
    recipe = sft_recipe(*QUICK, f"data.test={write_rows(tmp_path / 'test.jsonl', colour_rows(12, first=1000))}")
    first = sft_flow(recipe)
    write_rows(tmp_path / "test.jsonl", colour_rows(20, first=2000))
    inline_jobs.clear()
    second = sft_flow(recipe)
    assert (second.run_id, second.cached, inline_jobs) == (first.run_id, True, ["prepare", "evaluate"])
    assert (first.rows.test, second.rows.test) == (12, 20) and second.metrics != first.metrics


def test_a_new_reader_renames_a_run_only_if_its_rows_change(sft_recipe, plain_flows, inline_jobs, monkeypatch):
    first = sft_flow(sft_recipe(*QUICK))
    monkeypatch.setattr(inputs, "_PREPARATION", "the next")
    inline_jobs.clear()
    assert (sft_flow(sft_recipe(*QUICK)).run_id, inline_jobs) == (first.run_id, ["prepare"])

    monkeypatch.setattr(inputs, "_PREPARATION", "the one after")
    encode = SFTEncoder.encode
    monkeypatch.setattr(SFTEncoder, "encode", lambda self, row: encode(self, json.loads(json.dumps(row).lower())))
    changed = sft_flow(sft_recipe(*QUICK))
    assert (changed.run_id != first.run_id, changed.cached) == (True, False)
    # The test rows' text is the same, but their tokens are not, so the starting model is scored again.
    assert changed.metrics.before["loss"] != first.metrics.before["loss"]


def test_runs_that_have_moved_are_still_found_and_used(sft_recipe, plain_flows, tuneyard, tmp_path):
    first = sft_flow(sft_recipe(*QUICK))
    (tmp_path / "runs").rename(tmp_path / "moved")
    again = sft_flow(sft_recipe(*QUICK, f"output_dir={tmp_path / 'moved'}"))
    assert (again.cached, again.model_dir) == (True, tmp_path / "moved" / "colours" / first.run_id / "model")
    assert tuneyard("predict", "moved/colours", "Hi", "--max-new-tokens", 2).code == 0


def test_a_worse_model_is_refused_kept_unpublished_and_stays_refused(sft_recipe, plain_flows, hub, tuneyard):
    settings = ("train.num_train_epochs=2", "hub.repo_id=colours", "evaluate.metrics=[]")
    good = sft_flow(sft_recipe(*settings))
    commits = len(hub.repos["tester/colours"].branches["main"])
    test = write_rows(good.run_dir.parent / "test.jsonl", colour_rows(30, first=1000))
    spoiled = sft_recipe(*settings, f"data.test={test}", rows=colour_rows(120, answers=WRONG))
    for bad in (sft_flow(spoiled), sft_flow(spoiled), sft_flow(spoiled, ["evaluate.max_rows=3"])):
        assert (bad.gate.verdict, bad.gate.baseline, bad.released, bad.hub_url) == ("refused", good.run_id, False, None)
        assert bad.model_dir.is_dir()
        assert registry(bad)["current"] == good.run_id
    assert tuneyard("push", bad.run_dir).code == 2
    assert len(hub.repos["tester/colours"].branches["main"]) == commits


def test_running_an_earlier_release_again_does_not_bring_it_back(sft_recipe, plain_flows):
    old = sft_flow(sft_recipe(*QUICK))
    new = sft_flow(sft_recipe(*QUICK, "train.max_steps=20"))
    assert (new.released, new.gate.baseline) == (True, old.run_id)
    again = sft_flow(sft_recipe(*QUICK))
    assert (again.status, again.unchanged) == ("replaced", True)
    assert [release["run_id"] for release in registry(new)["releases"]] == [old.run_id, new.run_id]
    assert registry(new)["current"] == new.run_id


def test_five_rows_train_and_pass_unjudged_and_the_next_run_waits_for_promote(sft_recipe, plain_flows, tuneyard):
    first, second = (
        sft_flow(sft_recipe("data.test_fraction=0.001", f"seed={seed}", rows=colour_rows(5))) for seed in (1, 2)
    )
    assert (first.steps, first.released, first.gate.judged, first.metrics.after) == (1, True, False, {})
    assert (second.gate.verdict, second.released) == ("waiting", False)
    assert tuneyard("promote", second.run_id, "--json").json["released"]
    assert registry(second)["current"] == second.run_id
    assert tuneyard("promote", first.run_id).code == 2


def test_a_retry_resumes_and_out_of_memory_halves_the_micro_batch(sft_recipe, inline_jobs, prompt_retries, monkeypatch):
    straight = prepare(sft_recipe(*QUICK, "name=straight"))
    straight.train()
    run_here, budgets = launcher._launch, []

    def unlucky(assignment, *rest):
        if (job := assignment.jobs[0]).kind != "train":
            return run_here(assignment, *rest)
        try:
            train.run(job, Channel(stop_after=[1, 2, None][len(budgets)]))
        except Interrupted:
            raise [TransientError("A worker was lost."), OutOfMemory("Full.")][len(budgets)] from None
        finally:
            budgets.append(json.loads((job.run.folder / "compute.json").read_text())["micro_batch_tokens"])

    monkeypatch.setattr(launcher, "_launch", unlucky)
    result = sft_flow(sft_recipe(*QUICK))
    assert (result.resumed_from_step, result.steps) == (2, 4)
    assert budgets[0] == budgets[1] >= 2 * budgets[2]
    assert relative_error(weights_in(result.model_dir), straight.weights()) < 1e-4


def test_a_mistake_is_not_retried(sft_recipe, inline_jobs):
    with pytest.raises(UserError, match="None of the 120 rows"):
        sft_flow(sft_recipe("data.max_length=4"))
    assert inline_jobs == ["prepare"]


def test_a_hub_model_is_published_in_one_commit_that_names_its_base_and_no_path(
    sft_recipe, plain_flows, hub, tiny_llama, tmp_path
):
    hub.seed("maker/tiny", tiny_llama)
    recipe = sft_recipe(*QUICK, "model.name=maker/tiny", "hub.repo_id=colours", "hub.checkpoints=true")
    result = sft_flow(recipe)
    repo = hub.repos["tester/colours"]
    files, commits = repo.files("main"), len(repo.branches["main"])
    assert result.hub_url == f"{hub.url}/tester/colours"
    assert {"adapter_model.safetensors", "tokenizer.json", "chat_template.jinja", "README.md"} <= set(files)
    assert "model.safetensors" not in files
    config = json.loads(files["adapter_config.json"])
    assert (config["base_model_name_or_path"], len(config["revision"])) == ("maker/tiny", 40)
    assert not [
        name for name, content in files.items() if str(tmp_path.parent).encode() in content or b"In picture" in content
    ]
    assert f"{result.run_id}/checkpoint-4/optimizer.pt" in repo.files("checkpoints")

    assert sft_flow(recipe).hub_url == result.hub_url
    assert len(repo.branches["main"]) == commits
    hub.requests.clear()
    sft_flow(recipe, ["hub.merge=true"])
    assert hub.requests.count("whoami") == 2  # the check before training, and the push
    assert len(repo.branches["main"]) == commits + 1
    assert {name for name in repo.files("main") if name.endswith("safetensors")} == {"model.safetensors"}


def test_a_read_only_token_is_found_before_anything_is_trained(sft_recipe, inline_jobs, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    with pytest.raises(UserError, match="write access"):
        sft_flow(sft_recipe("hub.repo_id=colours"))
    assert inline_jobs == []


def test_a_wandb_project_with_its_team_is_found_before_anything_is_trained(sft_recipe, inline_jobs):
    with pytest.raises(UserError, match=r"wandb\.entity"):
        sft_flow(sft_recipe("wandb.project=team/name", "wandb.mode=offline"))
    assert inline_jobs == []


def test_a_failed_push_is_finished_alone(sft_recipe, inline_jobs, hub, tuneyard):
    hub.fail("commit", 403, 1)
    with pytest.raises(UserError):
        sft_flow(sft_recipe(*QUICK, "hub.repo_id=colours"))
    inline_jobs.clear()
    assert tuneyard("push", "colours", "--json").json["hub_url"] == f"{hub.url}/tester/colours"
    assert "adapter_model.safetensors" in hub.repos["tester/colours"].files("main")
    assert inline_jobs == []


def test_a_token_from_a_secret_block_is_used_and_stored_nowhere(sft_recipe, inline_jobs, hub, monkeypatch, tmp_path):
    Secret(value=f"{WRITE_TOKEN}\n").save("hub-token", overwrite=True)
    monkeypatch.delenv("HF_TOKEN")
    assert sft_flow(sft_recipe(*QUICK, "hub.repo_id=colours", "hub.token_block=hub-token")).hub_url
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and WRITE_TOKEN.encode() in path.read_bytes()]
    with pytest.raises(UserError, match="no Secret block"):
        sft_flow(sft_recipe("hub.token_block=absent"))


def wandb_records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        # LevelDB's log format: blocks of 32 KiB, of fragments with a 7-byte head, after a 7-byte file header.
        data, at, whole = file.read_bytes(), 7, b""
        while at + 7 <= len(data):
            length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
            at += -at % 32768 if -at % 32768 < 7 else 0
            if kind in (1, 4):
                yield Record.FromString(whole)
                whole = b""


def test_wandb_gets_one_run_with_every_step_once_across_a_retry_and_no_key(
    sft_recipe, inline_jobs, prompt_retries, monkeypatch, tmp_path
):
    monkeypatch.setenv("WANDB_API_KEY", "k3y" + "0" * 37)
    run_here, stops = launcher._launch, [None, 2]

    def stop_once(assignment, *rest):
        job = assignment.jobs[0]
        time.sleep(1)  # W&B names an offline run's folder by the second
        return train.run(job, Channel(stops.pop())) if job.kind == "train" else run_here(assignment, *rest)

    monkeypatch.setattr(launcher, "_launch", stop_once)
    result = sft_flow(sft_recipe(*QUICK, "wandb.project=colours", "wandb.mode=offline"))
    records = list(wandb_records(result.run_dir))
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    points = [record.history for record in records if record.HasField("history")]
    assert [point.step.num for point in points] == [1, 2, 3, 4]
    assert {"train/loss", "eval/loss"} <= {".".join(item.nested_key) or item.key for item in points[-1].item}
    assert any("test/loss_after" in str(record.summary) for record in records)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"k3y0000" in path.read_bytes()]
