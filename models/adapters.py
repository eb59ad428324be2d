"""Adds, loads and merges LoRA adapters."""

import json
import warnings
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load, save

from ..errors import UserError
from ..patches import dora_lengths_from
from ..recipes import Recipe
from ..store.records import ModelSource
from .adapter_targets import ALL_LINEAR, lora_targets
from .dora import row_lengths
from .parts import cross_attention_layers, freeze_towers, towers
from .sources import ADAPTER_CONFIG
from .text_class import fit_text_adapter

_TARGET_SETTINGS = ("target_modules", "target_parameters", "exclude_modules", "rank_pattern", "alpha_pattern")


def add_adapter(
    model: Any,
    recipe: Recipe,
    tokens: list[int],
    task_type: str | None = "CAUSAL_LM",
    frozen: Collection[str] = (),
    **lora_options: Any,
) -> PeftModel:
    """A new adapter, outside the `frozen` modules, that also trains the embedding rows of `tokens`.

    `lora_options` override PEFT's settings.
    """
    lora = recipe.lora
    options = {
        "r": lora.r,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "use_dora": lora.variant == "dora",
        "use_rslora": lora.variant == "rslora",
        **lora_targets(model, lora.target_modules, frozen),
        "modules_to_save": lora.modules_to_save or None,
        "trainable_token_indices": _token_rows(model, tokens, lora.modules_to_save),
        "task_type": task_type,
    }
    modules = dict(model.named_modules())
    for key in ("target_modules", "modules_to_save"):
        for wanted in set(getattr(lora, key)) - {ALL_LINEAR}:
            if not any(name == wanted or name.endswith(f".{wanted}") for name in modules):
                leaves = {name.rpartition(".")[2] for name, module in modules.items() if hasattr(module, "weight")}
                raise UserError(f'lora.{key}: the model has no "{wanted}". It has {", ".join(sorted(leaves))}.')
    if any(name.endswith(tuple(lora.target_modules)) for name in _embedding_names(model)[1:]) and task_type:
        raise UserError("lora.target_modules: the output head takes no adapter. Name it in lora.modules_to_save.")
    if lora.modules_to_save and _is_tied(model) and _saved_whole(model, lora.modules_to_save):
        # Otherwise one of the two would be trained alone, and a merged model could not hold the result.
        options["ensure_weight_tying"] = True
    options |= lora_options
    if options["use_dora"] and options["target_parameters"]:
        raise UserError("lora.variant: routed experts take no DoRA adapter. Leave them out of lora.target_modules.")
    torch.manual_seed(recipe.seed)
    try:
        with warnings.catch_warnings(), dora_lengths_from(row_lengths):
            warnings.filterwarnings("ignore", "fan_in_fan_out is set to False")
            adapted = get_peft_model(model, LoraConfig(**options))
    except ValueError as error:
        raise UserError(f"lora: {str(error).splitlines()[0]}") from error
    for name, lengths in model.named_parameters():
        layer, is_length, _ = name.partition(".lora_magnitude_vector")
        if is_length and not lengths.is_meta and not lengths.all():
            raise UserError(
                f"lora.variant: DoRA divides by the length of each row of weights, and {layer} has a row of zeros. "
                "Use plain, or leave that layer out of lora.target_modules."
            )
    return adapted


def train_on_text(model: Any, recipe: Recipe, tokens: list[int], **lora_options: Any) -> Any:
    """Some chat models come with towers for images or sound, which text never reaches, so they are left frozen."""
    freeze_towers(model)
    skipped = cross_attention_layers(model)
    for layer in skipped.values():
        layer.requires_grad_(False)
    if not recipe.lora.enabled:
        return model
    return add_adapter(model, recipe, tokens, frozen=[*towers(model), *skipped], **lora_options)


def targets_in(checkpoint: Path, recipe: Recipe) -> dict[str, Any]:
    """The layers that all-linear stood for when a checkpoint was saved, as `lora_options`. A resume needs the same."""
    try:
        config = json.loads((checkpoint / ADAPTER_CONFIG).read_bytes())
    except (OSError, ValueError):
        return {}
    if ALL_LINEAR not in recipe.lora.target_modules:
        return {}
    return {key: config[key] for key in _TARGET_SETTINGS if key in config}


