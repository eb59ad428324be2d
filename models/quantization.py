"""4-bit and 8-bit weights, through bitsandbytes."""

import logging
import sys
from importlib import import_module
from typing import Any

from transformers import BitsAndBytesConfig

from ..errors import UserError
from ..recipes import Recipe
from .devices import compute_dtype, current_device


def quantization_config(recipe: Recipe, unquantised: list[str]) -> BitsAndBytesConfig:
    device = current_device()
    if device.type == "mps":
        raise UserError("model.quantization needs a CUDA GPU or a CPU. On Apple's GPU, set it to none.")
    skipped = ["lm_head", *unquantised] if unquantised else None
    if recipe.model.quantization == "8bit":
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=skipped)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute_dtype(recipe.model, device),
        llm_int8_skip_modules=skipped,
    )


def keep_trainable_layout(model: Any) -> None:
    """On some CPUs, a 4-bit layer's first evaluation repacks it for a bfloat16 kernel that has no gradient."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def import_bitsandbytes() -> None:
    """PEFT imports it for every adapter, and on those CPUs the import would download that kernel from the Hub."""
    if "bitsandbytes" in sys.modules:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
