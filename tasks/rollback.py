"""Restores an earlier release."""

import logging
from collections.abc import Callable

from ..store.records import RunResult
from ..store.results import result_of
from ..store.runs import ReleaseLine
from .release import finish_change, finish_interrupted
from .runtime.outcomes import refreshing_flow_runs

logger = logging.getLogger(__name__)


def roll_back(
    releases: ReleaseLine, run_id: str | None, show: Callable[[RunResult], None] = lambda result: None
) -> RunResult:
    """After a rollback that was interrupted or failed, the same command finishes it, and goes no further back.

    It counts as interrupted until `show` has returned: a user who has seen no result will repeat the command.
    """
    with releases.locked():
        with refreshing_flow_runs(releases):
            _begin(releases, run_id)
            result = finish_change(releases)
        show(result)
        releases.save(releases.registry().model_copy(update={"change": None}))
    return result


def _begin(releases: ReleaseLine, run_id: str | None) -> None:
    registry = releases.registry()
    if registry.change and registry.change.awaits_its_repeat() and run_id in (None, registry.current):
        logger.info("This finishes the last rollback, which was interrupted. To go further back, use --to RUN.")
        return
    finish_interrupted(releases)
    registry = releases.registry()
    restored = releases.run(registry.rollback_target(run_id))
    # A damaged run fails here, before anything has changed.
    result_of(restored), restored.recipe()
    registry.roll_back(restored.id, releases.pushes())
    releases.save(registry)
