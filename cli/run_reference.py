"""Finds the run, or the line of releases, that a command's argument stands for."""

from pathlib import Path

from ..errors import UserError
from ..recipes import load_recipe
from ..recipes.loading import RECIPE_ENDINGS
from ..recipes.mistakes import nearest
from ..store.runs import Run, all_runs, find_run, line_folder


def require_run(reference: str) -> Run:
    line = find_line(reference)
    run = find_run(str(line) if line else reference)
    if run is None:
        near = nearest(reference, (folder.name for folder in Path("runs").glob("[!.]*")))
        raise UserError(
            f"{reference} is not a run.{near} Name a folder such as runs/NAME/ID, or runs/NAME for its current release."
        )
    run.finished_training()
    return run


def find_line(reference: str) -> Path | None:
    """By its folder, its name in runs/, or its recipe file."""
    path = Path(reference).expanduser()
    is_recipe = path.suffix in RECIPE_ENDINGS and path.is_file()
    folders = [line_folder(load_recipe(path))] if is_recipe else [path, Path("runs") / reference]
    return next((folder.resolve() for folder in folders if all_runs(folder)), None)


def require_line(reference: str) -> Path:
    line = find_line(reference)
    if line is None:
        raise UserError(f"{reference} has no runs. Give a recipe file, its name, or its folder such as runs/NAME.")
    return line
