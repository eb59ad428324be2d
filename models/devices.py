"""The device that this process computes on, and the precision that suits it."""

import os
import platform
import resource
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate import PartialState

from ..errors import UserError
from ..recipes.base import ModelSettings


def current_device() -> torch.device:
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def join_processes() -> PartialState:
    """Ranks may wait long for each other, as while one generates. A real stall is ended by the flow, after an hour."""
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
    limits = [psutil.virtual_memory().total]
    for file in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if file.exists() and (text := file.read_text().strip()).isdecimal():
            limits.append(int(text))
    return min(limits) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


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
