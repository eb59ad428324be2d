"""Loads pretrained weights with a given precision, quantisation and attention."""

import logging
import re
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from transformers import AutoConfig, BitsAndBytesConfig, GenerationConfig

from ..errors import UserError, is_out_of_memory
from ..patches import import_bitsandbytes, keep_trainable_layout
from ..recipes import Recipe
from ..recipes.fields import is_url
from ..recipes.user_code import import_object
from .devices import compute_dtype, current_device
from .hub_kernels import try_hub_kernels
from .sharding import Sharder
from .tokenizers import cannot_load

logger = logging.getLogger(__name__)

META = torch.device("meta")


@dataclass(frozen=True)
class Loading:
    """What to load, and how."""

    folder: Path | None  # None for a model that its method builds from a config
    device: torch.device  # on META, the model has its shapes and no weights
    dtype: torch.dtype
    quantization: str = "none"
    unquantised: tuple[str, ...] = ()  # modules that are kept whole, beside the output head
    attention: str | None = None
    fused_kernels: bool | Literal["auto"] = False
    from_hub: bool = False  # the recipe names the Hub, so it may be asked for kernels
    config: dict[str, Any] = field(default_factory=dict)  # overrides the folder's config.json
    own_class: str | None = None  # the user's model class, as module:Class
    trust_remote_code: bool = False
    sharded: bool = False  # over all processes, each of which must load the model
    trained_in: torch.dtype | None = None  # for full training, the dtype that it computes in

    @classmethod
    def of(cls, recipe: Recipe, folder: Path | None, **changes: Any) -> Self:
        """As the recipe says, on this process's device, except for `changes`."""
        model, device = recipe.model, changes.pop("device", None) or current_device()
        loading = cls(
            folder=folder,
            device=device,
            dtype=changes.pop("dtype", None) or compute_dtype(model, device),
            quantization=model.quantization,
            unquantised=tuple(recipe.lora.modules_to_save),
            attention=model.attention,
            fused_kernels=recipe.compute.fused_kernels,
            from_hub=not (Path(model.name).is_absolute() or is_url(model.name)),
            config=model.config,
            own_class=model.class_,
            trust_remote_code=model.trust_remote_code,
        )
        return replace(loading, **changes)

    @property
    def sharder(self) -> Sharder | None:
        return Sharder(self.device, self.trained_in, self.unquantised) if self.sharded and self.device != META else None

    def model_class(self, default: Any) -> Any:
        return import_object(self.own_class, "model.class") if self.own_class else default


def _load_config(model_class: Any, loading: Loading) -> Any:
    config_class = getattr(model_class, "config_class", None) or AutoConfig
    try:
        config, unknown = config_class.from_pretrained(
            loading.folder, trust_remote_code=loading.trust_remote_code, return_unused_kwargs=True, **loading.config
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise cannot_load("the model", loading.folder, error) from error
    if unknown := [key for key in unknown if key in loading.config]:
        raise UserError(f"model.config: the model has no setting {', '.join(unknown)}. See its config.json.")
    return config


def weights_dtype(recipe: Recipe) -> torch.dtype:
    """What training loads. Trained weights stay in float32: in 16 bits, small updates round to nothing."""
    return compute_dtype(recipe.model, current_device()) if recipe.lora.enabled else torch.float32


def load_pretrained(model_class: Any, loading: Loading, zero_if_missing: Collection[str] = ()) -> Any:
    """`zero_if_missing` names the weights of a head that the model's files need not hold."""
    folder, device = loading.folder, loading.device
    import_bitsandbytes()
    config = _load_config(model_class, loading)
    if device == META:
        build = getattr(model_class, "from_config", None)
        with META:
            return build(config, trust_remote_code=loading.trust_remote_code) if build else model_class(config)
    options: dict[str, Any] = {"dtype": loading.dtype, "attn_implementation": loading.attention}
    if loading.quantization != "none":
        options["quantization_config"] = _quantization_config(loading)
    # This is on by default: transformers fetches kernels, and resets layers at each switch to training and back.
    options["use_kernels"] = loading.fused_kernels is True and device.type == "cuda"
    if loading.fused_kernels is True and device.type != "cuda":
        logger.warning("compute.fused_kernels is ignored: it needs a CUDA GPU.")
    try:
        with loading.sharder.while_loading() if loading.sharder else nullcontext():
            model, report = model_class.from_pretrained(
                folder,
                config=config,
                device_map={"": device},
                trust_remote_code=loading.trust_remote_code,
                output_loading_info=True,
                **options,
            )
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if loading.attention and re.search("attention|attn", str(error), re.IGNORECASE):
            raise UserError(
                f"model.attention: {str(error).partition('. ')[0]}. Leave it out for the default."
            ) from None
        raise cannot_load("the model", folder, error) from error
    for name in set(report["missing_keys"]) & set(zero_if_missing):
        torch.nn.init.zeros_(model.get_parameter(name))
    if missing := sorted(set(report["missing_keys"]) - set(zero_if_missing)):
        logger.warning("%d weights are not in the model's files and start at random: %s", len(missing), missing[:3])
    keep_trainable_layout(model)
    for module in model.modules():
        if generation := getattr(module, "generation_config", None):
            _drop_idle_settings(generation)
    # Their probe reads whole weights.
    if loading.fused_kernels == "auto" and device.type == "cuda" and not loading.sharded:
        try_hub_kernels(model, may_fetch=loading.from_hub, computes_in=loading.trained_in or loading.dtype)
    return model


def _drop_idle_settings(generation: GenerationConfig) -> None:
    """transformers loads a setting that has no effect, such as `temperature` without `do_sample`, yet won't save it."""
    try:
        generation.validate(strict=True)
    except ValueError as error:
        idle = re.findall(r"(?m)^- `(\w+)`", str(error))
        for name in idle:
            setattr(generation, name, None)
        logger.info("The model's generation settings %s have no effect, and are not saved.", ", ".join(idle))


def _quantization_config(loading: Loading) -> BitsAndBytesConfig:
    if loading.device.type == "mps":
        raise UserError("model.quantization needs a CUDA GPU or a CPU. On Apple's GPU, set it to none.")
    skipped = ["lm_head", *loading.unquantised] if loading.unquantised else None
    if loading.quantization == "8bit":
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=skipped)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=loading.dtype,
        # The same bytes, in a dtype that FSDP shards.
        bnb_4bit_quant_storage=loading.dtype if loading.sharded else torch.uint8,
        llm_int8_skip_modules=skipped,
    )
