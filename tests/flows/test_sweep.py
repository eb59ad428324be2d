"""Real sweeps of a tiny model: what their trials read, how they resume, and what can be released."""

import json
import math
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

from support.killer import without_prefects_engine
from support.steps import prepare, relative_error, weights_in
from support.tiny import COLOURS, colour_rows, write_rows
from tuneyard.errors import ModelTooLarge, OutOfMemory, TooLittleDisk, UserError
from tuneyard.flows import sweep_flow
from tuneyard.flows.side_by_side import side_by_side
from tuneyard.flows.trials import TrialMaker
from tuneyard.launch import launcher
from tuneyard.recipes import load_recipe
from tuneyard.store.runs import ReleaseLine
from tuneyard.store.trials import Divergence, validation_sample
from tuneyard.tasks.prune import prune
from tuneyard.tasks.resolve_model import resolve_model
from tuneyard.tasks.run_trial import run_trial

pytestmark = pytest.mark.filterwarnings("ignore:Artifact creation outside of a flow")

CANARY = "~"  # only the test rows and the set have it
SWEEP = (
    *("train.max_steps=4", "data.validation_fraction=0.1", "evaluate.metrics=[]", "evaluate.max_new_tokens=2"),
    "sweep.space.train.learning_rate=[0.01, 1e-5, 3e-3, 1e30]",
)


class Killed(Exception):
    pass


@pytest.fixture(autouse=True)
def _no_collection(monkeypatch):
    """Each job collects garbage, which would take most of these tests' time."""
    monkeypatch.setattr("gc.collect", lambda *generation: 0)


@pytest.fixture
def plain_calls(monkeypatch):
    without_prefects_engine(monkeypatch.setattr)


