"""The device that this process computes on, and the precision that suits it."""

import logging
import os
import platform
import resource
import sys
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState

from ..data.cores import usable_memory
from ..errors import UserError
from ..recipes.base import ModelSettings
from .gpus import asks_for_the_cpu, expects_a_gpu

logger = logging.getLogger(__name__)

_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version
_ON_PURPOSE = 'To use the CPU on purpose, set CUDA_VISIBLE_DEVICES="".'
_ANOTHER_BUILD = "from https://pytorch.org/get-started/locally/"


def current_device() -> torch.device:
    if asks_for_the_cpu(os.environ):
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    _warn_of_an_unused_gpu()
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


@cache
def _warn_of_an_unused_gpu() -> None:
    if fault := cuda_fault():
        logger.warning("This host's GPU is not used: %s %s", *fault)


def oldest_driver() -> int | None:
    """The oldest NVIDIA driver that this build of torch runs on."""
    return _OLDEST_DRIVERS.get((torch.version.cuda or "").partition(".")[0])


def cuda_fault() -> tuple[str, str] | None:
    """Why CUDA cannot use the GPU that this process is meant to have, and the fix."""
    if asks_for_the_cpu(os.environ):
        return None
    if torch.cuda.is_available():
        try:
            torch.ones(1, device=current_device()).item()
        except RuntimeError as error:
            if "no kernel image" not in str(error):
                raise
            name = torch.cuda.get_device_name(current_device())
            return f"torch {torch.__version__} has no code for the {name}.", f"Install a build for it {_ANOTHER_BUILD}."
        return None
    if not expects_a_gpu(os.environ):
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA.", f"Install a CUDA build {_ANOTHER_BUILD}."
    reason = "it finds no device"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
    return (
        f"CUDA {torch.version.cuda} does not start ({reason}).",
        f"Update the NVIDIA driver{f' to {oldest} or newer' if (oldest := oldest_driver()) else ''}, or install torch "
        f"for the CUDA version that nvidia-smi shows, {_ANOTHER_BUILD}.",
    )


def join_processes() -> PartialState:
    """Ranks may wait long for each other, as while one generates. A real stall is ended by the flow, after an hour."""
    if fault := cuda_fault():
        raise UserError(f"This host has a GPU, but {fault[0]} {fault[1]} {_ON_PURPOSE}")
    return PartialState(cpu=current_device().type == "cpu", timeout=timedelta(hours=12))


def compute_dtype(settings: ModelSettings, device: torch.device) -> torch.dtype:
    """Float32 on every CPU: without native support bfloat16 is a hundred times slower, and few CPUs have it."""
    native_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if settings.dtype == "auto":
        return torch.float32 if device.type != "cuda" else torch.bfloat16 if native_bf16 else torch.float16
    if settings.dtype == "bfloat16" and device.type == "cuda" and not native_bf16:
        raise UserError("model.dtype: this GPU has no bfloat16. Set it to auto.")
    return getattr(torch, settings.dtype)


def describe_hardware(device: torch.device, processes: int) -> str:
    if device.type == "cuda":
        return f"{processes} × {torch.cuda.get_device_name(device)}"
    if device.type == "mps":
        return "Apple GPU"
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name} CPU, {processes} × {torch.get_num_threads()} threads"


def memory_bytes(device: torch.device) -> int:
    """The memory that one process can count on: its GPU's, or its share of the machine's or the container's."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return usable_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def computes_exactly(model: Any) -> bool:
    """Whether two ways to the same result should agree to float32's rounding."""
    rounded = getattr(model, "is_quantized", False) or torch.is_autocast_enabled(model.device.type)
    return model.dtype == torch.float32 and not rounded


def same_to_rounding(model: Any, found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether two of the model's outputs differ by no more than its precision explains."""
    tolerance = 1e-4 if computes_exactly(model) else 0.03
    return found.shape == expected.shape and bool((found - expected).norm() <= tolerance * expected.norm())
