"""Finds the model that a run, a folder, a Hub id or a GGUF file stands for. Loads no model library."""

import json
from pathlib import Path
from typing import Any, Literal, Self

from ..errors import UserError
from ..integrations.hub_download import has_weights
from ..recipes import Recipe
from ..recipes.fields import is_store_url
from ..recipes.methods import recipe_class
from ..recipes.user_code import code_identity
from ..store.exports import GGUFExport, GGUFFolder
from ..store.files import folder_hash, value_hash
from ..store.identity import data_settings
from ..store.mirror import fetched
from ..store.prompt_defaults import exported_defaults, prompt_defaults
from ..store.records import ModelSource, PromptDefaults, Record, StartingModel
from ..store.runs import Run, find_run, folder_at, run_holding
from .sources import ADAPTER_CONFIG, adapter_config, resolve_source, resolve_start

# How a recipe shapes its own starting model. Another model brings its own.
_OWN_TO_A_MODEL = ("chat_template", "max_pixels")


class LocalModel(Record):
    """A model that transformers loads here."""

    kind: Literal["local"] = "local"
    settings: dict[str, Any]  # of the recipe that loads it
    start: StartingModel
    run: Run | None = None  # the run that trained it
    trained: Path | None = None  # that run's model or checkpoint
    identity: str  # a hash of the weights and of how they are loaded

    @property
    def recipe(self) -> Recipe:
        return recipe_class(self.settings["method"]).model_validate(self.settings)

    @property
    def defaults(self) -> PromptDefaults | None:
        if self.run:
            return prompt_defaults(self.run)
        folder = (self.start.adapter or self.start.base).path
        return exported_defaults(folder) if folder else None

    def for_method(self, method: str) -> "LocalModel":
        """The same files, loaded by another method with its default settings."""
        values = {key: self.settings[key] for key in ("model", "output_dir")} | {"data": {"train": "none"}}
        if method == "vlm":
            values["data"] |= _saved_pixel_limit(self.start.tokenizer.path)
        recipe = recipe_class(method).model_validate(values)
        return self.model_copy(update={"settings": recipe.model_dump(), "identity": value_hash(self.identity, method)})

    def has_chat_template(self) -> bool:
        folder = self.trained or self.start.tokenizer.path
        if folder is None:
            return False
        config = folder / "tokenizer_config.json"
        return any(folder.glob("chat_template.*")) or (config.is_file() and b'"chat_template"' in config.read_bytes())


class GGUFModel(Record):
    """A file that llama-server runs. It gives answers, and no loss."""

    kind: Literal["gguf"] = "gguf"
    file: Path
    run: Run | None = None  # the run in whose folder it was exported
    repetition_penalty: float = 1.0
    defaults: PromptDefaults | None = None

    @classmethod
    def named_by(cls, reference: str) -> Self | None:
        file, is_stored = Path(reference).expanduser(), is_store_url(reference)
        if file.suffix.lower() != ".gguf" or ("://" in reference and not is_stored):
            return None
        if is_stored:
            file = fetched(folder_at(reference))
        if not file.is_file():
            raise UserError(f"There is no file {reference}. `tuneyard export RUN --format gguf` writes one.")
        folder = file.parent.resolve()
        found, run = cls(file=folder / file.name), Run(folder.parent)
        if found.file == GGUFFolder(folder).file and (export := GGUFExport.stored_in(folder)):
            found.run = run if run.exists() else None
            found.repetition_penalty, found.defaults = export.repetition_penalty, export.defaults
        return found

    @property
    def identity(self) -> str:
        """Names its cached replies. The file may be too large to hash each time."""
        status = self.file.stat()
        return value_hash(
            str(self.file), status.st_size, status.st_mtime_ns, status.st_ctime_ns, self.repetition_penalty
        )


def trained_model(reference: str, output_dir: Path | str = "runs") -> LocalModel | None:
    """For a run or one of its checkpoints."""
    folder = folder_at(reference)
    if (run := run_holding(folder)) and folder != run.model and has_weights(fetched(folder)):
        weights = folder_hash(folder)
    elif run := find_run(reference, output_dir):
        folder, weights = run.model, run.finished_training().model_hash or folder_hash(run.model)
    else:
        return None
    recipe, start = run.recipe(), run.info().start
    identity = value_hash(weights, start.base.commit, _loading_identity(recipe))
    return LocalModel(settings=recipe.model_dump(), start=start, run=run, trained=folder, identity=identity)


