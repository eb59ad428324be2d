"""Checks what would fail later, while that is still cheap."""

import os
import time

from ..data.files.snapshots import remove_abandoned_snapshots
from ..data.inputs import Files, data_files
from ..errors import TuneyardError, UserError
from ..evaluation.metrics import check_metric_names
from ..integrations.hub import check_access
from ..integrations.tracking import check_trackers
from ..launch.converters import check_programs
from ..launch.topology import topology_of
from ..recipes import Recipe
from ..recipes.fields import is_url, seconds_in
from ..recipes.secrets import warn_of_unset_variables
from ..reports.wording import duration
from ..store.cache import cache_folder, clear_up
from ..store.disk import disk_full, is_disk_full
from ..store.locations import require_shared_work_folder
from ..store.runs import ReleaseLine
from ..store.temporary import remove_abandoned_folders
from .judge import check_judge
from .runtime.secrets import hub_token, secret_env
from .runtime.task import pipeline_task


@pipeline_task
def preflight(recipe: Recipe) -> Files:
    """Returns the data files."""
    # Here, since a command that finds its work done makes no new ones.
    remove_abandoned_folders()
    clear_up(recipe)
    remove_abandoned_snapshots(cache_folder(recipe))
    check_metric_names(recipe)
    warn_of_unset_variables(recipe)
    files = data_files(recipe, hub_token(recipe))
    _check_age(recipe, files)
    if topology_of(recipe).machines > 1:
        require_shared_work_folder(recipe.output_dir)
    secret_env(recipe)
    writable_release_line(recipe)
    check_trackers(recipe)
    if recipe.export.format:
        check_programs(recipe)
    check_judge(recipe)
    if recipe.hub.repo_id:
        check_access(recipe.hub, hub_token(recipe))
    return files


@pipeline_task
def preflight_scoring(recipe: Recipe) -> None:
    """For a flow that only scores."""
    check_metric_names(recipe)
    warn_of_unset_variables(recipe)
    secret_env(recipe)
    ReleaseLine.of(recipe).require_safe_storage()
    check_judge(recipe)


def writable_release_line(recipe: Recipe) -> ReleaseLine:
    folder = ReleaseLine.of(recipe).folder
    # What is left of a URL that was made absolute, as in a recipe that the first release stored or deployed.
    if any(is_url(f"{part}/") for part in folder.parts):
        raise UserError(f"output_dir: {recipe.output_dir} is a URL that was taken for a path. Name a local folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if is_disk_full(error):
            raise disk_full([folder]) from None
        raise UserError(
            f"output_dir: {folder} cannot be made: {error.strerror}. Name a folder you can write."
        ) from None
    if not os.access(folder, os.W_OK):
        raise UserError(f"output_dir: {folder} cannot be written. Name a folder you can write.")
    releases = ReleaseLine(folder)
    releases.require_safe_storage()
    return releases.pulled()


def _check_age(recipe: Recipe, files: Files) -> None:
    if recipe.data.max_age is None:
        return
    # A source with a weight is mixed in, and a fresh copy of it says nothing about the feed.
    sources = recipe.data.sources
    fed = {number for number, source in enumerate(sources) if source.weight is None} or {recipe.data.main_source}
    feed = [file for file in files["train"] if file.source is None or file.source in fed]
    newest = max(feed, key=lambda file: file.modified or 0)
    if newest.modified is None:
        raise UserError(f"data.max_age: the server does not say when {newest.name} was changed. Leave it out.")
    if (age := time.time() - newest.modified) > seconds_in(recipe.data.max_age):
        raise TuneyardError(
            f"The newest training data, {newest.name}, is {duration(age)} old, and data.max_age is "
            f"{recipe.data.max_age}. Check what feeds it."
        )
