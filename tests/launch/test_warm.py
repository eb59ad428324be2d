"""Jobs as forks of the warm process. Each job here is a script, which runs as the worker imports its recipe's class."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from uuid import uuid4

import psutil
import pytest

from support.worker import eventually
from tuneyard.launch import warm
from tuneyard.launch.commands import Command, plain_command
from tuneyard.launch.processes import started
from tuneyard.recipes import SFTRecipe
from tuneyard.worker.jobs import JOB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems start a new process for each job")

ENV = plain_command(SFTRecipe(model={"name": "none"}, data={"train": "none"})).env


@pytest.fixture
def start(tmp_path):
    @contextmanager
    def start(code, secrets=None, **env):
        (folder := tmp_path / uuid4().hex).mkdir()
        (folder / "job.py").write_text(f"import json, os, sys, time\n{code}\nos._exit(7)")
        (folder / JOB).write_text(json.dumps({"jobs": [{"kind": "prepare", "recipe": [f"{folder}/job.py:X", {}]}]}))
        with started(Command(ENV | env, may_fork=True), folder, folder / "log", secrets or {}) as tree:
            yield tree, folder / "log"

    return start


def value_of(start, expression, **options):
    with start(f"print(json.dumps({expression}))", **options) as (tree, log):
        assert (tree.wait(600), tree.launcher.returncode) == (True, 7), log.read_text()
    return json.loads(log.read_text())


def test_jobs_share_the_imports_and_neither_secrets_nor_gpus_nor_random_state(start, tmp_path, monkeypatch):
    facts = (
        "[os.getppid(), 'trl' in sys.modules, os.environ.get('HF_TOKEN'), os.environ.get('CUDA_VISIBLE_DEVICES'), "
        "os.getcwd(), sys.modules['torch'].rand(1).item(), sys.modules['numpy'].random.rand()]"
    )
    for name in ("HF_TOKEN", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    first = value_of(start, facts, secrets={"HF_TOKEN": "s3cret"}, CUDA_VISIBLE_DEVICES="3")
    assert first[1:5] == [True, "s3cret", "3", os.getcwd()]  # noqa: PTH109
    monkeypatch.chdir(tmp_path)
    second = value_of(start, facts)
    assert second[:5] == [first[0], True, None, None, str(tmp_path)]
    assert first[5] != second[5] and first[6] != second[6]
    assert first[0] != os.getpid() and "HF_TOKEN" not in psutil.Process(first[0]).environ()


def test_wandb_is_not_loaded_for_every_job_and_can_still_be(start):
    assert value_of(start, "['wandb' in sys.modules, __import__('wandb').run]") == [False, None]


def test_jobs_run_side_by_side_and_end_with_a_killed_warm_process_but_not_with_a_signalled_one(start):
    code = "print(os.getppid()); time.sleep(600)"
    with start(code) as (crashing, _), start(code) as (other, log):
        parent, job = psutil.Process(int(eventually(log.read_text))), psutil.Process(other.launcher.pid)
        parent.terminate()
        os.kill(crashing.launcher.pid, signal.SIGKILL)
        assert (crashing.wait(60), crashing.launcher.returncode, other.wait(0.5)) == (True, -signal.SIGKILL, False)
        parent.kill()
        assert other.wait(60)
    assert not job.is_running() or job.status() == psutil.STATUS_ZOMBIE
    assert value_of(start, "'trl' in sys.modules")


def test_a_job_gets_a_new_process_if_the_warm_one_cannot_import(start, tmp_path, monkeypatch):
    monkeypatch.setattr(warm, "_current", None)
    (tmp_path / "torch.py").write_text("raise ImportError")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    assert value_of(start, "[os.getppid(), sys.path[0]]", PYTHONPATH=path) == [os.getpid(), str(tmp_path)]


@pytest.mark.parametrize("changed", [{"OMP_NUM_THREADS": "3"}, {"HF_HOME": "/other"}, {"CUDA_VISIBLE_DEVICES": ""}])
def test_what_a_library_reads_at_import_needs_a_warm_process_of_its_own(monkeypatch, changed):
    monkeypatch.setattr(warm, "_current", None)
    first, second = warm._warm_process({}), warm._warm_process(changed)
    for process in (first, second):
        process.end()
    assert (first.env, second.env) == ({}, changed)


@pytest.mark.skipif(not shutil.which("cc"), reason="it compiles a stand-in for the driver")
def test_a_started_driver_is_told_from_one_that_is_only_loaded(tmp_path):
    driver = "static int status = 3; int cuInit() { return status = 0; } int cuDeviceGetCount() { return status; }"
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(["cc", "-xc", "-", *options], input=driver, text=True, check=True)
    code = (
        "import ctypes; from tuneyard.worker.warm import cuda_has_started as started; print(started()); "
        "driver = ctypes.CDLL('./libcuda.so.1'); print(started()); driver.cuInit(0); print(started())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).split() == [b"False", b"False", b"True"]
