"""Runs a heavy step in a subprocess, follows it, and leaves no process behind."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from .. import errors
from ..errors import OutOfMemory, TransientError, TuneyardError
from ..methods.jobs import DONE, EVENTS, FAILURES, JOB, STOP, Event, Failure, Job
from .commands import Command
from .progress import ProgressDisplay

logger = logging.getLogger(__name__)

SECONDS_TO_SAVE = 25.0  # Prefect kills a cancelled flow after 30
SECONDS_OF_SILENCE = 3600.0
_OUT_OF_MEMORY_RETRIES = 4


def launch(job: Job, command: Command, log: Path, secrets: Mapping[str, str] | None = None) -> None:
    """The subprocess's own output is appended to `log`. Out of memory, it runs again on smaller micro-batches."""
    for attempt in range(_OUT_OF_MEMORY_RETRIES + 1):
        update = {"flow_pid": os.getpid(), "processes": command.processes, "out_of_memory": attempt}
        try:
            return _launch(job.model_copy(update=update), command, log, secrets or {})
        except OutOfMemory:
            if job.step not in ("train", "evaluate"):
                break
            logger.warning("Out of memory. Trying again with smaller micro-batches; the result is the same.")
    raise TuneyardError(
        f"The {job.step} step does not fit in memory. Lower data.max_length, set model.quantization: 4bit, "
        "or use a larger machine."
    )


def _launch(job: Job, command: Command, log: Path, secrets: Mapping[str, str]) -> None:
    log.parent.mkdir(parents=True, exist_ok=True)
    kernel_kills = _kernel_kills()
    with tempfile.TemporaryDirectory(prefix="tuneyard-") as name, log.open("ab") as output:
        folder = Path(name)
        (folder / JOB).write_text(job.model_dump_json(), encoding="utf-8")
        (folder / EVENTS).touch()
        # In a session of its own, so that Ctrl-C reaches the flow alone and the step gets time to save.
        process = subprocess.Popen(
            command.arguments(folder),
            env={**os.environ, **command.env, **secrets},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        with _ended_afterwards(process, folder) as family, ProgressDisplay() as display:
            _follow(process, family, folder, log, display)
        if (folder / DONE).exists():
            return
        failures = [Failure.model_validate_json(path.read_bytes()) for path in sorted(folder.glob(FAILURES))]
    # When one process fails, its peers report a lost connection: the cause is the failure that is not transient.
    for failure in sorted(failures, key=lambda failure: failure.kind == TransientError.__name__):
        kind = getattr(errors, failure.kind)
        if kind is TransientError and _kernel_kills() > kernel_kills:
            break
        raise kind(
            f"{failure.message.rstrip('.')}. See {log}." if kind in (TuneyardError, TransientError) else failure.message
        )
    if _kernel_kills() > kernel_kills:
        raise OutOfMemory("The kernel ended it for lack of memory.")
    raise TransientError(f"The {job.step} step ended without a result (exit code {process.returncode}). See {log}.")


def _follow(
    process: subprocess.Popen[bytes], family: set[psutil.Process], folder: Path, log: Path, display: ProgressDisplay
) -> None:
    heard, size, partial = time.monotonic(), 0, b""
    with (folder / EVENTS).open("rb") as events:
        while True:
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout=0.25)
            *lines, partial = (partial + events.read()).split(b"\n")
            for event in map(Event.model_validate_json, lines):
                if event.progress:
                    display.show(event.progress)
                else:
                    logger.log(event.level, "%s", event.message)
            if process.returncode is not None:
                return
            if lines or log.stat().st_size != size:
                heard, size = time.monotonic(), log.stat().st_size
                family.update(_descendants(process))
            if time.monotonic() - heard > SECONDS_OF_SILENCE:
                raise TransientError(f"The step made no progress for {SECONDS_OF_SILENCE / 60:.0f} minutes. See {log}.")


@contextmanager
def _ended_afterwards(process: subprocess.Popen[bytes], folder: Path) -> Iterator[set[psutil.Process]]:
    """Yields the set of the step's processes. Ranks leave the launcher's group, so they are remembered one by one."""
    family: set[psutil.Process] = set()
    try:
        yield family
    except BaseException as error:
        if not isinstance(error, Exception) and b'"Training"' in (folder / EVENTS).read_bytes():
            print("Saving a checkpoint before stopping. Press Ctrl-C again to stop at once.", file=sys.stderr)
            (folder / STOP).touch()
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout=SECONDS_TO_SAVE)
        raise
    finally:
        family.update(_descendants(process))
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def _descendants(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    try:
        return psutil.Process(process.pid).children(recursive=True) if process.returncode is None else []
    except psutil.NoSuchProcess:
        return []


def _kernel_kills() -> int:
    """How many processes Linux has ended for lack of memory. A process that it ends can report nothing."""
    for file in (Path("/sys/fs/cgroup/memory.events"), Path("/proc/vmstat")):
        with suppress(OSError, KeyError):
            return int(dict(line.split() for line in file.read_text().splitlines())["oom_kill"])
    return 0
