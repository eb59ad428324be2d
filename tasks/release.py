"""Makes a model that has passed the current release, and finishes any change of release that was interrupted."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import TuneyardError
from ..integrations.tracking import follow_release
from ..recipes import Recipe
from ..store.records import RunResult, Verdict
from ..store.registry import Change
from ..store.results import result_of
from ..store.runs import ReleaseLine, Run
from .publish import push_unless_there
from .report import refresh_outcomes, write_outcome
from .runtime.events import announce_verdict, emit
from .runtime.task import pipeline_task
from .train import Trained

logger = logging.getLogger(__name__)


@pipeline_task
def release(recipe: Recipe, run: Run, trained: Trained, verdict: Verdict) -> RunResult:
    """Enter a model that has passed in the registry, and record the outcome either way."""
    registry = run.release_line.registry()
    if verdict.passed and not registry.has_released(run.id):
        registry.release(run.id, trained.training.model_hash, "passed", recipe.hub, verdict.best)
    run.release_line.save(registry)
    result = result_of(run, trained.cached)
    # Written now, so that a push that fails for good leaves a run that `tuneyard push` can finish.
    write_outcome(recipe, run, result)
    return result


@contextmanager
def closing_release(run: Run) -> Iterator[None]:
    """In the block, the pipeline itself publishes and announces this run's release, each as a task of its own."""
    registry = run.release_line.registry()
    change = (
        registry.change if registry.change and (registry.change.kind, registry.current) == ("passed", run.id) else None
    )
    try:
        yield
    except TuneyardError:
        if change:
            change.state = "failed"
            run.release_line.save(registry)
        raise
    if change:
        registry.change = None
        run.release_line.save(registry)


def finish_change(releases: ReleaseLine) -> RunResult:
    """Do all that follows from the registry's recorded change. Each part can be done twice without harm.

    A rollback stays on record until its own command has shown the result. The caller holds the release line's lock.
    """
    registry = releases.registry()
    change = registry.change
    assert change and registry.current
    releases.save(registry)
    for run in map(releases.run, dict.fromkeys(release.run_id for release in registry.releases)):
        run.clear_up()
    run = releases.run(registry.current)
    recipe, result = run.recipe(), result_of(run)
    write_outcome(recipe, run, result)
    refresh_outcomes(releases)
    follow_release(releases)
    try:
        for hub in change.hubs:
            result = push_unless_there(recipe.model_copy(update={"hub": hub}), run, result)
            write_outcome(recipe, run, result)
    except TuneyardError:
        change.state = "failed"
        raise
    finally:
        if not change.announced:
            _announce(change, run, result)
            change.announced = True
        releases.save(registry)
    change.state = "done"
    registry.change = change if change.kind == "rolled back" else None
    releases.save(registry)
    return result


def finish_interrupted(releases: ReleaseLine, except_release_of: Run | None = None) -> None:
    """Finish another command's change. If that fails, this one goes on. The caller holds the release line's lock."""
    registry = releases.registry()
    releases.save(registry)
    change = registry.change
    if change is None or change.state == "done":
        return
    if except_release_of and (change.kind, registry.current) == ("passed", except_release_of.id):
        return
    logger.info("Finishing an interrupted change of release: %s is current.", registry.current)
    try:
        finish_change(releases)
    except TuneyardError as error:
        logger.warning("%s is the current release of %s, but: %s", registry.current, releases.name, error)


def _announce(change: Change, run: Run, result: RunResult) -> None:
    if change.kind == "passed":
        announce_verdict(run, result)
    elif change.kind == "promoted":
        emit("released", result, "Promoted by hand.")
    else:
        emit("rolled-back", result, f"Run {run.id} is the current release again, in place of {change.replaced}.")
