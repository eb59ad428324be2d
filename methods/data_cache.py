"""Keeps the cache from holding every version of a data set that grows."""

from pathlib import Path

from ..recipes import Recipe
from ..store.files import is_locked, remove_folder, value_hash, write_text
from ..store.runs import runs_beside

# A flow that began before the data changed may be about to start on the version before.
_VERSIONS_KEPT = 2


def drop_old_versions(recipe: Recipe, newest: Path) -> None:
    """Delete what the same settings prepared from the same locations earlier, unless a run is working on it."""
    data = recipe.data
    source = value_hash(recipe.data_identity(), data.train, data.validation, data.test, recipe.model.name)
    write_text(newest.with_suffix(f".{source}"), "")
    marks = sorted(newest.parent.glob(f"[!.]*.{source}"), key=_written, reverse=True)[_VERSIONS_KEPT:]
    if not marks:
        return
    in_use = {run.info().identity["data"] for run in runs_beside(recipe) if is_locked(run.lock)}
    for mark in (mark for mark in marks if mark.stem not in in_use):
        remove_folder(mark.with_suffix(""))
        mark.with_suffix(".log").unlink(missing_ok=True)
        mark.unlink(missing_ok=True)


def _written(mark: Path) -> int:
    try:
        return mark.stat().st_mtime_ns
    except FileNotFoundError:  # another process is clearing up too
        return 0
