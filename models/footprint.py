"""Estimates the memory that training takes, from a model's shapes. Its weights need not be loaded."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..recipes import Recipe
from .adapters import without_adapter
from .dora import is_dora
from .hardware import Hardware
from .sizes import size_in

# Python and its libraries on a CPU; CUDA's context and work spaces on a GPU.
LIBRARIES = 2**30
# With the scales of each block.
_QUANTISED_BYTES = {"8bit": 1.0, "4bit": 0.516}
# What an optimizer keeps for a parameter, by a word in its name. Adam keeps two float32 numbers.
_OPTIMIZER_BYTES = {"sgd": 0, "adafactor": 0, "4bit": 1, "8bit": 2, "bnb": 2, "lion": 4, "rmsprop": 4, "adagrad": 4}
_ADAM_BYTES = 8


@dataclass(frozen=True)
class Footprint:
    """Bytes, for one process."""

    fixed: int  # weights, gradients, optimizer state and work spaces
    per_token: int
    per_token_checkpointed: int
    saved_by_checkpointing: int = 0  # the part of `fixed` that checkpointing frees
    stored_quantised: bool = False  # the model's files hold packed weights, whatever the recipe asks for
    mostly_experts: bool = False  # so that quantisation saves little

    def peak(self, tokens: int, checkpointing: bool) -> int:
        if checkpointing:
            return self.fixed - self.saved_by_checkpointing + tokens * self.per_token_checkpointed
        return self.fixed + tokens * self.per_token


class FrozenModel(NamedTuple):
    """A model that is held beside the trained one, such as a teacher. Its passes leave nothing for the backward."""

    model: Any
    quantization: str


def footprint(
    model: Any, recipe: Recipe, hardware: Hardware | None = None, beside: Sequence[FrozenModel] = ()
) -> Footprint:
    """`model` is ready to train, with its adapter. By default, the hardware is this process's."""
    hardware = hardware or Hardware.of_this_process(recipe)
    model = without_adapter(model)
    config = model.config.get_text_config()
    # A config of the user's own may call them otherwise.
    hidden, layers = getattr(config, "hidden_size", 768), getattr(config, "num_hidden_layers", 12)
    activations = _activations(model, recipe, hardware, hidden, layers)
    # PEFT adds an adapter on experts to a copy of their weights, which the backward pass needs.
    merged_experts = hardware.dtype.itemsize * sum(
        math.prod(module.get_param().shape) for module in model.modules() if isinstance(module, ParamWrapper)
    )
    others = sum(_frozen_bytes(one, hardware) for one in beside)
    return Footprint(
        fixed=int(LIBRARIES + _weights_and_state(model, recipe, hardware, layers) + merged_experts + others),
        per_token=int(activations),
        per_token_checkpointed=int(1.5 * activations / layers + layers * hidden * _state_width(recipe, hardware)),
        saved_by_checkpointing=int(merged_experts * max(0, 1 - 2 / layers)),
        stored_quantised=_quantization(model, recipe.model.quantization) != recipe.model.quantization,
        mostly_experts=_is_mostly_experts(model),
    )


def _is_mostly_experts(model: Any) -> bool:
    """A layer's routed experts are stacked, in weights of three dimensions."""
    stacked = sum(weights.numel() for weights in model.parameters() if weights.ndim == 3)
    return 2 * stacked > sum(_count(weights) for weights in model.parameters())


@dataclass
class _Weights:
    frozen_bytes: float = 0
    trained: int = 0  # parameters


def _weights_by_part(model: Any, quantization: str, stored: int) -> tuple[_Weights, _Weights, _Weights]:
    """Those of the embeddings and the head, of towers for images or sound, and of the decoder's layers."""
    ends = [model.get_output_embeddings()]
    # A class of the user's own need not say where its embeddings are.
    with suppress(NotImplementedError):
        ends.append(model.get_input_embeddings())
    in_ends = {id(weights) for module in filter(None, ends) for weights in module.parameters()}
    in_text = {id(weights) for weights in _text_model(model).parameters()}
    # bitsandbytes replaces linear layers only. Experts are not, and keep their 16 bits.
    linear = {id(module.weight) for module in model.modules() if isinstance(module, nn.Linear | Conv1D)} - in_ends
    packed = _QUANTISED_BYTES.get(_quantization(model, quantization))
    outer, towers, decoder = _Weights(), _Weights(), _Weights()
    for weights in model.parameters():
        part = outer if id(weights) in in_ends else decoder if id(weights) in in_text else towers
        if weights.requires_grad:
            part.trained += weights.numel()
        else:
            part.frozen_bytes += _count(weights) * (packed if packed and id(weights) in linear else stored)
    return outer, towers, decoder


