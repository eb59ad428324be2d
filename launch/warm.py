"""Starts a job as a fork of the warm process (worker/warm.py), so that a flow imports the model libraries once."""

import atexit
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from ..models.gpus import hides_the_gpus
from ..recipes import Recipe
from .commands import plain_command

# No library reads these as it is imported, so jobs that differ in them share a warm process. Others need their own.
_READ_LATER = re.compile(
    r"CUDA_VISIBLE_DEVICES|ACCELERATE_(MIXED_PRECISION|DYNAMO_BACKEND)|(TUNEYARD|PREFECT|MLFLOW|WANDB)_.*"
)
_SECONDS_TO_IMPORT = 900.0
# On macOS, the system's libraries do not survive a fork.
_CAN_FORK = sys.platform == "linux"


class Fork:
    """A job's process, with what a `ProcessTree` needs of a `Popen`."""

    def __init__(self, pid: int, connection: Connection) -> None:
        self.pid, self._connection = pid, connection
        self.returncode: int | None = None

    def wait(self, timeout: float | None = None) -> int | None:
        if self.returncode is None and self._connection.poll(timeout):
            with self._connection:
                try:
                    self.returncode = self._connection.recv()
                except (EOFError, ConnectionError):  # the warm process was killed
                    self.returncode = -signal.SIGKILL
        return self.returncode


class _WarmProcess:
    def __init__(self, env: dict[str, str]) -> None:
        self.env, self.has_failed = env, False
        self.requests, theirs = socket.socketpair()
        with theirs:
            # If its imports fail, the job gets a new process, whose log says why.
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tuneyard.worker.warm"],
                env=env,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        atexit.register(self.end)

    def end(self) -> None:
        self.requests.close()
        self.process.kill()
        self.process.wait()


_lock = threading.Lock()
_current: _WarmProcess | None = None


def start_early(recipe: Recipe) -> None:
    """Has the libraries load while the caller does something else."""
    if _CAN_FORK:
        with _lock:
            _warm_process({**os.environ, **plain_command(recipe).env})


def forked(job_folder: Path, env: Mapping[str, str], secrets: Mapping[str, str], log: int) -> Fork | None:
    """None if the job must be started as a new process. `log` is the open file that takes its output."""
    if not _CAN_FORK:
        return None
    ours, theirs = Pipe()
    with ExitStack() as unless_started, suppress(EOFError, ConnectionError):
        unless_started.enter_context(ours)
        with _lock, theirs:
            warm = _warm_process(env)
            if warm.has_failed:
                return None
            directory = os.open(".", os.O_PATH)
            try:
                socket.send_fds(warm.requests, [b"."], [theirs.fileno(), log, directory])
            finally:
                os.close(directory)
        if ours.poll(_SECONDS_TO_IMPORT):
            fork = Fork(ours.recv(), ours)
            ours.send((job_folder, {**env, **secrets}))
            unless_started.pop_all()
            return fork
    # A second one would only spend the time again.
    warm.has_failed = True
    return None


def _warm_process(env: Mapping[str, str]) -> _WarmProcess:
    global _current
    at_import = {name: value for name, value in env.items() if not _READ_LATER.fullmatch(name)}
    if hides_the_gpus(env):
        # The libraries remember whether there is a GPU at all.
        at_import |= {name: value for name, value in env.items() if name == "CUDA_VISIBLE_DEVICES"}
    if _current and (_current.env != at_import or (_current.process.poll() is not None and not _current.has_failed)):
        _current.requests.close()  # it ends after its last job
        _current = None
    _current = _current or _WarmProcess(at_import)
    return _current
