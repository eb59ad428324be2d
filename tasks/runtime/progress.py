"""Shows a step's progress: a live bar in a terminal, and a log line and a Prefect artifact at intervals."""

import logging
import threading
import time
from datetime import timedelta
from typing import cast
from uuid import UUID

from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.context import FlowRunContext
from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from ...store.records import Progress
from .server import in_background

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


class ProgressDisplay:
    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = (TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[status]}"))
        # The bars of trials that run side by side would overwrite each other.
        is_shown = console.is_terminal and threading.current_thread() is threading.main_thread()
        self._bar = Bar(*columns, console=console, transient=True, redirect_stdout=False, disable=not is_shown)
        self._task = self._bar.add_task("", status="")
        self._first: tuple[float, Progress] | None = None
        self._last_line = time.monotonic()
        self._artifact: UUID | None = None

    def close(self) -> None:
        self._bar.live.stop()

    def show(self, progress: Progress) -> None:
        now = time.monotonic()
        began = self._first is None or self._first[1].label != progress.label
        if self._first is None or began:
            self._first = (now, progress)
        status = describe(progress, progress.done - self._first[1].done, now - self._first[0])
        self._bar.update(
            self._task, description=progress.label, completed=progress.done, total=progress.total, status=status
        )
        self._bar.start()
        due = now - self._last_line > _SECONDS_BETWEEN_LINES
        if due:
            self._last_line = now
            logger.info("%s: %s", progress.label, status, extra={"progress": True})
        if progress.is_training and (due or began or progress.done == progress.total) and FlowRunContext.get():
            in_background(lambda: self._publish(100 * progress.done / progress.total, f"Training: {status}"))

    def _publish(self, percent: float, description: str) -> None:
        if self._artifact is None:
            self._artifact = cast(UUID, create_progress_artifact(percent, description=description))
        else:
            update_progress_artifact(self._artifact, percent, description)


def describe(progress: Progress, done_since: int, seconds_since: float) -> str:
    parts = [
        f"step {progress.done}/{progress.total}" if progress.is_training else f"{progress.done / progress.total:.0%}"
    ]
    if progress.loss is not None:
        parts.append(f"loss {progress.loss:.4f}")
    if done_since > 0 and progress.done < progress.total:
        left = timedelta(seconds=round((progress.total - progress.done) * seconds_since / done_since))
        parts.append(f"{left} left")
    return ", ".join(parts)
