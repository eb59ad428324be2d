"""Keeps in use what was trained on the language model alone of a checkpoint that also has towers.

`AutoModelForCausalLM` loads such a checkpoint, Qwen3.5's for one, without its towers and with other names for its
layers. Other tools train it so, and Tuneyard did.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from peft import LoraConfig
from safetensors import SafetensorError, safe_open

from .adapter_targets import pattern_of
from .parts import towers

TEXT_CLASS = "transformers:AutoModelForCausalLM"
_TEXT_LAYERS = "base_model.model.model.layers."


def was_trained_as_text(checkpoint: Path, base: Path) -> bool:
    """False for a checkpoint that cannot be read, which is for whoever resumes from it to report."""
    with suppress(OSError, ValueError):
        config = json.loads((base / "config.json").read_bytes())
        if "vision_config" not in config or "text_config" not in config:
            return False
        if (checkpoint / "adapter_config.json").is_file():
            return _has_text_names(checkpoint)
        return "text_config" not in json.loads((checkpoint / "config.json").read_bytes())
    return False


def fit_text_adapter(model: Any, folder: Path, config: LoraConfig) -> dict[str, str] | None:
    """Give `config` the names that `model` has, if it has others. Returns PEFT's `key_mapping` for the weights."""
    if model.config.get_text_config() is model.config or not _has_text_names(folder):
        return None
    names = {module: name for name, module in model.named_modules()}
    if "model.layers" in names.values():
        return None
    mapping = {r"^model\b": names[model.get_decoder()], r"^lm_head\b": names[model.get_output_embeddings()]}

    def renamed(name: str) -> str:
        return next((re.sub(old, new, name) for old, new in mapping.items() if re.match(old, name)), name)

    for key in ("target_modules", "target_parameters", "exclude_modules", "modules_to_save"):
        if (values := getattr(config, key)) and not isinstance(values, str):
            setattr(config, key, type(values)(map(renamed, values)))
    for key in ("trainable_token_indices", "rank_pattern", "alpha_pattern"):
        if isinstance(values := getattr(config, key), dict):
            setattr(config, key, {renamed(name): value for name, value in values.items()})
    # A tower may have layers named as the language model's are.
    excluded = config.exclude_modules or []
    patterns = [excluded] if isinstance(excluded, str) else [rf"(.*\.)?{re.escape(name)}" for name in excluded]
    config.exclude_modules = "|".join(filter(None, [*patterns, pattern_of(towers(model))]))
    return mapping


def _has_text_names(adapter: Path) -> bool:
    with suppress(OSError, SafetensorError), safe_open(adapter / "adapter_model.safetensors", "pt") as stored:
        return any(name.startswith(_TEXT_LAYERS) for name in stored.keys())  # noqa: SIM118
    return False
