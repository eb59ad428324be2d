"""Takes a recipe as far as its training job, as the pipeline does, but in this process and without Prefect."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.inputs import data_files, inputs_key
from ..methods import row_format
from ..models.sources import fill_defaults, resolve_start
from ..recipes import Recipe
from ..recipes.loading import build_recipe
from ..recipes.methods import recipe_class
from ..store.identity import open_run
from ..store.records import Progress
from ..worker import prepare
from ..worker.jobs import PrepareJob, TrainJob


@dataclass
class LocalChannel:
    """Asks training to save and stop once it has taken `stop_after` steps."""

    stop_after: int | None = None
    steps: int = 0

    def progress(self, progress: Progress) -> None:
        self.steps = progress.done if progress.is_training else self.steps

    def stop_requested(self) -> bool:
        return self.stop_after is not None and self.steps + 1 >= self.stop_after


def scratch_recipe(folder: Path, values: dict[str, Any], *overrides: str) -> Recipe:
    """Every row is trained on, by one process unless an override says otherwise."""
    values = {"method": "sft", "output_dir": str(folder / "runs"), "compute": {"processes": 1}} | values
    values["data"] = values["data"] | {"validation_fraction": 0, "test_fraction": 0}
    return build_recipe(recipe_class(values["method"]), values, overrides)


def training_job(recipe: Recipe) -> TrainJob:
    files, start = data_files(recipe), resolve_start(recipe)
    recipe = fill_defaults(recipe, start)
    key = inputs_key(recipe, start, files, row_format(recipe.method))
    data = prepare.run(PrepareJob(recipe=recipe, start=start, files=files, inputs_key=key), LocalChannel())
    return TrainJob(recipe=recipe, start=start, data=data, run=open_run(recipe, start, data))
