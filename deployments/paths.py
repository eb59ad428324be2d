"""The paths in a recipe, as a job in a container sees them."""

import glob
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import UserError
from ..recipes import Recipe
from ..recipes.fields import Anchor, Settings, fields_of, section_of


@dataclass(frozen=True)
class Volume:
    source: str  # a host folder, or the name of a Docker volume or a volume claim
    folder: str  # where the job sees it

    @property
    def is_host_folder(self) -> bool:
        return self.source.startswith("/")


def inside_job(path: str, volumes: Sequence[Volume]) -> str | None:
    """Where the job finds `path`, or None if no volume holds it."""
    given = PurePosixPath(path)
    places = [(volume.source, volume.folder) for volume in volumes if volume.is_host_folder]
    places += [(volume.folder, volume.folder) for volume in volumes]
    holders = [(outside, inside) for outside, inside in places if given.is_relative_to(outside)]
    if not holders:
        return None
    outside, inside = max(holders, key=lambda holder: len(holder[0]))
    return str(inside / given.relative_to(outside))


def with_job_paths(recipe: Recipe, volumes: Sequence[Volume]) -> Recipe:
    """Refuses a path that is on no volume: the job could not read it, or would lose what it wrote there."""
    unseen = []

    def move(key: str, path: str) -> str:
        if (moved := inside_job(path, volumes)) is None:
            unseen.append(f"{key}: the job cannot see {path}.")
        return moved or path

    values = _with_paths(recipe.model_dump(), type(recipe), move)
    if unseen:
        folders = " or ".join(volume.folder for volume in volumes)
        example = f"{unseen[0].partition(':')[0]}={volumes[0].folder}/NAME"
        mend = f"Give each a place under {folders}, as in {example}, or add a --volume."
        raise UserError("\n".join([*unseen, mend]))
    return type(recipe).model_validate(values)


def missing_inputs(recipe: Recipe) -> dict[str, str]:
    """The paths that the recipe reads and this machine lacks, with their keys."""
    missing = {}

    def look(key: str, path: str) -> str:
        file = path.rpartition(":")[0] if ".py:" in path else path
        if key != "output_dir" and not glob.has_magic(file) and not Path(file).exists():
            missing[file] = key
        return path

    _with_paths(recipe.model_dump(), type(recipe), look)
    return missing


def _with_paths(
    values: dict[str, Any], settings: type[Settings], change: Callable[[str, str], str], prefix: str = ""
) -> dict[str, Any]:
    """`values` with `change(key, path)` in place of each local path. A loaded recipe's are all absolute."""

    def changed(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [changed(key, item) for item in value]
        if isinstance(value, str) and value.startswith(("/", "file:///")):
            return change(key, value.removeprefix("file://"))
        return value

    result = dict(values)
    for key, field in fields_of(settings).items():
        if section := section_of(field):
            result[key] = _with_paths(values[key], section, change, f"{prefix}{key}.")
        elif any(isinstance(item, Anchor) for item in field.metadata):
            result[key] = changed(prefix + key, values[key])
    return result
