"""The devices that a training is planned for: this machine's, or GPUs named by the user."""

import os
import re
from dataclasses import dataclass
from typing import Self

import torch

from ..errors import UserError
from ..recipes import Recipe
from .devices import compute_dtype, current_device, memory_bytes
from .sharding import shard_count

# In the makers' GB, of which CUDA can use about 10⁹ bytes each.
_GPUS = {
    **{"T4": 16, "V100": 32, "L4": 24, "A10": 24, "A10G": 24, "RTX3090": 24, "RTX4090": 24, "RTX5090": 32},
    **{"A40": 48, "A6000": 48, "L40": 48, "L40S": 48, "A100": 80, "H100": 80, "H200": 141, "B200": 180},
}
_WITHOUT_BFLOAT16 = ("T4", "V100")
_NAMED = re.compile(rf"(?:(?P<count>[1-9]\d{{0,3}})[X×])?(?P<name>{'|'.join(_GPUS)})?-?(?:(?P<size>[1-9]\d{{0,3}})GB)?")


@dataclass(frozen=True)
class Hardware:
    kind: str  # cuda, cpu or mps
    memory: int  # bytes, for one process
    dtype: torch.dtype  # what it computes in
    processes: int = 1  # over all machines
    sharded: bool = False

    @classmethod
    def of_this_process(cls, recipe: Recipe) -> Self:
        """In a process that trains or scores."""
        device, processes = current_device(), int(os.environ.get("WORLD_SIZE", 1))
        return cls(device.type, memory_bytes(device), compute_dtype(recipe.model, device), processes, shard_count() > 1)

    @classmethod
    def of_this_machine(cls, recipe: Recipe, processes: int, machines: int) -> Self:
        """Before training starts, when another run may still hold the GPUs. `processes` run on each machine."""
        device = current_device()
        if device.type == "cuda":
            memory = torch.cuda.get_device_properties(device).total_memory
        else:
            memory = memory_bytes(device) // processes
        return cls(device.type, memory, compute_dtype(recipe.model, device), processes * machines)

    @classmethod
    def named(cls, text: str, recipe: Recipe) -> Self:
        """As in H100, 8xA100-40GB or 2x24GB. The count is of one machine's GPUs."""
        found = _NAMED.fullmatch(text.upper().replace(" ", ""))
        name, size = (found["name"], found["size"]) if found else (None, None)
        if not found or not (name or size):
            raise UserError(
                f'--gpu: "{text}" is not known. Give a size such as 24GB or 8x80GB, or one of {", ".join(_GPUS)}.'
            )
        compute, dtype = recipe.compute, recipe.model.dtype
        if dtype == "bfloat16" and name in _WITHOUT_BFLOAT16:
            raise UserError(f"model.dtype: a {name} has no bfloat16. Set it to auto.")
        if dtype == "auto":
            dtype = "float16" if name in _WITHOUT_BFLOAT16 else "bfloat16"
        count = int(found["count"] or (compute.processes if isinstance(compute.processes, int) else 1))
        if isinstance(compute.processes, int) and compute.processes > count:
            raise UserError(
                f"compute.processes is {compute.processes}, but --gpu names {count}. Lower it, or use auto."
            )
        processes = compute.processes if isinstance(compute.processes, int) else count
        memory = int(size or _GPUS[str(name)]) * 10**9
        return cls("cuda", memory, getattr(torch, dtype), processes * (compute.machines or 1))

    def __str__(self) -> str:
        one = "GPU" if self.kind == "cuda" else "process"
        if self.processes == 1:
            return f"one {one}"
        many = "GPUs" if self.kind == "cuda" else "processes"
        return f"each of {self.processes} {many}, with {'FSDP' if self.sharded else 'DDP'}"
