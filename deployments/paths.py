"""The paths in a recipe, as a job in a container sees them."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..errors import UserError
from ..recipes import Recipe
from ..recipes.fields import Anchor, with_locations
from ..recipes.reward_models import NamedRewardModel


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

    def move(key: str, value: str, anchor: Anchor) -> str:
        if named := NamedRewardModel.in_text(value):
            return str(named._replace(location=move(key, named.location, anchor)))
        path = value.removeprefix("file://")
        if not path.startswith("/"):  # a loaded recipe's local paths are all absolute
            return value
        if (moved := inside_job(path, volumes)) is None:
            unseen.append((key, path))
        return moved or path

    values = with_locations(recipe.model_dump(), type(recipe), move)
    problems = "".join(f"{key}: the job cannot see {path}.\n" for key, path in unseen)
    if unseen and not volumes:
        raise UserError(
            f"{problems}The job needs a volume for these, or a run is lost with it. Add a --volume, or keep runs and "
            "data in object storage, as in output_dir=s3://bucket/runs."
        )
    if unseen:
        folders, example = " or ".join(volume.folder for volume in volumes), f"{unseen[0][0]}={volumes[0].folder}/NAME"
        raise UserError(f"{problems}Give each a place under {folders}, as in {example}, or add a --volume.")
    return type(recipe).model_validate(values)


def missing_inputs(recipe: Recipe) -> dict[str, str]:
    """The paths that the recipe reads and this machine lacks, with their keys."""
    missing = {}

    def look(key: str, value: str, _: Anchor) -> str:
        file = (value.rpartition(":")[0] if ".py:" in value else value).removeprefix("file://")
        file = named.location if (named := NamedRewardModel.in_text(value)) else file
        if key != "output_dir" and file.startswith("/") and not glob.has_magic(file) and not Path(file).exists():
            missing[file] = key
        return value

    with_locations(recipe.model_dump(), type(recipe), look)
    return missing
