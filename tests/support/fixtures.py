"""Fixtures for tests that run recipes."""

import io
import json
import logging
import os
import re
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass

import pytest

from .servers import lean_server_at


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from support.tiny import save_model

    return save_model(tmp_path_factory.mktemp("models") / "tiny-llama")


@pytest.fixture
def sft_recipe(tmp_path, tiny_llama):
    """sft_recipe(*overrides, rows=...) is a recipe for the tiny model, also saved as tmp_path/colours.yaml."""
    from support.tiny import write_colours
    from tuneyard.recipes import load_recipe

    return lambda *overrides, rows=None: load_recipe(write_colours(tmp_path, tiny_llama, rows), overrides)


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory):
    """A real Prefect server at PREFECT_API_URL."""
    url = os.environ["PREFECT_API_URL"]
    with lean_server_at(url, tmp_path_factory.mktemp("prefect")):
        yield url


@pytest.fixture(scope="session")
def warm_python():
    """Runs Python commands, and their own subprocesses, without the seconds that the imports take."""
    from support.forks import forks

    if sys.platform != "linux":
        pytest.skip("needs Linux")
    with forks() as python:
        yield python


@pytest.fixture
def inline_jobs(monkeypatch, prefect_server):
    """Has flows run their jobs in this process, which saves the imports. Lists the kinds of the jobs that ran."""
    from support.steps import Channel
    from tuneyard.errors import TuneyardError
    from tuneyard.launch import launcher
    from tuneyard.worker.__main__ import run_job

    ran = []

    def run_here(assignment, command, log, secrets, show):
        first, *later = type(assignment).model_validate_json(assignment.model_dump_json()).jobs
        with monkeypatch.context() as patch:
            for name, value in secrets.items():
                patch.setenv(name, value)
            ran.append(first.kind)
            run_job(first, Channel())
            # As in the worker, the first job has succeeded whatever becomes of the others.
            with suppress(TuneyardError):
                for job in later:
                    ran.append(job.kind)
                    run_job(job, Channel())

    monkeypatch.setattr(launcher, "_launch", run_here)
    return ran


@pytest.fixture
def plain_flows(monkeypatch, inline_jobs):
    """As `inline_jobs`, for a test that is not about Prefect or the charts."""
    from support.killer import without_a_server, without_drawing, without_prefects_engine

    for leave_out in (without_prefects_engine, without_a_server, without_drawing):
        leave_out(monkeypatch.setattr)
    # Only a power cut would tell the difference, and a run waits for the disk dozens of times.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def prompt_retries():
    """Prefect tries a task again without the wait. Each task holds this very list."""
    from tuneyard.tasks.runtime.task import RETRY_SECONDS

    waits, RETRY_SECONDS[:] = list(RETRY_SECONDS), [0] * len(RETRY_SECONDS)
    yield
    RETRY_SECONDS[:] = waits


@pytest.fixture
def hub(monkeypatch):
    """The stand-in Hub, which this process's client talks to."""
    from support.hub_server import HubServer
    from tuneyard.integrations import hub as hub_client

    with HubServer() as server:
        server.connect(monkeypatch)
        monkeypatch.setattr(hub_client, "sleep", lambda seconds: None)
        yield server


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    @property
    def lines(self):
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def tuneyard(tmp_path, monkeypatch):
    """tuneyard("check", "x.yaml") runs the command in this process, from tmp_path."""
    from tuneyard.cli.main import main

    monkeypatch.chdir(tmp_path)
    # Most of these commands start no process.
    monkeypatch.setattr("tuneyard.launch.warm.start_early", lambda recipe: None)

    def run(*arguments, stdin=""):
        out, err = io.StringIO(), io.StringIO()
        with (
            monkeypatch.context() as patch,
            redirect_stdout(out),
            redirect_stderr(err),
            pytest.raises(SystemExit) as end,
        ):
            patch.setattr(sys, "stdin", io.StringIO(stdin))
            patch.setattr(os, "environ", os.environ.copy())
            patch.setattr(logging.getLogger(), "handlers", [])
            patch.setattr(logging, "raiseExceptions", True)
            main([str(argument) for argument in arguments])
        return Outcome(end.value.code, out.getvalue(), err.getvalue())

    return run


@pytest.fixture(autouse=True, scope="session")
def _one_warm_process():
    """pytest names the current test in the environment, which would give each test a warm process of its own."""
    from tuneyard.launch import warm

    warm._READ_LATER = re.compile(f"{warm._READ_LATER.pattern}|PYTEST_CURRENT_TEST")


@pytest.fixture(autouse=True)
def _plain_logging():
    """A flow sends our log to Prefect from then on, where later tests' `caplog` would not find it."""
    yield
    ours = logging.getLogger("tuneyard")
    ours.handlers, ours.propagate = [], True
