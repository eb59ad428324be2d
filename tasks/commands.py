"""The command line and environment of a heavy step's subprocess."""

import os
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from ..data.cores import usable_cores
from ..errors import UserError
from ..recipes import Recipe

_WORKER = "tuneyard.methods.worker"
_ENV = {
    # The working directory may hold a datasets.py or a wandb/ of the user's.
    "PYTHONSAFEPATH": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONIOENCODING": "utf-8:backslashreplace",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


@dataclass(frozen=True)
class Command:
    env: dict[str, str]
    processes: int = 1
    accelerate: dict[str, object] = field(default_factory=dict)  # its config; empty for a plain Python process

    def arguments(self, job_folder: Path) -> list[str]:
        worker = ["-m", _WORKER, str(job_folder)]
        if not self.accelerate:
            return [sys.executable, *worker]
        # Our own file, so that a default config left by `accelerate config` changes nothing.
        config = job_folder / "accelerate.yaml"
        config.write_text(yaml.safe_dump({"main_process_port": _free_port()} | self.accelerate))
        return [sys.executable, "-m", "accelerate.commands.launch", "--config_file", str(config), "--quiet", *worker]


def plain_command(recipe: Recipe) -> Command:
    return Command(_ENV | recipe.compute.env)


def accelerate_command(recipe: Recipe) -> Command:
    env = _ENV | recipe.compute.env
    gpus = visible_gpus({**os.environ, **env})
    processes = max(len(gpus), 1) if recipe.compute.processes == "auto" else recipe.compute.processes
    if gpus and processes > len(gpus):
        raise UserError(f"compute.processes is {processes}, but there are {len(gpus)} GPUs. Lower it, or use auto.")
    if gpus:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[:processes])
    elif processes > 1:
        # accelerate starts several CPU ranks only when it is asked for several GPUs and told to use the CPU.
        env["ACCELERATE_USE_CPU"] = "true"
    if "OMP_NUM_THREADS" not in os.environ:
        # Left alone, the launcher gives each process one thread.
        env.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // processes)))
    config: dict[str, object] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU" if processes > 1 else "NO",
        "num_processes": processes,
        "num_machines": 1,
        "mixed_precision": "no",
        "use_cpu": False,
    }
    return Command(env, processes, config)


def visible_gpus(env: dict[str, str]) -> list[str]:
    """Asked of the driver, since the flow process does not import torch."""
    if env.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true") or not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, check=False).stdout
    present = [str(index) for index in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]
    chosen = env.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not present:
        return present
    return [gpu.strip() for gpu in chosen.split(",") if gpu.strip() not in ("", "-1")]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
