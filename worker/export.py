"""The step that merges an adapter into its base model."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch

from ..data.chat.parsing import find_parser
from ..errors import UserError
from ..methods import encoding
from ..methods.loading import base_model
from ..models.adapters import load_adapter
from ..models.processor_files import add_processor_files
from ..models.sources import ADAPTER_CONFIG, on_this_machine
from ..recipes import Recipe
from ..store.checkpoints import copy_model
from ..store.files import new_folder
from ..store.mirror import fetched
from ..store.portable import make_portable, tokenizer_config, update_tokenizer_config
from ..store.prompt_defaults import export_defaults
from ..store.records import ModelSource
from ..store.runs import Run, find_run
from .jobs import Channel, ExportJob


def run(job: ExportJob, channel: Channel) -> None:
    export(job.recipe, job.base, job.model, job.out)


def export(recipe: Recipe, base: ModelSource, folder: Path, out: Path, prompted_as: Run | None = None) -> None:
    """Write a model that needs no adapter. `folder` is a saved model or a checkpoint.

    The system prompt and the tools of the run `prompted_as` are recorded beside it.
    """
    fetched(folder)
    with new_folder(out) as written:
        if (folder / ADAPTER_CONFIG).is_file():
            _merge(recipe, base, folder, written)
        else:
            copy_model(folder, written)
            add_processor_files(written, base.path)
        make_portable(written)
        _add_parser(written)
        if prompted_as:
            export_defaults(prompted_as, written)


def _add_parser(folder: Path) -> None:
    """`transformers serve` reads tool calls only by a parser that the tokenizer's config holds."""
    config = tokenizer_config(folder)
    if isinstance(template := config.get("chat_template"), str) and not config.get("response_template"):
        update_tokenizer_config(folder, response_template=find_parser(None, template))


def _merge(recipe: Recipe, base: ModelSource, folder: Path, merged: Path) -> None:
    base_folder = on_this_machine(base, recipe)
    has_tokenizer = any(folder.glob("tokenizer*")) or base_folder is None
    processor = encoding(recipe.method).load_processor(folder if has_tokenizer else base_folder or folder, recipe)
    model = base_model(
        recipe,
        base_folder,
        processor,
        quantization="none",  # merged into 4-bit weights, most of the adapter would be rounded away
        device=torch.device("cpu"),  # unquantised, the model may not fit its GPU
        dtype=getattr(torch, _merging_dtype(recipe, folder, base_folder)),
        attention=None,
        fused_kernels=False,
    )
    model = load_adapter(_unquantised(model), folder).merge_and_unload()
    model.save_pretrained(merged)
    processor.save_pretrained(merged)
    add_processor_files(merged, base_folder)
    if (folder / "generation_config.json").is_file():
        shutil.copy(folder / "generation_config.json", merged)


def _merging_dtype(recipe: Recipe, folder: Path, base: Path | None) -> str:
    """The precision that the adapter was trained and scored in; where that is not on record, its base model's."""
    if recipe.model.dtype != "auto":
        return recipe.model.dtype
    run = find_run(str(folder))
    if run and (training := run.training()):
        return training.dtype
    config = json.loads((base / "config.json").read_bytes()) if base else {}
    stored = config.get("dtype") or config.get("torch_dtype")
    return stored if stored in ("bfloat16", "float16") else "float32"


def _unquantised(model: Any) -> Any:
    """Some base models are published quantised."""
    try:
        return model.dequantize() if getattr(model, "is_quantized", False) else model
    except NotImplementedError:
        raise UserError(
            "The base model is stored quantised, in a way that cannot be undone, so nothing can be merged into it. "
            "Serve the adapter, or train on the unquantised model."
        ) from None