def outside_model(
    what: str, reference: str, recipe: Recipe, options: dict[str, Any], token: str | None = None, weights: bool = True
) -> LocalModel:
    """For a folder or a Hub id, of a whole model or an adapter, loaded by the recipe's method.

    `options` are the keys of `model` to load it with. `what` opens each error message.
    """
    folder = Path(reference).expanduser()
    location = str(folder.resolve()) if folder.exists() or reference.startswith((".", "/", "~")) else reference
    values = recipe.model_dump()
    if location != recipe.model.name or recipe.model.adapter:
        name, _, revision = (location, "", "") if Path(location).is_absolute() else location.partition("@")
        source = resolve_source(what, name, revision or None, recipe, token, weights)
        values["model"] = options | _model_keys(what, name, revision or None, source, weights)
        values["data"] = {key: value for key, value in values["data"].items() if key not in _OWN_TO_A_MODEL}
        if "max_pixels" in type(recipe.data).model_fields:
            values["data"] |= _saved_pixel_limit(source.path)
        values["lora"] = {}
    return starting_model_of(type(recipe).model_validate(values), token, weights)


def starting_model_of(recipe: Recipe, token: str | None, weights: bool = True) -> LocalModel:
    start = resolve_start(recipe, token, weights)
    commits = [source and source.commit for source in (start.base, start.adapter, start.tokenizer)]
    identity = value_hash(commits, _loading_identity(recipe), data_settings(recipe), recipe.seed)
    return LocalModel(settings=recipe.model_dump(), start=start, identity=identity)


def _model_keys(what: str, name: str, revision: str | None, source: ModelSource, weights: bool) -> dict[str, Any]:
    assert source.path
    if (source.path / ADAPTER_CONFIG).is_file():
        config = adapter_config(source)
        base = config.get("base_model_name_or_path") or ""
        if not base or (Path(base).is_absolute() and not Path(base).is_dir()):
            raise UserError(f'{source.path / ADAPTER_CONFIG} names the base model "{base}", which is not here. Fix it.')
        base = str(Path(base).resolve()) if Path(base).is_dir() else base
        return {"name": base, "revision": config.get("revision"), "adapter": str(source.path)}
    if not (source.path / "config.json").is_file() or (weights and not has_weights(source.path)):
        raise UserError(f"{what}: {name} is not a run, and holds no transformers model. Name a run or a model.")
    return {"name": name, "revision": revision}


def _saved_pixel_limit(folder: Path | None) -> dict[str, int]:
    """The `data.max_pixels` that leaves a saved processor as it is, so that the model sees pictures as when served."""
    files = [folder / name for name in ("processor_config.json", "preprocessor_config.json")] if folder else []
    for config in (json.loads(file.read_bytes()) for file in files if file.is_file()):
        if limit := _pixel_limit(config.get("image_processor", config)):
            return {"max_pixels": max(64 * 64, limit)}
    return {}


def _pixel_limit(images: dict[str, Any]) -> int | None:
    """The reverse of `limit_pixels` in methods/vlm, from an image processor's saved settings."""
    size = images["size"] if isinstance(images.get("size"), dict) else {}
    if limit := images.get("max_pixels") or size.get("longest_edge"):
        # Qwen's is an area, whatever its name.
        return limit if "merge_size" in images or "max_pixels" in images else limit**2
    if "max_soft_tokens" in images:
        return images["max_soft_tokens"] * (images.get("patch_size", 16) * images.get("pooling_kernel_size", 3)) ** 2
    if images.get("do_image_splitting") and {"max_tiles", "tile_size"} <= images.keys():
        return images["max_tiles"] * images["tile_size"] ** 2
    if {"max_image_tokens", "encoder_patch_size", "downsample_factor"} <= images.keys():
        return images["max_image_tokens"] * (images["encoder_patch_size"] * images["downsample_factor"]) ** 2
    if "max_patches" in images and {"height", "width"} <= size.keys():
        return images["max_patches"] * size["height"] * size["width"]
    return None


def _loading_identity(recipe: Recipe) -> list[Any]:
    model = recipe.model.model_dump(exclude={"name", "revision", "adapter", "tokenizer"}, exclude_defaults=True)
    return [recipe.method, code_identity(model.pop("class", "")), model]
