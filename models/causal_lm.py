"""Loads a model that generates text, and fits it to its tokenizer."""

import json
import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from ..data.chat.template import ChatTemplate, tokenizer_of
from ..errors import UserError
from ..patches import keep_stop_tokens
from ..recipes import Recipe
from .llama4 import expose_body
from .loading import Loading, load_pretrained
from .parts import reads_images
from .vocabulary import grow_embeddings

logger = logging.getLogger(__name__)


def load_causal_lm(loading: Loading, recipe: Recipe, tokenizer: Any) -> Any:
    """A checkpoint with towers is loaded whole, so that adapters and exports have the names of its own class."""
    stored = stored_config(loading.folder)
    if is_classifier(stored):
        logger.warning("The model in %s was trained to score text, so it may no longer write well.", loading.folder)
    has_own_code = loading.trust_remote_code and "AutoModelForCausalLM" in (stored.get("auto_map") or ())
    default = AutoModelForImageTextToText if takes_images(stored) and not has_own_code else AutoModelForCausalLM
    return load_generating_model(loading.model_class(default), loading, tokenizer)


def load_generating_model(model_class: Any, loading: Loading, processor: Any) -> Any:
    stored = stored_config(loading.folder)
    if stored.get("model_type") in ("gemma3n", "gemma3n_text"):
        # It clips these small tables in place, which packed weights do not allow.
        loading = replace(loading, unquantised=(*loading.unquantised, "prediction_coefs", "correction_coefs"))
    model = load_pretrained(model_class, dequantising(loading))
    expose_body(model)
    if reads_images(model) and model.base_model is model:
        raise UserError(
            f"model.name: a {type(model).__name__} cannot be trained, because it gives no hidden states apart from "
            "its output head. Name another model."
        )
    fit_to_tokenizer(model, processor)
    return model


def stored_config(folder: Path | None) -> dict[str, Any]:
    """Empty for a missing or damaged file, which loading then reports."""
    try:
        return json.loads((folder / "config.json").read_bytes()) if folder else {}
    except (OSError, ValueError):
        return {}


def is_classifier(config: dict[str, Any]) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())


def takes_images(config: dict[str, Any]) -> bool:
    """Whether a config.json is that of a decoder-only model of transformers' that reads images and text."""
    own_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.get("model_type", ""))
    text_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.get("model_type", ""))
    # A language model may be saved by itself under the config of the whole.
    saved_as_text = text_class != own_class and text_class in (config.get("architectures") or ())
    return bool(own_class) and not saved_as_text and not config.get("is_encoder_decoder")


def dequantising(loading: Loading) -> Loading:
    """Weights that are published in these formats have kernels for inference only."""
    stored = stored_config(loading.folder).get("quantization_config") or {}
    if (method := stored.get("quant_method")) not in ("mxfp4", "fp8"):
        return loading
    if loading.quantization != "none":
        raise UserError(
            f"model.quantization: the model is stored in {method.upper()}, which is unpacked for training and cannot "
            "be quantised again as it loads. Set it to none, or name a copy of the model in bfloat16."
        )
    return replace(loading, config={"quantization_config": stored | {"dequantize": True}} | loading.config)


def fit_to_tokenizer(model: Any, processor: Any) -> None:
    """Give a generating model a row for each token, and have it stop on the tokens that end a turn."""
    tokenizer = tokenizer_of(processor)
    grow_embeddings(model, len(tokenizer))
    generation = model.generation_config = model.generation_config or GenerationConfig()
    known = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    stops = [tokenizer.eos_token_id, *known]
    if processor.chat_template:
        # A model that is trained on plain text alone may come with a template that we cannot use.
        with suppress(UserError):
            stops = tokenizer.convert_tokens_to_ids(ChatTemplate(processor).stop_tokens) + stops
    generation.eos_token_id = [token for token in dict.fromkeys(stops) if token is not None]
    generation.pad_token_id = tokenizer.pad_token_id
    keep_stop_tokens(generation)
