"""Loads a vision-language model, and decides whether its vision side, the tower and its projector, is trained."""

import re
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForImageTextToText

from ...errors import UserError
from ...models.adapter_targets import is_named, pattern_of
from ...models.adapters import add_adapter, without_adapter
from ...models.causal_lm import load_generating_model
from ...models.loading import META, Loading, load_pretrained
from ...models.parts import loose_weights, towers
from ...recipes import VLMRecipe

_SOUND = re.compile("audio|speech")


def load_model(loading: Loading, recipe: VLMRecipe, processor: Any) -> Any:
    model_class = loading.model_class(AutoModelForImageTextToText)
    if loading.quantization != "none":
        vision = vision_side(load_pretrained(model_class, replace(loading, device=META)))
        loading = replace(loading, unquantised=(*vision, *loading.unquantised))
    return load_generating_model(model_class, loading, processor)


def vision_side(model: Any) -> dict[str, torch.nn.Module]:
    """The modules that an image goes through before the language model, by name."""
    return {name: tower for name, tower in towers(without_adapter(model)).items() if not _SOUND.search(name)}


def trains_vision(model: Any) -> bool:
    return any(weights.requires_grad for module in vision_side(model).values() for weights in module.parameters())


def make_trainable(model: Any, recipe: VLMRecipe, tokens: list[int]) -> Any:
    if recipe.lora.enabled:
        # The image token's own embedding is always replaced by features.
        tokens = [token for token in tokens if token != model.config.image_token_id]
        model = add_adapter(model, recipe, tokens, frozen=_kept_from_lora(model, recipe))
    apply_freezing(model, recipe)
    return model


def apply_freezing(model: Any, recipe: VLMRecipe) -> None:
    """Also holds for a loaded adapter, which may have layers on the vision side or lack them."""
    if not recipe.model.freeze_vision and not trains_vision(model):
        source = "model.adapter has" if recipe.model.adapter else "lora.target_modules names"
        raise UserError(f"model.freeze_vision is false, but {source} no layer of the vision tower. Set it to true.")
    model = without_adapter(model)
    for module in _frozen(model, recipe).values():
        for name, weights in module.named_parameters():
            # Naming a module in lora.modules_to_save asks for it to be trained.
            if "modules_to_save" not in name:
                weights.requires_grad_(False)
    for weights in loose_weights(model) if recipe.model.freeze_vision else ():
        weights.requires_grad_(False)


def _frozen(model: Any, recipe: VLMRecipe) -> dict[str, torch.nn.Module]:
    """No row reaches a tower for sound."""
    return {name: tower for name, tower in towers(model).items() if recipe.model.freeze_vision or _SOUND.search(name)}


def _kept_from_lora(model: Any, recipe: VLMRecipe) -> list[str]:
    pattern = pattern_of(vision_side(model)) if recipe.model.freeze_vision else None
    for wanted in recipe.lora.target_modules:
        found = [name for name, _ in model.named_modules() if is_named(name, [wanted])]
        if pattern and found and all(re.fullmatch(pattern, name) for name in found):
            raise UserError(
                f'lora.target_modules: "{wanted}" is in the vision tower. Set model.freeze_vision to false.'
            )
    return list(_frozen(model, recipe))