@contextmanager
def around_jobs(monkeypatch, wrapper):
    """`wrapper(assignment, command)` is a generator. The jobs run where it yields."""
    inner = launcher._launch

    def launch(assignment, command, *rest):
        with contextmanager(wrapper)(assignment, command):
            inner(assignment, command, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(launcher, "_launch", launch)
        yield


def test_no_losing_trial_reads_a_test_row_or_can_be_released(
    sft_recipe, inline_jobs, plain_calls, tuneyard, tiny_llama, tmp_path, monkeypatch
):
    for name, first in (("test", 500), ("general", 600)):
        rows = [row | {"prompt": f"{row['prompt']} {CANARY}"} for row in colour_rows(12, first)]
        write_rows(tmp_path / f"{name}.jsonl", rows)
    settings = (*SWEEP, "data.test=test.jsonl", "evaluate.sets.general.data=general.jsonl")
    recipe = sft_recipe(*settings)
    canary = AutoTokenizer.from_pretrained(tiny_llama).convert_tokens_to_ids(CANARY)
    saw_canary = defaultdict(bool)

    def watched(assignment, command):
        job = assignment.jobs[0]
        if not hasattr(job, "run"):
            yield
            return

        def look(module, inputs):
            if isinstance(module, torch.nn.Embedding):
                saw_canary[job.run.id, job.kind] |= bool((inputs[0] == canary).any())

        # While a trial works, the files of those rows are unreadable as well.
        tables = [] if job.kind == "evaluate" else list(tmp_path.glob("runs/.cache/*/*/test.arrow"))
        assert len(tables) in (0, 2)
        contents = [table.read_bytes() for table in tables]
        for table, content in zip(tables, contents, strict=True):
            table.write_bytes(bytes(len(content)))
        try:
            with torch.nn.modules.module.register_module_forward_pre_hook(look):
                yield
        finally:
            for table, content in zip(tables, contents, strict=True):
                table.write_bytes(content)

    with around_jobs(monkeypatch, watched):
        sweep = tuneyard("sweep", "colours.yaml", *settings, "--json").json
    trials, result = {trial["status"]: trial for trial in sweep["trials"]}, sweep["result"]
    assert {status: trial["settings"]["train.learning_rate"] for status, trial in trials.items()} == {
        "won": 0.01,
        "lost": 3e-3,
        "pruned": 1e-5,
        "diverged": 1e30,
    }
    assert {run_id for run_id, _ in saw_canary} == {trial["run_id"] for trial in sweep["trials"]}
    assert [job for job, saw in saw_canary.items() if saw] == [(trials["won"]["run_id"], "evaluate")]
    assert (result["run_id"], result["released"], result["cached"]) == (trials["won"]["run_id"], True, False)
    assert inline_jobs.count("prepare") == 1

    for status in ("lost", "pruned", "diverged"):
        refused = tuneyard("promote", trials[status]["run_id"])
        assert refused.code == 2 and status in refused.err and "a sweep" in refused.err
    assert ReleaseLine.of(recipe).registry().standing == [result["run_id"]]
    listed = {run["run_id"]: run for run in tuneyard("runs", "--json").json["runs"]}
    # Training's own validation is another implementation, and here it has the same rows.
    assert listed[result["run_id"]]["validation"]["loss"] == pytest.approx(trials["won"]["score"], rel=1e-4)
    assert all(words in tuneyard("runs").out for words in ("sweep loss", "pruned at step 1", "lost a sweep"))

    # The same command trains nothing. The winning recipe names the winner's run, with or without a sweep section.
    inline_jobs.clear()
    again = tuneyard("sweep", "colours.yaml", *settings)
    assert (again.code, inline_jobs) == (0, []), again.err
    assert all(words in again.out for words in ("Trial 1 won", "Nothing changed", sweep["recipe"]))
    assert prepare(load_recipe(sweep["recipe"])).run.id == prepare(recipe).run.id == result["run_id"]

    # Pausing twice changed nothing.
    whole = prepare(load_recipe(sweep["recipe"], ["name=whole"]))
    whole.train()
    assert relative_error(weights_in(ReleaseLine.of(recipe).run(result["run_id"]).model), whole.weights()) == 0

    # Clearing up after old runs spares the checkpoints of a sweep that is at work.
    paused = ReleaseLine.of(recipe).run(trials["pruned"]["run_id"])
    monkeypatch.setattr("tuneyard.tasks.prune._SECONDS_UNTIL_ABANDONED", -1)
    with paused.release_line.sweeping():
        prune(recipe, result["run_id"])
    assert paused.checkpoints.exists()
    prune(recipe, result["run_id"])
    assert not paused.checkpoints.exists()
    assert json.loads(sweep_flow(recipe).model_dump_json())["trials"] == sweep["trials"]


def test_a_sweep_on_two_gpus_that_is_killed_ends_as_one_on_the_cpu_does(sft_recipe, inline_jobs, tmp_path, monkeypatch):
    settings = (*SWEEP, "data.test_fraction=0", "sweep.space.train.learning_rate=[1e-5, 3e-3, 2e-2]")
    with monkeypatch.context() as patch:
        without_prefects_engine(patch.setattr)
        expected = sweep_flow(sft_recipe(*settings, "name=undisturbed"))

    listing = "".join(f"GPU {index}: NVIDIA H100 (UUID: GPU-{name})\\n" for index, name in enumerate("ab"))
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("TUNEYARD_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("tuneyard.models.devices.cuda_fault", lambda: None)
    both_began, one_at_a_time, gpus = threading.Barrier(2, timeout=60), threading.Lock(), []

    def on_fake_gpus(assignment, command):
        gpus.append(command.env.get("CUDA_VISIBLE_DEVICES"))
        if len(gpus) <= 2:
            both_began.wait()
        is_killed = len(gpus) == 4
        # Once between a checkpoint and its scores.
        del assignment.jobs[1 if is_killed else 2 :]
        # This process has one random state.
        with one_at_a_time:
            yield
        if is_killed:
            raise Killed

    recipe = sft_recipe(*settings)
    with around_jobs(monkeypatch, on_fake_gpus):
        with pytest.raises(Killed):
            sweep_flow(recipe)
        resumed = sweep_flow(recipe)
    assert (set(gpus[:2]), set(gpus)) == ({"GPU-a", "GPU-b"},) * 2
    assert (resumed.trials, resumed.winner) == (expected.trials, expected.winner)
    assert relative_error(weights_in(resumed.result.model_dir), weights_in(expected.result.model_dir)) == 0


def test_a_dpo_trial_is_measured_against_the_starting_model(sft_recipe, inline_jobs, plain_calls):
    rows = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "Hello"} for row in colour_rows(60)]
    settings = (*SWEEP, "method=dpo", "data.test_fraction=0", "sweep.metric=loss", "sweep.prune=false")
    sweep = sweep_flow(sft_recipe(*settings, "sweep.space.train.learning_rate=[1e-9, 1e-3]", rows=rows))
    # A model that has not moved has a loss of ln 2.
    scores = {trial.settings["train.learning_rate"]: trial.score for trial in sweep.trials}
    assert scores[1e-3] < 0.9 * scores[1e-9] and scores[1e-9] == pytest.approx(math.log(2), abs=1e-4)


