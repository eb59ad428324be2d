"""Finds the parts of a transformers model that training treats apart: towers, experts and their routers."""

import re
from typing import Any

from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

_TOWER = re.compile("vision|visual|audio|multi_modal|connector|embed_tokens_extend")
_ROUTER = re.compile("(.*_)?(router|gate)")


def reads_images(model: Any) -> bool:
    """Whether `AutoModelForImageTextToText` is what loads this model."""
    own_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model.config.model_type)
    return any(kind.__name__ == own_class for kind in type(model).__mro__)


def towers(model: Any) -> dict[str, nn.Module]:
    """The modules that turn images or sound into embeddings, by name. A text model has none."""
    names = {module: name for name, module in model.named_modules()}
    if model.config.get_text_config() is model.config:
        return {names[child]: child for name, child in model.base_model.named_children() if _TOWER.search(name)}
    text = [names[part] for part in (model.get_decoder(), model.get_output_embeddings()) if part is not None]
    # The modules on the way down to the language model and its head. Their other children are the towers.
    way = {name.rsplit(".", depth)[0] for name in text for depth in range(1, name.count(".") + 1)} | {""}
    children = {name: module for module, name in names.items() if name.rpartition(".")[0] in way - set(text)}
    return {name: module for name, module in children.items() if name not in (*way, *text)}


def freeze_towers(model: Any) -> None:
    for tower in towers(model).values():
        tower.requires_grad_(False)
    for weights in loose_weights(model):
        weights.requires_grad_(False)


def loose_weights(model: Any) -> list[nn.Parameter]:
    """Those that lie beside the towers, such as LLaVA's embedding for the end of a row of patches."""
    holders = {name.rpartition(".")[0] for name in towers(model)}
    has_wrapper = model.config.get_text_config() is not model.config
    return [weights for name in holders if has_wrapper for weights in model.get_submodule(name).parameters(False)]


def cross_attention_layers(model: Any) -> dict[str, nn.Module]:
    """Llama 3.2 Vision has them among its decoder's layers, and skips them for text."""
    return {
        name: layer for name, layer in model.named_modules() if "CrossAttentionDecoderLayer" in type(layer).__name__
    }


def routed_experts(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}


def routers(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that choose or weigh experts."""
    blocks = [name.rpartition(".")[0] for name in routed_experts(model)]
    return {
        f"{block}.{name}": child
        for block in blocks
        for name, child in model.get_submodule(block).named_children()
        if _ROUTER.fullmatch(name)
    }


def bypassed_layers(model: nn.Module) -> list[str]:
    """The linear layers whose weight their parent reads without calling them, so that an adapter would be skipped."""
    found = []
    for name, module in model.named_modules():
        if hasattr(module, "A_log") and hasattr(module, "D"):
            # Mamba's fused kernel does, on a GPU. What is trained must not depend on the device.
            found += [f"{name}.{leaf}" for leaf in ("x_proj", "dt_proj", "out_proj") if hasattr(module, leaf)]
        elif name.endswith(".altup"):
            # Gemma 3n mixes its residual streams by a router and two 4-wide tables, and clips the tables itself.
            found += [f"{name}.{leaf}" for leaf, child in module.named_children() if isinstance(child, nn.Linear)]
    return found
