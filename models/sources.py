"""Finds the files of a recipe's model, adapter and tokenizer, and pins each to its content. Loads no model library."""

import json
import logging
import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

from ..errors import UserError
from ..integrations.hub_download import NOT_THE_MODEL, SMALL_FILES, download_model, has_weights
from ..recipes import Recipe
from ..recipes.fields import is_url
from ..store.cache import remembered_hash
from ..store.files import value_hash
from ..store.locations import address, is_mirrored, local_path
from ..store.mirror import fetched, stored_files
from ..store.records import ModelSource, StartingModel
from ..store.reward_models import with_pinned_reward_models
from ..store.runs import find_run, folder_at

logger = logging.getLogger(__name__)

R = TypeVar("R", bound=Recipe)

ADAPTER_CONFIG = "adapter_config.json"
SCORING_ADAPTER = "SEQ_CLS"  # the task type of a reward model's adapter
_SAFETENSORS = ["*.safetensors"]
_PICKLED = ["pytorch_model*.bin", "adapter_model.bin"]
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


def resolve_start(recipe: Recipe, token: str | None = None, weights: bool = True) -> StartingModel:
    """Download what is missing. Without `weights`, only what it takes to prepare data and count parameters."""
    model = recipe.model

    def fetch(key: str, location: str, revision: str | None = None, with_weights: bool = weights) -> ModelSource:
        return resolve_source(key, location, revision, recipe, token, with_weights)

    built_in = model.name in recipe.built_in_models
    base = ModelSource(commit=model.name) if built_in else fetch("model.name", model.name, model.revision)
    if base.path:
        _check_base(base.path, model.name)
    adapter = fetch("model.adapter", model.adapter) if model.adapter else None
    tokenizer = adapter if adapter and _has_tokenizer(adapter) else base
    if model.tokenizer.name and ":" not in Path(model.tokenizer.name).name:
        tokenizer = fetch("model.tokenizer", model.tokenizer.name, with_weights=False)
    start = StartingModel(
        base=base,
        adapter=adapter,
        tokenizer=tokenizer,
        others={key: fetch(key, location) for key, location in recipe.other_models().items()},
        weight_bytes=sum(file.stat().st_size for file in _weight_files(base.path)) if base.path else 0,
    )
    for key, source in {"model.adapter": adapter, **start.others}.items():
        if key in recipe.standalone_models:
            continue
        if source and source.path and (source is adapter or (source.path / ADAPTER_CONFIG).is_file()):
            _check_adapter_base(key, source, recipe, start)
    return start


def lacks_weights(start: StartingModel) -> bool:
    """Whether `resolve_start` has more to download."""
    sources = (start.base, start.adapter, *start.others.values())
    return any(source and source.hub_id and source.path and not has_weights(source.path) for source in sources)


def has_large_model(start: StartingModel) -> bool:
    others = (one for one in start.others.values() if one.path and (one.path / "config.json").is_file())
    return any(map(is_large, (start.base, *others)))


def is_large(base: ModelSource) -> bool:
    """Whether its config suggests half a billion parameters or more."""
    config = json.loads((base.path / "config.json").read_bytes()) if base.path else {}
    config = config.get("text_config") or config
    hidden, layers = (
        next((size for name in names if isinstance(size := config.get(name), int)), 0)
        for names in (("hidden_size", "n_embd", "d_model"), ("num_hidden_layers", "n_layer", "n_layers", "num_layers"))
    )
    # Of a small model, the embeddings may be a third.
    return 12 * layers * hidden**2 + (config.get("vocab_size") or 0) * hidden >= 5e8


def fill_defaults(recipe: R, start: StartingModel) -> R:
    """The recipe with each default that depends on something else filled in."""
    recipe = with_pinned_reward_models(recipe).model_copy(deep=True)
    lora = recipe.lora
    recipe.name, recipe.train.learning_rate = recipe.release_name, recipe.learning_rate
    _warn_of_a_lost_system_prompt(recipe, start)
    if start.adapter:
        config = adapter_config(start.adapter)
        targets = config.get("target_modules")
        theirs = {"r": config.get("r"), "alpha": config.get("lora_alpha"), "variant": _variant(config, lora.variant)}
        for key, value in theirs.items():
            if getattr(lora, key) not in (None, value):
                raise UserError(
                    f"lora.{key} is {getattr(lora, key)}, but model.adapter was made with {value}. Leave it out."
                )
            setattr(lora, key, value)
        named = lora.target_modules != ["all-linear"]
        if named and isinstance(targets, list) and _leaves(lora.target_modules) != _leaves(targets):
            raise UserError("lora.target_modules differs from the layers of model.adapter. Leave it out.")
        if set(lora.modules_to_save) - set(config.get("modules_to_save") or ()):
            raise UserError("lora.modules_to_save names modules that model.adapter does not train. Leave it out.")
    elif lora.enabled:
        lora.r, lora.alpha, lora.variant = lora.r or 16, lora.alpha or 32, lora.variant or "plain"
    elif idle := lora.model_dump(exclude={"enabled"}, exclude_defaults=True):
        logger.warning("lora.enabled is off, so every weight is trained and lora.%s has no effect.", next(iter(idle)))
    _check_foreign_checkpoint(recipe)
    return recipe