def test_trials_that_do_not_fit_or_are_refused_are_recorded_as_failed(
    sft_recipe, inline_jobs, plain_calls, tuneyard, monkeypatch
):
    def with_forecast(recipe):
        if recipe.lora.r == 64:
            raise ModelTooLarge("It needs 99 GB.")
        return resolve_model(recipe)

    def with_little_memory(assignment, command):
        if (assignment.jobs[0].kind, assignment.jobs[0].recipe.lora.r) == ("train", 32):
            raise OutOfMemory("It ran out of memory.")
        yield

    monkeypatch.setattr("tuneyard.flows.trials.resolve_model", with_forecast)
    space = "sweep.space.lora=[{r: 64}, {r: 32}, {r: 4, target_modules: [absent]}, {r: 2}]"
    sft_recipe(*(settings := (*SWEEP[:-1], "train.max_steps=1", "data.test_fraction=0", space)))
    with around_jobs(monkeypatch, with_little_memory):
        outcome = tuneyard("sweep", "colours.yaml", *settings, "--json")
    assert outcome.code == 0, outcome.err
    trials = {trial["settings"]["lora"]["r"]: trial for trial in outcome.json["trials"]}
    assert {r: trial["status"] for r, trial in trials.items()} == {64: "failed", 32: "failed", 4: "failed", 2: "won"}
    assert all(cause in str(outcome.json["warnings"]) for cause in ("99 GB", "does not fit in memory", "absent"))
    assert trials[64]["run_id"] is None
    assert "failed in a sweep" in tuneyard("promote", trials[32]["run_id"]).err
    assert "failed at step 0" in tuneyard("runs").out


def test_a_lack_of_disk_space_is_not_blamed_on_a_trial(sft_recipe, inline_jobs, plain_calls, monkeypatch):
    own = prepare(sft_recipe("train.max_steps=1"))
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=0))
    with pytest.raises(TooLittleDisk):
        run_trial(own.recipe, own.run, own.start, own.data, "loss", 1.0, threading.Event())


def test_what_a_kill_left_half_written_in_a_losing_trial_is_deleted(sft_recipe, inline_jobs, plain_calls):
    settings = ("train.max_steps=1", "data.test_fraction=0", "sweep.space.train.learning_rate=[1e-9, 1e-3]")
    sweep = sweep_flow(recipe := sft_recipe(*SWEEP, *settings))
    loser = sweep.result.run_dir.with_name(next(trial.run_id for trial in sweep.trials if trial.status != "won"))
    partial = (loser / "trial.json").rename(loser / ".partial-0123abcd-trial.json")
    sweep_flow(recipe)
    assert (loser / "trial.json").is_file() and not partial.exists()


def test_the_validation_sample_favours_no_row_of_a_group_and_ignores_the_system_prompt(sft_recipe):
    rows = [row | {"completion": answer} for answer in ("first", "second") for row in colour_rows(100)]
    recipes = (sft_recipe("data.validation_fraction=0.5", f"data.system_prompt={text}", rows=rows) for text in "ab")
    one, other = ([row.content["messages"][1:] for row in validation_sample(prepare(r).data, 30)] for r in recipes)
    assert one == other and 8 < sum(turns[-1]["content"] == "first" for turns in one) < 22


def test_a_failure_asks_the_other_trials_to_save_and_starts_no_more():
    events = []

    def slow(stop):
        stop.wait(60)
        time.sleep(0.05)
        events.append("saved")

    def failing(stop):
        raise Killed

    with pytest.raises(Killed):
        side_by_side([slow, failing, lambda stop: events.append("started")], 2)
    assert events == ["saved"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.validation_fraction=0", "there are none"),
        ("sweep.space.data.train=[rows.jsonl, other.jsonl]", "data.train changes the validation rows"),
        ("sweep.space.model.tokenizer.special_tokens=[[], [colour]]", "special_tokens changes how loss is measured"),
    ],
)
def test_trials_whose_scores_would_not_compare_are_refused_before_any_trains(
    sft_recipe, inline_jobs, plain_calls, tmp_path, monkeypatch, override, message
):
    monkeypatch.chdir(tmp_path)
    # The same prompts, and so the same split, with answers that are easier to learn.
    write_rows(tmp_path / "other.jsonl", colour_rows(120, answers=dict.fromkeys(COLOURS, "blue")))
    with pytest.raises(UserError, match=message):
        sweep_flow(recipe := sft_recipe(override))
    assert (set(inline_jobs), ReleaseLine.of(recipe).all_runs()) == ({"prepare"}, [])


def test_a_trial_finds_its_files_by_its_own_long_text_setting(
    sft_recipe, inline_jobs, plain_calls, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/a.txt").write_text("The sky\nis blue\nby day")
    write_rows(tmp_path / "validation.jsonl", colour_rows(12, 500))
    data = ("data.train=docs", "data.validation=validation.jsonl", "data.test_fraction=0")
    maker = TrialMaker(sft_recipe(*data, "sweep.metric=exact_match", "sweep.space.data.long_text=[truncate, split]"))
    assert all(maker.add({"data.long_text": value}) for value in ("truncate", "split"))
    assert [entry.data.summary.rows.train for entry in maker.open_added()] == [3, 1]


def test_a_run_that_diverged_once_and_was_trained_later_is_scored(sft_recipe, inline_jobs, plain_calls):
    own = prepare(sft_recipe("train.max_steps=1"))
    Divergence(step=1).save_in(own.run.folder)
    own.train()
    stage = run_trial(own.recipe, own.run, own.start, own.data, "loss", 1.0, threading.Event())
    assert (stage.divergence, stage.scores.step) == (None, 1)
