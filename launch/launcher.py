"""Runs a heavy step in a subprocess, follows it, and says why it failed."""

import logging
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from .. import errors
from ..errors import DiskFull, Diverged, OutOfMemory, TransientError, TuneyardError
from ..store.disk import disk_full, has_no_room
from ..store.locations import address
from ..store.records import Progress
from ..store.temporary import temporary_folder
from ..worker.jobs import ALIVE, DONE, EVENTS, FAILURES, JOB, STOP, Assignment, Event, Failure, Job, RunJob
from .commands import Command
from .machines import offered
from .processes import ProcessTree, started

logger = logging.getLogger(__name__)

ShowProgress = Callable[[Progress], None]

SECONDS_TO_SAVE = 25.0  # Prefect kills a cancelled flow after 30
SECONDS_OF_SILENCE = 3600.0
_OUT_OF_MEMORY_RETRIES = 4


class StopRequested(BaseException):
    """`show` raises it to have the step save and stop. Nothing will kill this process, so saving may take its time."""


def launch(jobs: Sequence[Job], command: Command, log: Path, secrets: Mapping[str, str], show: ShowProgress) -> None:
    """Run the first job, then the others if they can be. The subprocess's own output is appended to `log`."""
    job, *later = jobs
    if job.kind.endswith("metrics"):
        command = replace(command, may_fork=False)  # it would wait for libraries that it does not need
    while True:
        try:
            return _launch(Assignment(jobs=[job, *later], processes=command.processes), command, log, secrets, show)
        except OutOfMemory:
            if not isinstance(job, RunJob) or job.out_of_memory == _OUT_OF_MEMORY_RETRIES:
                break
            logger.warning("Out of memory. Trying again with smaller micro-batches; the result is the same.")
            job = job.model_copy(update={"out_of_memory": job.out_of_memory + 1})
    raise TuneyardError(
        f"The {job.kind} step does not fit in memory. Lower data.max_length, set model.quantization: 4bit, "
        "or use a larger machine."
    )


def _launch(
    assignment: Assignment, command: Command, log: Path, secrets: Mapping[str, str], show: ShowProgress
) -> None:
    kernel_kills = _kernel_kills()
    with _folder_in(command.meeting_place) if command.meeting_place else temporary_folder() as folder:
        (folder / JOB).write_text(assignment.model_dump_json(), encoding="utf-8")
        (folder / EVENTS).touch()
        with (
            offered(command, folder) if command.meeting_place else nullcontext(),
            started(command, folder, log, secrets) as tree,
            _saving_if_stopped(tree, folder),
        ):
            _follow(tree, folder, log, show)
        if (folder / DONE).exists():
            return
        failures = [Failure.model_validate_json(path.read_bytes()) for path in sorted(folder.glob(FAILURES))]
        # With no room, a process may be unable to say why it failed.
        places = (log.parent, folder.parent)
        if any(failure.kind == DiskFull.__name__ for failure in failures) or (
            not failures and any(map(has_no_room, places))
        ):
            raise disk_full(places)
    # When one process fails, its peers report a lost connection: the cause is the failure that is not transient.
    for failure in sorted(failures, key=lambda failure: failure.kind == TransientError.__name__):
        kind = getattr(errors, failure.kind)
        if kind is TransientError and _kernel_kills() > kernel_kills:
            break
        raise kind(
            f"{failure.message.rstrip('.')}. {_see(log)}"
            if kind in (TuneyardError, TransientError, Diverged)
            else failure.message
        )
    if _kernel_kills() > kernel_kills:
        raise OutOfMemory("The kernel ended it for lack of memory.")
    raise TransientError(
        f"The {assignment.jobs[0].kind} step ended without a result (exit code {tree.launcher.returncode}). {_see(log)}"
    )


@contextmanager
def _folder_in(meeting_place: Path) -> Iterator[Path]:
    meeting_place.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="tuneyard-", dir=meeting_place, ignore_cleanup_errors=True) as name:
        yield Path(name)


def _follow(tree: ProcessTree, folder: Path, log: Path, show: ShowProgress) -> None:
    heard, size, partial = time.monotonic(), 0, b""
    with (folder / EVENTS).open("rb") as events:
        while True:
            ended = tree.wait(0.25)
            tree.remember()
            *lines, partial = (partial + events.read()).split(b"\n")
            for event in map(Event.model_validate_json, lines):
                if event.progress:
                    show(event.progress)
                else:
                    logger.log(event.level, "%s", event.message)
            if ended:
                return
            # Until its first event, a step may be downloading. After that, a library's complaints are no progress.
            if lines or (not events.tell() and log.stat().st_size != size):
                heard, size = time.monotonic(), log.stat().st_size
            if (folder / ALIVE).exists():
                (folder / ALIVE).unlink()
                heard = time.monotonic()
            if time.monotonic() - heard > SECONDS_OF_SILENCE:
                raise TransientError(
                    f"The step made no progress for {SECONDS_OF_SILENCE / 60:.0f} minutes. {_see(log)}"
                )


def _see(log: Path) -> str:
    return f"See {address(log)}."


@contextmanager
def _saving_if_stopped(tree: ProcessTree, folder: Path) -> Iterator[None]:
    """Ctrl-C and Prefect's cancelling raise a BaseException."""
    try:
        yield
    except BaseException as error:
        events = map(Event.model_validate_json, (folder / EVENTS).read_bytes().split(b"\n")[:-1])
        training = any(event.progress and event.progress.is_training for event in events)
        if training and not (folder / DONE).exists() and not isinstance(error, Exception):
            (folder / STOP).touch()
            again = " Press Ctrl-C again to stop at once." if isinstance(error, KeyboardInterrupt) else ""
            print(f"Saving a checkpoint before stopping.{again}", file=sys.stderr)
            tree.wait(SECONDS_OF_SILENCE if isinstance(error, StopRequested) else SECONDS_TO_SAVE)
            if (said := folder / FAILURES.replace("*", "0")).exists():
                logger.info("%s", Failure.model_validate_json(said.read_bytes()).message)
        raise


def _kernel_kills() -> int:
    """How many processes Linux has ended for lack of memory. A process that it ends can report nothing."""
    for file in (Path("/sys/fs/cgroup/memory.events"), Path("/proc/vmstat")):
        with suppress(OSError, KeyError):
            return int(dict(line.split() for line in file.read_text().splitlines())["oom_kill"])
    return 0
