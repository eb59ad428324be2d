"""Loads a language model with a head that gives one score, and adapters for it."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import CONFIG_MAPPING, AutoModelForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from ...errors import UserError
from ...models.adapters import load_adapter, train_on_text
from ...models.causal_lm import dequantising, is_classifier, stored_config
from ...models.loading import Loading, load_pretrained
from ...models.sources import ADAPTER_CONFIG, SCORING_ADAPTER
from ...models.vocabulary import grow_embeddings
from ...recipes import RewardRecipe

_HEAD, _TEXT_HEAD = "score", "lm_head"
_WEIGHTS = "adapter_model.safetensors"


def load_reward_model(loading: Loading, recipe: RewardRecipe, tokenizer: Any) -> Any:
    """A new head starts at zero, so that the starting model has no preference. A random one would have some."""
    stored = stored_config(loading.folder)
    kind, has_own_code = stored.get("model_type"), loading.own_class or loading.trust_remote_code
    if kind in CONFIG_MAPPING and kind not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES and not has_own_code:
        raise UserError(
            f"model.name: transformers has no class that gives a {kind} model a score. Name a model of another "
            "family, such as Llama, Qwen or Gemma 3."
        )
    if is_classifier(stored) and (labels := len(stored.get("id2label") or "01")) != 1:
        raise UserError(
            f"model.name: this is a classifier with {labels} labels. Name a language model, or a model with one score."
        )
    loading = replace(loading, config=loading.config | {"num_labels": 1}, unquantised=(*loading.unquantised, _HEAD))
    model_class = loading.model_class(AutoModelForSequenceClassification)
    model = load_pretrained(model_class, dequantising(loading), zero_if_missing=[f"{_HEAD}.weight"])
    if not isinstance(getattr(model, _HEAD, None), nn.Linear):
        raise UserError(
            f"model.name: a {type(model).__name__} does not read its score at the last token. "
            "Name a decoder-only language model."
        )
    grow_embeddings(model, len(tokenizer))
    # transformers finds the end of a row by it.
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return model


def make_trainable(model: Any, recipe: RewardRecipe, tokens: list[int]) -> Any:
    """PEFT trains the head whole beside the adapter."""
    trainable = train_on_text(model, recipe, tokens, task_type=SCORING_ADAPTER)
    if not recipe.lora.enabled:
        # Beside a vision tower, the head was frozen as if it were one.
        model.score.requires_grad_(True)
    return trainable


def load_starting_adapter(model: Any, folder: Path, **options: Any) -> Any:
    """An adapter that was trained to write, as by SFT, gets the model's head in place of its own."""
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    if config.get("task_type") == SCORING_ADAPTER:
        return load_adapter(model, folder, **options)
    try:
        weights = {name: values for name, values in load_file(folder / _WEIGHTS).items() if _TEXT_HEAD not in name}
    except (OSError, SafetensorError):
        raise UserError(f"model.adapter: {folder} has no readable {_WEIGHTS}. Save the adapter again.") from None
    weights[f"base_model.model.{_HEAD}.weight"] = model.score.weight.detach().cpu()
    config |= {"task_type": SCORING_ADAPTER, "ensure_weight_tying": False}
    for key in ("modules_to_save", "trainable_token_indices"):
        config[key] = _without_text_head(config.get(key))
    with tempfile.TemporaryDirectory(prefix="tuneyard-adapter-") as copy:
        Path(copy, ADAPTER_CONFIG).write_text(json.dumps(config), encoding="utf-8")
        save_file(weights, Path(copy, _WEIGHTS))
        try:
            return load_adapter(model, Path(copy), **options)
        except UserError as error:
            raise UserError(str(error).replace(copy, str(folder))) from error


def _without_text_head(names: list[Any] | dict[str, Any] | None) -> list[Any] | dict[str, Any] | None:
    kept = [name for name in names or () if _TEXT_HEAD not in str(name)]
    return ({name: names[name] for name in kept} if isinstance(names, dict) else kept) or None
