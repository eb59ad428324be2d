"""The step that merges an adapter into its base model."""

import shutil
from pathlib import Path

from ...models.adapters import load_adapter
from ...models.sources import ADAPTER_CONFIG, on_this_machine
from ...recipes import Recipe
from ...store.files import new_folder
from ...store.records import ModelSource
from ...store.runs import Run
from ...training.checkpoints import save_as_model
from .. import encoding
from ..assembly import base_model
from ..jobs import Job
from . import Channel, recipe_of


def run(job: Job, channel: Channel) -> None:
    assert job.start and job.run_dir and job.out
    export(recipe_of(job), job.start.base, Run(job.run_dir).model, job.out)


def export(recipe: Recipe, base: ModelSource, folder: Path, out: Path) -> None:
    """Write a model that needs no adapter. `folder` is a saved model or a checkpoint."""
    if not (folder / ADAPTER_CONFIG).is_file():
        save_as_model(folder, out)
        return
    base_folder = on_this_machine(base)
    # Merged into 4-bit weights, most of the adapter would be rounded away.
    recipe = recipe.model_copy(deep=True)
    recipe.model.quantization, recipe.compute.fused_kernels = "none", False
    has_tokenizer = any(folder.glob("tokenizer*")) or base_folder is None
    processor = encoding(recipe.method).load_processor(folder if has_tokenizer else base_folder or folder, recipe)
    model = load_adapter(base_model(recipe, base_folder, processor), folder).merge_and_unload()
    with new_folder(out) as merged:
        model.save_pretrained(merged)
        processor.save_pretrained(merged)
        if (folder / "generation_config.json").is_file():
            shutil.copy(folder / "generation_config.json", merged)
