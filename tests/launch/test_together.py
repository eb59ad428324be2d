"""How the machines of a scheduler's job meet and part. The training processes are left out: test_machines has them."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from support.steps import prepare
from tuneyard.errors import TuneyardError, UserError
from tuneyard.launch import machines
from tuneyard.launch.allocation import enter_allocation
from tuneyard.launch.commands import training_command
from tuneyard.launch.together import Follower
from tuneyard.launch.topology import topology_of
from tuneyard.recipes.secrets import sealed
from tuneyard.store.files import is_locked, locked
from tuneyard.store.runs import Run
from tuneyard.worker.jobs import JOB, STOP, Assignment

SLURM = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NUM_TASKS": "2"}
POD = {"JOB_COMPLETION_INDEX": "1", "TUNEYARD_JOB": "a", "TUNEYARD_MACHINES": "2", "TUNEYARD_ADDRESS": "127.0.0.9"}


@pytest.fixture(autouse=True)
def _own_process(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(machines, "SECONDS_BETWEEN_LOOKS", 0.01)
    monkeypatch.setattr(machines, "SECONDS_TO_GATHER", 60)
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def allocation(tmp_path):
    os.environ.update(POD)
    return enter_allocation(tmp_path)


@pytest.fixture
def launched(monkeypatch):
    """What the second machine starts. Those processes run until it ends them."""
    calls = []

    @contextmanager
    def started(command, job_folder, log, secrets):
        calls.append(SimpleNamespace(config=command.accelerate, job_folder=job_folder, secrets=secrets))
        yield SimpleNamespace(wait=time.sleep, remember=lambda: None)

    monkeypatch.setattr(machines, "started", started)
    return calls


@pytest.fixture
def offer(sft_recipe, allocation, tmp_path):
    """with offer(NAME, *overrides): one attempt of the first machine to train."""

    @contextmanager
    def attempt(name, *overrides, is_shared=True):
        job, folder = prepare(sealed(sft_recipe(*overrides))).job(), tmp_path / name
        if is_shared:
            folder.mkdir()
            (folder / JOB).write_text(Assignment(jobs=[job]).model_dump_json())
        with training_command(job.recipe) as command, machines.offered(command, folder):
            yield folder

    return attempt


def follow(allocation, first_machine, secrets=None):
    def run():
        with locked(allocation.folder / "first.lock", "the job"):
            (allocation.folder / "begun").touch()
            first_machine()

    with ThreadPoolExecutor() as pool:
        first = pool.submit(run)
        try:
            return Follower(allocation, lambda recipe: (recipe, secrets or {})).follow()
        except TuneyardError:
            assert not is_locked(allocation.folder / "first.lock"), "a failure makes the scheduler kill the first"
            raise
        finally:
            first.result()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_machine_joins_each_attempt_and_frees_its_gpus_once_one_has_finished(
    allocation, offer, launched, monkeypatch
):
    def first_machine():
        with offer("failing"):
            wait_until(lambda: len(launched) == 1)
        with offer("finishing"):
            wait_until(lambda: len(launched) == 2)
            monkeypatch.setattr(Run, "training", lambda run: "finished")

    assert follow(allocation, first_machine, {"HF_TOKEN": "from-a-block"}) is True
    assert [call.job_folder.name for call in launched] == ["failing", "finishing"]
    for call in launched:
        place = [call.config[key] for key in ("machine_rank", "num_machines", "main_process_ip")]
        assert (place, call.secrets) == ([1, 2, "127.0.0.9"], {"HF_TOKEN": "from-a-block"})


@pytest.mark.parametrize("ending", ["exit 3", "kill -9 $$"])
def test_the_others_wait_while_the_command_runs_and_end_however_it_ends(ending, tmp_path, tuneyard):
    os.environ.update(SLURM, SLURM_NODEID="1")
    command = [sys.executable, "-c", "from tuneyard.cli.main import main; main()", "together", tmp_path, "--"]
    command += ["sh", "-c", f"echo up; sleep 1; touch {tmp_path}/last; {ending}"]
    with subprocess.Popen(command, env=os.environ | {"SLURM_NODEID": "0"}, stdout=subprocess.PIPE) as first:
        assert first.stdout.readline() == b"up\n"
        second = tuneyard("together", tmp_path, "--", "sh", "-c", "exit 9")
        assert (second.code, "has ended" in second.out, (tmp_path / "last").exists()) == (0, True, True)
    assert first.returncode == (3 if ending == "exit 3" else -9)
    late = tuneyard("together", tmp_path, "--", "true")
    assert (late.code, "has ended" in late.out) == (0, True)


def test_a_requeued_job_waits_for_its_own_first_machine_and_not_for_ever(tmp_path, tuneyard, monkeypatch):
    os.environ.update(SLURM, SLURM_NODEID="1")
    assert follow(enter_allocation(tmp_path), lambda: None) is False
    monkeypatch.setattr(machines, "SECONDS_TO_GATHER", 0.1)
    os.environ["SLURM_RESTART_COUNT"] = "1"
    outcome = tuneyard("together", tmp_path, "--", "true")
    assert (outcome.code, "did not appear" in outcome.err) == (1, True)


def test_a_run_fails_when_a_machine_never_comes_and_those_that_came_start_nothing(
    allocation, offer, launched, monkeypatch
):
    os.environ["TUNEYARD_MACHINES"] = "3"

    def first_machine():
        monkeypatch.setattr(machines, "SECONDS_TO_GATHER", 2)
        with pytest.raises(TuneyardError, match="Only 2 of 3 machines"), offer("job"):
            pass

    assert (follow(replace(allocation, machines=3), first_machine), launched) == (False, [])


def test_a_job_is_offered_to_no_other_run_and_to_no_join(allocation, offer, tmp_path):
    def first_machine():
        with offer("job") as job_folder:
            assert list(machines.new_offers(job_folder.parent, set())) == []
            assert len(list(machines.new_offers(allocation.folder, set()))) == 1
            raise InterruptedError

    with ThreadPoolExecutor() as pool:
        first = pool.submit(first_machine)
        wait_until(lambda: list(machines.new_offers(allocation.folder, set())))
        next(machines.new_offers(allocation.folder, set())).answer(1)
        assert isinstance(first.exception(), InterruptedError)


@pytest.mark.parametrize(
    ("overrides", "is_shared", "message"),
    [
        ((), False, "Put output_dir in a folder that all machines share"),
        (("compute.env.DB_PASS=hunter",), True, "compute.env.DB_PASS may be a secret"),
    ],
)
def test_why_a_machine_cannot_train_fails_the_flow(allocation, offer, launched, overrides, is_shared, message):
    def first_machine():
        with pytest.raises(UserError, match=f"Machine 2 of 2 .*{message}"), offer("a", *overrides, is_shared=is_shared):
            pass

    assert (follow(allocation, first_machine), launched) == (False, [])


def test_a_stopped_machine_has_all_save_and_fails_only_after_the_first_has_ended(allocation, offer, launched):
    def first_machine():
        with offer("job") as job_folder:
            wait_until(lambda: launched)
            os.kill(os.getpid(), signal.SIGTERM)
            wait_until((job_folder / STOP).exists)
            # Only a machine that is still there would ask again.
            (job_folder / STOP).unlink()
            wait_until((job_folder / STOP).exists)
        time.sleep(0.5)  # uploading

    with pytest.raises(TuneyardError, match="was stopped"):
        follow(allocation, first_machine)


def test_the_job_decides_the_number_of_machines_and_a_recipe_may_not_disagree(sft_recipe, tmp_path):
    os.environ.update(SLURM, SLURM_NODEID="0")
    assert topology_of(sft_recipe()).machines == 1
    enter_allocation(tmp_path)
    assert topology_of(sft_recipe()).machines == topology_of(sft_recipe("compute.machines=2")).machines == 2
    with pytest.raises(UserError, match=r"compute\.machines is 1, and this job has 2"):
        topology_of(sft_recipe("compute.machines=1"))


@pytest.mark.parametrize(
    ("env", "folder", "message"),
    [
        ({}, ".", "runs under Slurm's srun"),
        (SLURM | {"SLURM_NODEID": "0", "SLURM_STEP_NUM_TASKS": "16"}, ".", "--ntasks-per-node=1"),
        (SLURM | {"SLURM_NODEID": "0"}, ".", "no-such-program cannot be run"),
        ({"JOB_COMPLETION_INDEX": "0"}, ".", "TUNEYARD_JOB"),
        (POD | {"JOB_COMPLETION_INDEX": "2"}, ".", "Deploy again"),
        (POD, "s3://bucket/runs", "is a URL"),
    ],
)
def test_a_job_that_cannot_work_is_refused(tuneyard, env, folder, message):
    os.environ.update(env)
    outcome = tuneyard("together", folder, "--", "no-such-program", "--flag")
    assert (outcome.code, message in outcome.err) == (2, True), outcome.err


def test_a_new_job_clears_up_after_old_ones_that_have_ended(tuneyard, tmp_path):
    jobs = tmp_path / ".together"
    for name, days in (("ended", 8), ("running", 8), ("recent", 1)):
        (jobs / name).mkdir(parents=True)
        (jobs / name / "begun").touch()
        os.utime(jobs / name / "begun", (time.time() - days * 86400,) * 2)
    os.environ.update(POD, JOB_COMPLETION_INDEX="0")
    with locked(jobs / "running" / "first.lock", "the job"):
        tuneyard("together", tmp_path, "--", "no-such-program")
    assert {folder.name for folder in jobs.iterdir()} == {"a", "running", "recent"}