def load_adapter(model: Any, folder: Path, trainable: bool = False, dropout: float | None = None) -> PeftModel:
    config = LoraConfig.from_pretrained(folder)
    if dropout is not None:
        config.lora_dropout = dropout
    # The files at hand, so that PEFT asks the Hub nothing when it saves.
    config.base_model_name_or_path, config.revision = model.name_or_path, None
    names = fit_text_adapter(model, folder, config)
    try:
        with warnings.catch_warnings(), dora_lengths_from(row_lengths):
            warnings.filterwarnings("error", "Found missing adapter keys")
            if _is_tied(model):
                # PEFT saves a tied head's copy of the new tokens' rows, and then does not expect it.
                warnings.filterwarnings("ignore", r"Found unexpected adapter keys: \['[^']*trainable_tokens_delta'\]")
            # Left to itself, PEFT reads the file onto the first GPU, in every process.
            return PeftModel.from_pretrained(
                model, folder, config=config, is_trainable=trainable, torch_device="cpu", key_mapping=names
            )
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, OSError, UserWarning) as error:
        cause = " ".join(str(error).split())[:240]
        raise UserError(f"The adapter in {folder} does not fit the model: {cause} Name its own base model.") from error


def without_adapter(model: Any) -> Any:
    """The transformers model inside PEFT's wrapper. Its layers keep their adapters."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def name_the_base(folder: Path, base: ModelSource) -> None:
    """Have a saved adapter name its base by Hub id and commit, which hold on any machine."""
    file = folder / ADAPTER_CONFIG
    if not file.is_file():
        return
    config = json.loads(file.read_bytes())
    if base.hub_id:
        config |= {"base_model_name_or_path": base.hub_id, "revision": base.commit}
    # PEFT writes this from a set, in an order that differs between processes.
    if isinstance(config.get("target_modules"), list):
        config["target_modules"].sort()
    file.write_text(json.dumps(config, indent=2, sort_keys=True), encoding="utf-8")


def name_doras_lengths(folder: Path) -> None:
    """Under the names that PEFT saves, transformers' `pipeline` leaves them out. Both libraries read these."""
    file = folder / "adapter_model.safetensors"
    if not file.is_file() or not json.loads((folder / ADAPTER_CONFIG).read_bytes()).get("use_dora"):
        return
    # From bytes, since a mapped file cannot be written over.
    weights = load(file.read_bytes())
    named = {name + ".weight" * name.endswith(".lora_magnitude_vector"): values for name, values in weights.items()}
    file.write_bytes(save(named, {"format": "pt"}))


def count_parameters(model: Any) -> tuple[Counter[str], Counter[str]]:
    """The trainable parameters and all parameters, by device."""
    trainable: Counter[str] = Counter()
    total: Counter[str] = Counter()
    for parameter in model.parameters():
        packed = getattr(parameter, "quant_state", None)  # two 4-bit weights share a byte
        count = packed.shape.numel() if packed else parameter.numel()
        total[str(parameter.device)] += count
        trainable[str(parameter.device)] += count if parameter.requires_grad else 0
    return trainable, total


def _is_tied(model: Any) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


def _embedding_names(model: Any) -> list[str]:
    names = {module: name for name, module in model.named_modules()}
    return [names[layer] for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer]


def _saved_whole(model: Any, modules_to_save: list[str]) -> list[str]:
    return [name for name in _embedding_names(model) if any(name.endswith(saved) for saved in modules_to_save)]


def _token_rows(model: Any, tokens: list[int], modules_to_save: list[str]) -> dict[str, list[int]] | None:
    if not tokens:
        return None
    whole = _saved_whole(model, modules_to_save)
    names = _embedding_names(model)
    if _is_tied(model):
        names = [] if whole else names[:1]
    return {name: tokens for name in names if name not in whole} or None