def _variant(config: dict[str, Any], asked: str | None) -> str:
    """Of an adapter. PEFT can make one that is both DoRA and rsLoRA, and that answers to either name."""
    variants = [name for name in ("dora", "rslora") if config.get(f"use_{name}")] or ["plain"]
    return asked if asked in variants else variants[0]


def _check_foreign_checkpoint(recipe: Recipe) -> None:
    """Only its weights are loaded, into the recipe's adapter, where another scale would give them another meaning."""
    folder, lora = recipe.train.resume_from_checkpoint, recipe.lora
    if not (folder and lora.enabled and Path(folder, ADAPTER_CONFIG).is_file()):
        return
    try:
        config = json.loads(Path(folder, ADAPTER_CONFIG).read_bytes())
    except (OSError, ValueError):
        return  # for whoever resumes from it to report
    made = "but train.resume_from_checkpoint was made with"
    if (variant := _variant(config, lora.variant)) != lora.variant:
        raise UserError(f"lora.variant is {lora.variant}, {made} {variant}. Set it to that.")
    if (alpha := config.get("lora_alpha")) != lora.alpha:
        logger.warning("lora.alpha is %s, %s %s, so its adapter changes in strength.", lora.alpha, made, alpha)


def _warn_of_a_lost_system_prompt(recipe: Recipe, start: StartingModel) -> None:
    path = (start.adapter or start.base).path
    earlier = find_run(str(path)) if path else None
    if earlier is None:
        return
    ours, theirs = (data.for_source(data.main_source) for data in (recipe.data, earlier.recipe().data))
    if getattr(theirs, "system_prompt", None) and getattr(ours, "system_prompt", "") is None:
        logger.warning(
            "Run %s was trained under a system prompt, and this recipe has none. Unless the rows hold it, copy "
            "data.system_prompt from its recipe.",
            earlier.id,
        )


def resolve_source(
    key: str, location: str, revision: str | None, recipe: Recipe, token: str | None, weights: bool
) -> ModelSource:
    """A folder, an earlier run or a Hub id."""
    # A recipe named gpt2 must not stand in for the Hub's gpt2 in its own recipe.
    may_be_run = key != "model.name" or Path(location).is_absolute() or is_url(location)
    if may_be_run and (run := find_run(location, recipe.output_dir)):
        run.finished_training()
        location = str(fetched(run.model))
    elif is_url(location):
        if not stored_files(folder := local_path(location)):
            raise UserError(f"{key}: {location} is not a run. Name a run there, or a folder or Hub id of a model.")
        location = str(fetched(folder))
    if Path(location).is_absolute():
        folder = Path(location)
        if not folder.is_dir():
            raise UserError(f"{key}: there is no folder {folder}. Name a folder that holds a model, or a Hub id.")
        return ModelSource(path=folder, commit=_content_hash(folder, recipe))
    return download(key, location, revision, token, weights)


def _leaves(modules: list[str]) -> set[str]:
    return {name.rpartition(".")[2] for name in modules}


def _content_hash(folder: Path, recipe: Recipe) -> str:
    files = [file for file in sorted(folder.iterdir()) if _matches(file, [*SMALL_FILES, *_SAFETENSORS, *_PICKLED])]
    return value_hash({file.name: remembered_hash(file, recipe) for file in files})


def download(key: str, hub_id: str, revision: str | None, token: str | None, weights: bool = True) -> ModelSource:
    folder = download_model(key, hub_id, revision, token, weights)
    return ModelSource(path=folder, hub_id=hub_id, commit=folder.name)


