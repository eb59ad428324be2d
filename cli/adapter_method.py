"""Tells which method loads a model or an adapter that lies outside any run."""

import json
from pathlib import Path
from typing import Any


def method_of(adapter: Path, config: dict[str, Any], base: Path | None) -> str:
    """`config` is the adapter's own, and `base` is the folder of its base model. A whole model is its own base."""
    from transformers.models.auto import modeling_auto as auto

    from ..methods.speech.tokenizer import holds_speech_format
    from ..models.causal_lm import is_classifier
    from ..models.sources import SCORING_ADAPTER

    if holds_speech_format(_read(adapter / "tokenizer_config.json")):
        return "speech"
    base_config = _read(base / "config.json") if base else {}
    if config.get("task_type") == SCORING_ADAPTER or is_classifier(base_config):
        return "reward"
    model_type = base_config.get("model_type")
    # PEFT notes the model's class when the adapter has no task type.
    noted = (config.get("auto_mapping") or {}).get("base_model_class")
    name = noted or next(iter(base_config.get("architectures") or []), "")
    if model_type in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and not (noted or "").endswith("ForCausalLM"):
        # These are also trained on text alone. Such an adapter is saved with a tokenizer and no processor.
        text_alone = any(adapter.glob("tokenizer*")) and not any(adapter.glob("*processor_config.json"))
        return "sft" if text_alone else "vlm"
    masked = name.endswith("ForMaskedLM") or model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return "mlm" if masked and config.get("task_type") != "CAUSAL_LM" else "sft"


def _read(file: Path) -> dict[str, Any]:
    """A damaged file is reported by whatever loads it next."""
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
