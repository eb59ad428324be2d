"""Loads a model that generates text, and fits it to its tokenizer."""

from contextlib import suppress
from typing import Any

from transformers import AutoModelForCausalLM, GenerationConfig

from ..data.chat.template import ChatTemplate, tokenizer_of
from ..errors import UserError
from ..patches import keep_stop_tokens
from ..recipes import Recipe
from .loading import Loading, load_pretrained
from .vocabulary import grow_embeddings


def load_causal_lm(loading: Loading, recipe: Recipe, tokenizer: Any) -> Any:
    model = load_pretrained(loading.model_class(AutoModelForCausalLM), loading)
    fit_to_tokenizer(model, tokenizer)
    return model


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
