"""Loads a vision-language model, and decides whether its vision side, the tower and its projector, is trained."""

import re
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForImageTextToText

from ...errors import UserError
from ...models.adapters import add_adapter, without_adapter
from ...models.causal_lm import fit_to_tokenizer
from ...models.loading import META, Loading, load_pretrained
from ...recipes import VLMRecipe


def load_model(loading: Loading, recipe: VLMRecipe, processor: Any) -> Any:
    model_class = loading.model_class(AutoModelForImageTextToText)
    if loading.quantization != "none":
        vision = vision_side(load_pretrained(model_class, replace(loading, device=META)))
        loading = replace(loading, unquantised=(*vision, *loading.unquantised))
    model = load_pretrained(model_class, loading)
    fit_to_tokenizer(model, processor)
    return model


def vision_side(model: Any) -> dict[str, torch.nn.Module]:
    """The modules that come before the language model, by name."""
    model = without_adapter(model)
    children = model.base_model.named_children()
    return {f"{model.base_model_prefix}.{name}": child for name, child in children if child is not model.get_decoder()}


def trains_vision(model: Any) -> bool:
    return any(weights.requires_grad for module in vision_side(model).values() for weights in module.parameters())


def make_trainable(model: Any, recipe: VLMRecipe, tokens: list[int]) -> Any:
    if recipe.lora.enabled:
        # The image token's own embedding is always replaced by features.
        tokens = [token for token in tokens if token != model.config.image_token_id]
        model = add_adapter(model, recipe, tokens, exclude_modules=_kept_from_lora(model, recipe))
    apply_freezing(model, recipe)
    return model


def apply_freezing(model: Any, recipe: VLMRecipe) -> None:
    """Also holds for a loaded adapter, which may have layers on the vision side or lack them."""
    if not recipe.model.freeze_vision:
        if not trains_vision(model):
            source = "model.adapter has" if recipe.model.adapter else "lora.target_modules names"
            raise UserError(f"model.freeze_vision is false, but {source} no layer of the vision tower. Set it to true.")
        return
    for module in vision_side(model).values():
        for name, weights in module.named_parameters():
            # Naming a module in lora.modules_to_save asks for it to be trained.
            if "modules_to_save" not in name:
                weights.requires_grad_(False)


def _kept_from_lora(model: Any, recipe: VLMRecipe) -> str | None:
    if not recipe.model.freeze_vision:
        return None
    pattern = "(" + "|".join(map(re.escape, vision_side(model))) + r")(\..*)?"
    for wanted in recipe.lora.target_modules:
        found = [name for name, _ in model.named_modules() if f".{name}".endswith(f".{wanted}")]
        if found and all(re.fullmatch(pattern, name) for name in found):
            raise UserError(
                f'lora.target_modules: "{wanted}" is in the vision tower. Set model.freeze_vision to false.'
            )
    return pattern
