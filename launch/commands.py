"""The command line and environment of a heavy step's subprocess."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from ..data.cores import usable_cores
from ..evaluation.metrics import names_reward_model
from ..recipes import Recipe
from ..recipes.secrets import step_env
from ..store.runs import ReleaseLine
from .leases import leased_gpus, leased_port
from .topology import Topology, topology_of

_WORKER = "tuneyard.worker"
_ENV = {
    # The working directory may hold a datasets.py or a wandb/ of the user's.
    "PYTHONSAFEPATH": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONIOENCODING": "utf-8:backslashreplace",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
# What `accelerate launch` would tell one process. The trainer chooses its precision itself.
_WITHOUT_LAUNCHER = {"ACCELERATE_MIXED_PRECISION": "no", "ACCELERATE_DYNAMO_BACKEND": "NO"}


@dataclass(frozen=True)
class Command:
    env: dict[str, str]
    processes: int = 1  # over all machines
    accelerate: dict[str, Any] = field(default_factory=dict)  # its config; empty for a plain Python process
    meeting_place: Path | None = None  # where other machines find the job
    may_fork: bool = False  # whether a fork of the warm process will do for a new process

    def arguments(self, job_folder: Path) -> list[str]:
        worker = ["-m", _WORKER, str(job_folder)]
        if not self.accelerate:
            return [sys.executable, *worker]
        # Our own file, so that a default config left by `accelerate config` changes nothing.
        config = job_folder / f"accelerate-{self.accelerate['machine_rank']}.yaml"
        config.write_text(yaml.safe_dump(self.accelerate))
        # Left alone, torch leaves a folder for logs in /tmp after each launch.
        options = ["--config_file", str(config), "--log_dir", str(job_folder), "--quiet"]
        return [sys.executable, "-m", "accelerate.commands.launch", *options, *worker]


def plain_command(recipe: Recipe) -> Command:
    return Command(_ENV | _threads(1) | step_env(recipe), may_fork=True)


@contextmanager
def metrics_command(recipe: Recipe) -> Iterator[Command]:
    """A plain process. It takes one GPU if a metric is a reward model."""
    command = plain_command(recipe)
    with leased_gpus(topology_of(recipe).gpus if names_reward_model(recipe) else {}, 1) as gpus:
        yield replace(command, env=command.env | {"CUDA_VISIBLE_DEVICES": gpus[0]}) if gpus else command


@contextmanager
def training_command(recipe: Recipe) -> Iterator[Command]:
    """Its GPUs and its port are this run's alone until the block ends."""
    topology = topology_of(recipe)
    with leased_command(topology) as command:
        yield replace(command, meeting_place=ReleaseLine.of(recipe).meeting_place) if topology.machines > 1 else command


def scoring_command(recipe: Recipe) -> AbstractContextManager[Command]:
    """On this machine alone, and sharded if training is."""
    return leased_command(replace(topology_of(recipe), machines=1, address="127.0.0.1", own_config={}))


@contextmanager
def leased_command(topology: Topology) -> Iterator[Command]:
    with leased_gpus(topology.gpus, topology.processes) as gpus, leased_port() as port:
        env, processes = _ENV | topology.env, topology.processes or len(gpus) or 1
        env["TUNEYARD_SHARDED"] = "1" if topology.sharded else "0"
        if gpus:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        elif processes * topology.machines > 1:
            # accelerate starts several CPU ranks only when it is asked for several GPUs and told to use the CPU.
            env["ACCELERATE_USE_CPU"] = "true"
            if topology.sharded and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
                # glibc would keep the holes that gathered layers leave between the shards.
                env.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**20))
        env = _threads(processes) | env
        if processes * topology.machines > 1 or topology.own_config:
            yield Command(env, processes * topology.machines, topology.accelerate_config(processes, port))
        else:
            yield Command(env | _WITHOUT_LAUNCHER, may_fork=True)


def _threads(processes: int) -> dict[str, str]:
    """Left alone, the launcher gives each process one thread, and torch ignores a container's quota."""
    return {} if "OMP_NUM_THREADS" in os.environ else {"OMP_NUM_THREADS": str(max(1, usable_cores() // processes))}
