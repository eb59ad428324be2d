"""Starts a heavy step's processes, and leaves none of them behind."""

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar

import psutil

from ..store.locations import WORK_DIR, work_folder
from ..worker.jobs import PARENT
from .commands import Command
from .warm import Fork, forked

P = TypeVar("P", bound=subprocess.Popen[bytes] | Fork)


class ProcessTree(Generic[P]):
    """A launcher and its descendants. Ranks leave the launcher's group, so they are remembered one by one."""

    def __init__(self, launcher: P) -> None:
        self.launcher = launcher
        self._members: set[psutil.Process] = set()
        if isinstance(launcher, Fork):
            # It is not our child, and may outlive the warm process that would report its end.
            with suppress(psutil.NoSuchProcess):
                self._members.add(psutil.Process(launcher.pid))

    def wait(self, seconds: float) -> bool:
        """Whether the launcher has ended."""
        with suppress(subprocess.TimeoutExpired):
            self.launcher.wait(timeout=seconds)
        return self.launcher.returncode is not None

    def remember(self) -> None:
        if self.launcher.returncode is None:
            with suppress(psutil.NoSuchProcess):
                self._members.update(psutil.Process(self.launcher.pid).children(recursive=True))

    def kill(self) -> None:
        self.remember()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.launcher.pid, signal.SIGKILL)
        for member in self._members:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        self.launcher.wait()
        # A retry must not begin while one of them still writes, or holds its GPU.
        for member in self._members:
            with suppress(psutil.NoSuchProcess):
                while member.is_running() and member.status() != psutil.STATUS_ZOMBIE:
                    psutil.wait_procs([member], timeout=0.05)


@contextmanager
def started(command: Command, job_folder: Path, log: Path, secrets: Mapping[str, str]) -> Iterator[ProcessTree]:
    """The processes' own output is appended to `log`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    env = {**os.environ, **command.env, PARENT: str(os.getpid()), WORK_DIR: str(work_folder())}
    with log.open("ab") as output:
        fork = forked(job_folder, env, secrets, output.fileno()) if command.may_fork else None
        # In a session of its own, so that Ctrl-C reaches the flow alone and the step gets time to save.
        launcher = fork or subprocess.Popen(
            command.arguments(job_folder),
            env={**env, **secrets},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    tree = ProcessTree(launcher)
    try:
        yield tree
    finally:
        tree.kill()
