"""Runs jobs in a subprocess, with the recipe's secrets and a display of their progress."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from threading import Event
from typing import Any

from prefect.context import FlowRunContext
from prefect.exceptions import Pause
from prefect.states import State

from ...launch.commands import Command
from ...launch.launcher import StopRequested, launch
from ...store.records import Progress
from ...worker.jobs import Job
from .progress import ProgressDisplay
from .secrets import secret_env


def run_jobs(jobs: Sequence[Job], command: Command, log: Path, stop: Event | None = None) -> None:
    """Only the main thread sees a signal. It passes one on to the jobs of other threads by setting `stop`."""
    with closing(ProgressDisplay()) as display:

        def show(progress: Progress) -> None:
            display.show(progress)
            # Prefect itself would stop only between two tasks, which may be hours away.
            if _suspension() or (stop and stop.is_set()):
                raise StopRequested

        try:
            launch(jobs, command, log, secret_env(jobs[0].recipe), show)
        except StopRequested:
            raise Pause(state=_suspension()) from None


def _suspension() -> State[Any] | None:
    context = FlowRunContext.get()
    return context.flow_run_suspension_request.get_state() if context else None
