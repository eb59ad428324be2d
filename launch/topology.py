"""Works out on which processes, GPUs and machines a recipe trains, and the accelerate config that says so."""

import logging
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..errors import UserError
from ..models.gpus import visible_gpus
from ..recipes import Recipe
from ..recipes.secrets import step_env
from .allocation import machines_to_use, pod_address

logger = logging.getLogger(__name__)

# What an accelerate config may say of FSDP without asking for anything that we do not do.
_OUR_FSDP = {"fsdp_offload_params": False, "fsdp_reshard_after_forward": True}
_KINDS = ("NO", "MULTI_GPU", "MULTI_CPU", "FSDP")


@dataclass(frozen=True)
class Topology:
    env: dict[str, str]
    gpus: dict[str, str]  # as `visible_gpus` gives them
    processes: int | None  # on each machine; None for one on each free GPU
    machines: int
    address: str  # of the first machine
    sharded: bool
    own_config: dict[str, Any]  # the user's

    @property
    def planned_processes(self) -> int:
        """On each machine, if all its GPUs are free."""
        return self.processes or len(self.gpus) or 1

    def accelerate_config(self, processes: int, port: int, machine_rank: int = 0) -> dict[str, Any]:
        total = processes * self.machines
        config: dict[str, Any] = {"rdzv_backend": "static"} | self.own_config
        return config | {
            "compute_environment": "LOCAL_MACHINE",
            # accelerate's FSDP needs the whole model first. The worker shards it while it loads.
            "distributed_type": "MULTI_GPU" if total > 1 else "NO",
            "fsdp_config": {},
            "num_processes": total,
            "num_machines": self.machines,
            "machine_rank": machine_rank,
            "main_process_ip": self.address,
            "main_process_port": port,
            "gpu_ids": "all",
            "mixed_precision": "no",
            "use_cpu": False,
        }


def topology_of(recipe: Recipe) -> Topology:
    compute, own = recipe.compute, _read_config(recipe.compute.accelerate_config)
    env = step_env(recipe)
    if own.get("use_cpu") or own.get("distributed_type") == "MULTI_CPU":
        env["ACCELERATE_USE_CPU"] = "true"
    if str(own.get("gpu_ids") or "all") != "all":
        env["CUDA_VISIBLE_DEVICES"] = str(own["gpu_ids"]).strip("[]")
    gpus = visible_gpus({**os.environ, **env})
    machines = machines_to_use(compute.machines, own.get("num_machines", 1))
    processes = compute.processes if isinstance(compute.processes, int) else None
    if processes is None and "num_processes" in own:
        processes = max(1, own["num_processes"] // own.get("num_machines", 1))
    if gpus and processes and processes > len(gpus):
        raise UserError(f"compute.processes is {processes}, but there are {len(gpus)} GPUs. Lower it, or use auto.")
    sharded = compute.strategy == "fsdp" or (compute.strategy == "auto" and own.get("distributed_type") == "FSDP")
    # The GPUs that happen to be free may not hold a sharded model.
    if machines > 1 or sharded:
        processes = processes or len(gpus) or 1
    if sharded and recipe.model.quantization == "8bit":
        raise UserError("compute.strategy: FSDP cannot shard 8-bit weights. Set model.quantization to 4bit.")
    named = pod_address() or compute.main_address or own.get("main_process_ip")
    address = (named or socket.gethostname()) if machines > 1 else ""
    return Topology(env, gpus, processes, machines, address or "127.0.0.1", sharded, own)


def _read_config(path: str | None) -> dict[str, Any]:
    if path is None:
        return {}
    where = f"compute.accelerate_config: {path}"
    try:
        config = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise UserError(f"{where}: {error.strerror}. Name the file that `accelerate config` wrote.") from None
    except yaml.YAMLError:
        config = None
    counts = ("num_processes", "num_machines")
    if not isinstance(config, dict) or not all(type(n := config.get(key, 1)) is int and n > 0 for key in counts):
        raise UserError(f"{where} is no accelerate config. Write it with `accelerate config`.")
    # YAML reads a bare NO as false.
    kind = config["distributed_type"] = config.get("distributed_type") or "NO"
    if kind not in _KINDS or config.get("parallelism_config"):
        what = kind if kind not in _KINDS else "parallelism_config"
        raise UserError(f"{where} asks for {what}, which cuts or updates a step in its own way. Use MULTI_GPU or FSDP.")
    if kind == "FSDP" and (config.get("fsdp_config") or {}).get("fsdp_version", 1) != 2:
        raise UserError(f"{where} is for FSDP 1. Convert it with `accelerate to-fsdp2`.")
    for key, ours in _OUR_FSDP.items() if kind == "FSDP" else ():
        if config["fsdp_config"].get(key, ours) != ours:
            logger.warning("%s: %s is ignored. Tuneyard shards each layer and keeps it on the GPUs.", where, key)
    return config
