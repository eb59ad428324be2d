"""Releases a run by hand."""

from ..errors import UserError
from ..store.locations import address
from ..store.records import RunResult
from ..store.results import result_of
from ..store.runs import ReleaseLine, Run
from ..store.status import status_of
from ..store.trials import refuse_losing_trial
from .publish import push_unless_there
from .release import finish_change, finish_interrupted
from .report import write_outcome
from .runtime.outcomes import refreshing_flow_runs


def promote(run: Run) -> RunResult:
    """Release a run that waits, was refused, or was rolled back."""
    refuse_losing_trial(run)
    releases = run.release_line
    with run.locked(), releases.locked(), refreshing_flow_runs(releases):
        finish_interrupted(releases)
        recipe, result, registry = run.recipe(), result_of(run), releases.registry()
        if run.id in registry.standing[:-1]:
            raise UserError(
                f"Run {run.id} is an earlier release. "
                f"`tuneyard rollback {address(releases.folder)} --to {run.id}` restores it."
            )
        if registry.current != run.id:
            registry.release(run.id, run.finished_training().model_hash, "promoted", recipe.hub)
            releases.save(registry)
            return finish_change(releases)
        if recipe.hub.repo_id:
            result = push_unless_there(recipe, run, result)
            write_outcome(recipe, run, result)
    return result


def waiting_runs(releases: ReleaseLine) -> list[Run]:
    """Oldest first."""
    registry = releases.registry()
    return [run for run in releases.runs() if status_of(run, registry) == "waiting"]
