"""Finds the run, the release line or the model that a command's argument stands for."""

import logging
import os
import re
import shlex
from pathlib import Path

from ..errors import TuneyardError, UserError
from ..integrations.chat_endpoint import Endpoint
from ..recipes import load_recipe
from ..recipes.fields import is_store_url, is_url
from ..recipes.loading import RECIPE_ENDINGS
from ..recipes.mistakes import nearest
from ..store.locations import address
from ..store.mirror import fetched
from ..store.runs import ReleaseLine, Run, find_run, folder_at
from .terminal import log_plainly

logger = logging.getLogger(__name__)

_MODEL_FILES = ("config.json", "adapter_config.json", "model.gguf")


def require_run(reference: str) -> Run:
    releases = find_release_line(reference)
    run = find_run(str(releases.folder) if releases else reference)
    if run is None:
        _refuse_untrained_recipe(reference)
        near = _similar_name(reference)
        raise UserError(
            f"{reference} is not a run.{near} Name a folder such as runs/NAME/ID, or runs/NAME for its current release."
        )
    finish_interrupted_change(run.release_line)
    if run.training() is None:
        from ..store.trials import refuse_losing_trial

        refuse_losing_trial(run)
    run.finished_training()
    return run


def model_reference(reference: str) -> str:
    """An endpoint, a folder, a GGUF file or a Hub id as it was given, or else the folder of the run that it names."""
    if Endpoint.named_by(reference):
        return reference
    if is_url(reference) and not is_store_url(reference):
        raise UserError(
            "A model is a URL only as a run in object storage, like s3://bucket/runs/NAME, or as a chat endpoint, "
            "written NAME@http…. Name one of those, or a folder."
        )
    if reference.lower().endswith(".gguf"):
        return reference
    path = Path(reference).expanduser()
    if not find_release_line(reference) and not find_run(reference):
        # A misspelled run must not be sought on the Hub.
        is_hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@.+)?", reference) and not Path(path.parts[0]).is_dir()
        folder = fetched(folder_at(reference))
        if is_hub_id or any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
            return reference
    return address(require_run(reference).folder)


def find_release_line(reference: str) -> ReleaseLine | None:
    """By its folder or URL, its name in runs/, or its recipe file."""
    path = Path(reference).expanduser()
    is_recipe = path.suffix in RECIPE_ENDINGS and path.is_file()
    if is_recipe:
        folders = [ReleaseLine.of(load_recipe(path)).pulled().folder]
    else:
        folders = [folder_at(reference), Path("runs") / reference]
    return next(filter(ReleaseLine.all_runs, (ReleaseLine(folder.resolve()) for folder in folders)), None)


def require_release_line(reference: str) -> ReleaseLine:
    releases = find_release_line(reference)
    if releases is not None:
        return releases
    folder, takes = folder_at(reference), "This command takes a name, and works on its current release."
    if run := find_run(reference) or next(filter(Run.exists, map(Run, folder.parents[:2])), None):
        raise UserError(f"{reference} belongs to one run. {takes} Give {address(run.release_line.folder)}.")
    give = "Give a recipe file, its name, or its folder such as runs/NAME."
    if folder.suffix == ".gguf" or any((folder / name).is_file() for name in _MODEL_FILES):
        raise UserError(f"{reference} is a model. {takes} {give}")
    _refuse_untrained_recipe(reference)
    raise UserError(f"{reference} has no runs.{_similar_name(reference)} {give}")


def _refuse_untrained_recipe(reference: str) -> None:
    """For a reference that stands for no run, but is a recipe's file or its name."""
    for file in (reference, *(f"{reference}{ending}" for ending in RECIPE_ENDINGS)):
        if file.endswith(RECIPE_ENDINGS) and os.path.isfile(file):  # noqa: PTH113 (never raises)
            elsewhere = "" if file == reference else f" If its runs are not in runs/{reference}, name {file}."
            raise UserError(f"{reference} has no runs. Train it with `tuneyard run {shlex.quote(file)}`.{elsewhere}")


def _similar_name(reference: str) -> str:
    """For a name in runs/, also when it is given as runs/NAME."""
    return nearest(
        Path(reference).name,
        (folder.name for folder in Path("runs").glob("[!.]*") if folder.name != Path(reference).name),
    )


def finish_interrupted_change(releases: ReleaseLine) -> None:
    """For a command that only reads. It waits for no other, and leaves a push that has failed to those that write."""
    change = releases.registry().change
    if change and change.state == "started" and os.access(releases.folder, os.W_OK) and not releases.is_busy():
        from ..tasks.release import finish_interrupted

        log_plainly()
        try:
            with releases.locked():
                finish_interrupted(releases)
        except OSError as error:
            logger.warning("An interrupted change of release cannot be finished now: %s.", error.strerror)
        except TuneyardError as error:
            logger.warning("An interrupted change of release cannot be finished now. %s", error)