def _weights_and_state(model: Any, recipe: Recipe, hardware: Hardware, layers: int) -> float:
    width, ranks = hardware.dtype.itemsize, hardware.processes
    outer, towers, decoder = parts = _weights_by_part(
        model, recipe.model.quantization, width if recipe.lora.enabled else 4
    )
    frozen, trained = sum(part.frozen_bytes for part in parts), sum(part.trained for part in parts)
    # A trained weight and its gradient are float32. Autocast keeps a 16-bit copy for the backward pass.
    state, cast = 8 + _optimizer_bytes(recipe), width if width < 4 else 0
    # A trained head's gradient is summed apart, before it is added.
    head = model.get_output_embeddings()
    apart = 4 * sum(weights.numel() for weights in head.parameters() if weights.requires_grad) if head else 0
    if not hardware.sharded:
        buckets = 4 * trained if ranks > 1 else 0
        return frozen + trained * state + (trained - outer.trained) * cast + buckets + apart
    # The layer at work is whole, as is the next, and the buffer in which that arrives.
    layer_bytes = decoder.frozen_bytes + (0 if recipe.lora.enabled else decoder.trained * width)
    gathered = 3 * layer_bytes / layers
    if recipe.lora.enabled:
        whole = outer.frozen_bytes + towers.frozen_bytes + trained * (state + cast)
        return whole + decoder.frozen_bytes / ranks + gathered + apart
    whole = towers.frozen_bytes + towers.trained * (state + cast)
    # A gathered weight's gradient is whole too, and is summed over the ranks in float32.
    gathered += outer.trained * width + (outer.trained + decoder.trained / layers) * (width + 4)
    return whole + (outer.trained + decoder.trained) * state / ranks + gathered


def _quantization(model: Any, asked: str) -> str:
    """What is asked for, unless the model's files are quantised already, by bitsandbytes, GPTQ or AWQ."""
    stored = getattr(model.config, "quantization_config", None) or {}
    stored = stored if isinstance(stored, dict) else stored.to_dict()
    bits = 4 if stored.get("load_in_4bit") else 8 if stored.get("load_in_8bit") else stored.get("bits")
    return ("4bit" if bits <= 4 else "8bit") if bits else asked


def _frozen_bytes(frozen: FrozenModel, hardware: Hardware) -> float:
    parts = _weights_by_part(frozen.model, frozen.quantization, hardware.dtype.itemsize)
    (outer, towers, decoder), config = (part.frozen_bytes for part in parts), frozen.model.config.get_text_config()
    share = 1 / hardware.processes + 3 / getattr(config, "num_hidden_layers", 12) if hardware.sharded else 1
    return outer + towers + decoder * min(share, 1)


def _text_model(model: Any) -> Any:
    return model if model.config.get_text_config() is model.config else model.get_decoder()


def _state_width(recipe: Recipe, hardware: Hardware) -> int:
    """The bytes of a number in a token's state between layers. It has the precision of the embeddings."""
    return hardware.dtype.itemsize if recipe.lora.enabled or hardware.sharded else 4


def _count(weights: Any) -> int:
    """Two 4-bit weights share a byte."""
    packed = getattr(weights, "quant_state", None)
    return packed.shape.numel() if packed else weights.numel()


def _optimizer_bytes(recipe: Recipe) -> int:
    name = (recipe.train.optim or "").lower()
    return next((size for word, size in _OPTIMIZER_BYTES.items() if word in name), _ADAM_BYTES)


def _activations(model: Any, recipe: Recipe, hardware: Hardware, hidden: int, layers: int) -> float:
    """What a token leaves for the backward pass, in all layers."""
    config, width = model.config.get_text_config(), hardware.dtype.itemsize

    def size(*names: str) -> int:
        return next((found for name in names if (found := size_in(config, name, 0))), 0)

    heads = size("num_attention_heads") or 12
    head_size = size("head_dim") or hidden // heads
    key_heads = size("num_key_value_heads") or heads
    # Queries, keys, values and the result.
    kept = layers * 2 * (heads + key_heads) * head_size * width
    inputs: list[tuple[str, str, int]] = []
    # Towers for images or sound see other tokens.
    for name, module in _text_model(model).named_modules():
        weight = getattr(module, "weight", None)
        if "Norm" in type(module).__name__ and weight is not None:
            per_head = {"q_norm": heads, "k_norm": key_heads}.get(name.rpartition(".")[2], 1)
            # Norms compute in float32. A trained one keeps its result too.
            kept += (
                weight.numel() * (per_head if weight.numel() == head_size else 1) * (8 if weight.requires_grad else 4)
            )
        elif _keeps_its_input(module) and ".lora_" not in name and module is not model.get_output_embeddings():
            parent, _, leaf = name.rpartition(".")
            inputs.append((parent, leaf, module.nx if isinstance(module, Conv1D) else module.in_features))
            # The gradient of DoRA's lengths needs the layer's output.
            kept += width * module.out_features if is_dora(module) else 0
    # Siblings share their input, and o_proj's is attention's result, unless each casts or drops it for itself.
    # A CPU's allocator holds about as much more as that saves.
    if hardware.kind != "cpu" and not recipe.lora.dropout and _state_width(recipe, hardware) == width:
        inputs = list({(parent, "", count) for parent, leaf, count in inputs if leaf != "o_proj"})
    kept += width * sum(count for _, _, count in inputs)
    inner = size("intermediate_size", "n_inner") or 4 * hidden
    if chosen := size("num_experts_per_tok"):
        # Each chosen expert gets a copy of the token, and its result is kept for the router's gradient.
        own = chosen * (4 * (size("moe_intermediate_size") or inner) + 3 * hidden)
        return kept + layers * width * (own + 3 * size("shared_expert_intermediate_size", "shared_intermediate_size"))
    # The gate, its activation and the value that it multiplies.
    return kept + layers * width * 3 * inner


def _keeps_its_input(module: Any) -> bool:
    if isinstance(module, LoraLayer):
        return isinstance(module.get_base_layer(), nn.Linear | Conv1D) and not isinstance(module, ParamWrapper)
    return isinstance(module, nn.Linear | Conv1D) and module.weight.requires_grad
