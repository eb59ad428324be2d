"""Frees the disk space that older runs no longer need."""

import time

from ..recipes import Recipe
from ..store.cache import prepared_files
from ..store.files import remove_folder
from ..store.leases import remove_everywhere
from ..store.runs import ReleaseLine, Run, runs_under
from .runtime.task import pipeline_task

_SECONDS_UNTIL_ABANDONED = 7 * 86400


@pipeline_task
def prune(recipe: Recipe, newest: str) -> None:
    """Delete the checkpoints and prepared data of older runs with this name. Models, scores and reports stay."""
    releases, runs = ReleaseLine.of(recipe), runs_under(recipe.output_dir)
    if releases.is_sweeping():
        return  # its trials hold no lock while they wait for each other
    old = [run for run in runs if run.release_line == releases and run.id != newest and _is_over(run)]
    needed = {
        run.info().prepared_name
        for run in runs
        if run not in old and not (run.release_line != releases and _is_over(run))
    }
    for run in old:
        remove_everywhere(run.checkpoints)
        if (key := run.info().prepared_name) not in needed:
            remove_folder(prepared_files(recipe, key).folder)


def _is_over(run: Run) -> bool:
    ended = run.verdict() is not None or time.time() - run.last_written() > _SECONDS_UNTIL_ABANDONED
    return ended and not run.is_busy()