def on_this_machine(source: ModelSource, recipe: Recipe) -> Path | None:
    """The files of a model that a run pinned, fetched again if the run has moved or the cache was emptied."""
    _fetch_from_storage(source)
    if source.path is None or has_weights(source.path):
        if source.path and source.commit and not source.hub_id and _content_hash(source.path, recipe) != source.commit:
            raise UserError(f"The model in {source.path} has changed since this run trained on it. Put it back.")
        return source.path
    if source.hub_id is None:
        raise UserError(f"This run was trained on the model in {source.path}, which is gone. Put it back there.")
    return download("model.name", source.hub_id, source.commit, None).path


def _fetch_from_storage(source: ModelSource | None) -> None:
    """A model that is another run's, in object storage."""
    if source and source.path and is_mirrored(source.path):
        # A download that was killed may have brought the weights and not the rest.
        fetched(source.path if has_weights(source.path) else folder_at(address(source.path)))


def fetched_here(start: StartingModel) -> StartingModel:
    """Each machine of a run may have a Hub cache of its own."""

    def fetch(source: Any, weights: bool = True) -> Any:
        _fetch_from_storage(source)
        # `tuneyard check` leaves a snapshot that has no weights.
        missing = source and source.hub_id and not (has_weights(source.path) if weights else source.path.is_dir())
        return download("model", source.hub_id, source.commit, None, weights) if missing else source

    return start.model_copy(
        update={
            "base": fetch(start.base),
            "adapter": fetch(start.adapter),
            "tokenizer": fetch(start.tokenizer, weights=False),
            "others": {key: fetch(source) for key, source in start.others.items()},
        }
    )


def adapter_config(adapter: ModelSource) -> dict[str, Any]:
    assert adapter.path
    try:
        return json.loads((adapter.path / ADAPTER_CONFIG).read_bytes())
    except (OSError, ValueError):
        raise UserError(
            f"model.adapter: {adapter.hub_id or adapter.path} has no readable {ADAPTER_CONFIG}. "
            "A whole model goes in model.name."
        ) from None


def _check_base(folder: Path, name: str) -> None:
    if (folder / ADAPTER_CONFIG).is_file():
        raise UserError(f"model.name: {name} is an adapter. Put it in model.adapter, and its base model in model.name.")
    try:
        json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        raise UserError(f"model.name: {name} has no readable config.json. Name a transformers model.") from None


def _check_adapter_base(key: str, adapter: ModelSource, recipe: Recipe, start: StartingModel) -> None:
    config = adapter_config(adapter)
    if config.get("peft_type") != "LORA":
        raise UserError(f"{key} is a {config.get('peft_type')} adapter. Only LoRA is supported.")
    theirs = config.get("base_model_name_or_path")
    if not theirs or start.base.path is None:
        return
    run = find_run(str(adapter.path))
    if run and run.info().start.base.commit == start.base.commit:
        return
    cached = re.search(r"models--([^/]+)/snapshots/", theirs)
    theirs = cached[1].replace("--", "/") if cached else theirs
    if start.base.hub_id and theirs.count("/") == 1 and not Path(theirs).is_absolute():
        same = theirs.lower() == start.base.hub_id.lower()
    elif start.base.hub_id is None and Path(theirs).is_dir():
        same = Path(theirs).resolve() == start.base.path.resolve()
    else:
        # One of the two is a copy from elsewhere: the name is all there is to go by.
        same = Path(theirs).name.lower() == Path(recipe.model.name).name.lower()
    if not same:
        raise UserError(
            f"{key} was trained on {theirs}, but model.name is {recipe.model.name}. Set model.name to its "
            f"base; if they are the same model, change base_model_name_or_path in its {ADAPTER_CONFIG}."
        )
    commit = config.get("revision") or ""
    moved_on = re.fullmatch(r"[0-9a-f]{40}", commit) and commit != start.base.commit
    if start.base.hub_id and moved_on and not recipe.model.revision:
        raise UserError(f"{key} was trained on another commit of {theirs}. Set model.revision: {commit}.")


def _has_tokenizer(source: ModelSource) -> bool:
    return source.path is not None and any((source.path / name).is_file() for name in _TOKENIZER_FILES)


def _matches(file: Path, patterns: list[str]) -> bool:
    wanted = any(fnmatch(file.name, pattern) for pattern in patterns)
    return wanted and file.is_file() and not any(fnmatch(file.name, pattern) for pattern in NOT_THE_MODEL)


def _weight_files(folder: Path) -> list[Path]:
    files = sorted(folder.iterdir())
    return [file for file in files if _matches(file, _SAFETENSORS)] or [f for f in files if _matches(f, _PICKLED)]
