"""Finds the run that a command's RUN argument stands for."""

from ..errors import UserError
from ..store.records import RunResult
from ..store.runs import Run, find_run


def require_run(reference: str) -> Run:
    run = find_run(reference)
    if run is None:
        raise UserError(
            f"{reference} is not a run. Name a folder such as runs/NAME/ID, or runs/NAME for its current release."
        )
    run.finished_training()
    return run


def require_result(run: Run) -> RunResult:
    result = run.result()
    if result is None:
        raise UserError(f"Run {run.id} has not been through the gate. Run its recipe again to finish it.")
    return result
