"""What each run's job is given, as the job variables of a process, Docker or Kubernetes pool."""

import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ..errors import UserError
from ..flows.parameters import RECIPE_DIR
from ..launch.allocation import ADDRESS, JOB_NAME, MACHINES
from ..recipes import Recipe
from ..recipes.fields import is_url
from ..store.locations import WORK_DIR
from .paths import Volume, inside_job, with_job_paths

PoolType = Literal["process", "docker", "kubernetes"]

# Containers get 64 MB, and NCCL needs more. It is a ceiling: only what is used takes memory.
DOCKER_SHARED_MEMORY = {"shm_size": "16g"}
# Docker answers a count with the host's first GPUs, the same ones each time. So a job sees all, and locks free ones.
DOCKER_GPUS = {"device_requests": [{"Driver": "nvidia", "Count": -1, "Capabilities": [["gpu"]]}]}
SHARED_MEMORY = {"name": "shared-memory", "emptyDir": {"medium": "Memory"}}
SHARED_MEMORY_MOUNT = {"name": "shared-memory", "mountPath": "/dev/shm"}
_ON_SIGTERM = "PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR"
_POD_FIELDS = {JOB_NAME: "metadata.labels['job-name']", ADDRESS: "status.podIP"}


@dataclass(frozen=True)
class JobSettings:
    """What is left out follows the pool's defaults."""

    type: PoolType = "process"
    gpus: int | None = None
    machines: int | None = None
    env: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)  # a variable: the name of what holds its value
    image: str | None = None
    volumes: list[Volume] = field(default_factory=list)
    cpu: float | None = None
    memory_bytes: int | None = None
    namespace: str | None = None
    service_account: str | None = None
    node_selector: dict[str, str] = field(default_factory=dict)
    pool_secret_env: list[dict[str, Any]] = field(default_factory=list)  # the default of that job variable


def recipe_for_job(recipe: Recipe, job: JobSettings) -> Recipe:
    """The recipe with the job's paths and its numbers of GPUs and machines."""
    processes = recipe.compute.processes
    if job.gpus and processes not in ("auto", job.gpus):
        raise UserError(
            f"--gpus is {job.gpus}, and {recipe.release_name} has compute.processes: {processes}. Leave one out."
        )
    if job.gpus and job.type != "kubernetes":
        recipe = recipe.model_copy(update={"compute": recipe.compute.model_copy(update={"processes": job.gpus})})
    if (pods := _pod_count(recipe, job)) > 1:
        recipe = recipe.model_copy(update={"compute": recipe.compute.model_copy(update={"machines": pods})})
    return recipe if job.type == "process" else with_job_paths(recipe, job.volumes)


def job_variables(recipe: Recipe, folder: Path, job: JobSettings) -> dict[str, Any]:
    """`folder` is that of the recipe's file."""
    variables = {"process": _process, "docker": _docker, "kubernetes": _kubernetes}[job.type](recipe, folder, job)
    return {name: value for name, value in variables.items() if value is not None}


def release_job_variables(recipe: Recipe, folder: Path, job: JobSettings) -> dict[str, Any]:
    """For promote and rollback. They need the volumes and secrets, and must not wait for what training holds."""
    memory = job.memory_bytes if recipe.hub.merge else None
    alone = recipe.model_copy(update={"compute": recipe.compute.model_copy(update={"machines": None})})
    variables = job_variables(alone, folder, replace(job, gpus=0, machines=None, cpu=None, memory_bytes=memory))
    if job.gpus != 0:
        # The volume may be on the GPU nodes alone.
        variables.pop("tolerations", None)
    return variables


def _process(recipe: Recipe, folder: Path, job: JobSettings) -> dict[str, Any]:
    no_gpus = {"CUDA_VISIBLE_DEVICES": ""} if job.gpus == 0 else {}
    return {"env": {RECIPE_DIR: str(folder), **no_gpus, **job.env, **_secret_blocks(job)}}


def _docker(recipe: Recipe, folder: Path, job: JobSettings) -> dict[str, Any]:
    env = {
        **({"TUNEYARD_LOCK_DIR": f"{job.volumes[0].folder}/.tuneyard/locks"} if job.volumes else {}),
        # Without it, `docker stop` ends the container before the run has saved.
        _ON_SIGTERM: "reschedule",
    }
    cpu = {"nano_cpus": round(job.cpu * 1e9)} if job.cpu else {}
    return {
        "image": job.image,
        "env": env | _container_env(folder, job) | _secret_blocks(job),
        "volumes": [f"{volume.source}:{volume.folder}" for volume in job.volumes],
        "mem_limit": job.memory_bytes and str(job.memory_bytes),
        "container_create_kwargs": {**DOCKER_SHARED_MEMORY, **(DOCKER_GPUS if job.gpus != 0 else {}), **cpu},
    }


def _kubernetes(recipe: Recipe, folder: Path, job: JobSettings) -> dict[str, Any]:
    processes = recipe.compute.processes
    # A pod may name a claim once, and mount it many times.
    claims = {volume.source: f"volume-{number}" for number, volume in enumerate(job.volumes)}
    volumes = [{"name": name, "persistentVolumeClaim": {"claimName": claim}} for claim, name in claims.items()]
    mounts = [{"name": claims[volume.source], "mountPath": volume.folder} for volume in job.volumes]
    variables = {
        "image": job.image,
        "namespace": job.namespace,
        "service_account_name": job.service_account,
        "env": _container_env(folder, job),
        "secret_env": [_secret_reference(variable, name) for variable, name in job.secrets.items()] or None,
        "gpus": processes if job.gpus is None and processes != "auto" else job.gpus,
        "node_selector": job.node_selector or None,
        "tolerations": [] if job.gpus == 0 else None,
        "volumes": [SHARED_MEMORY, *volumes],
        "volume_mounts": [SHARED_MEMORY_MOUNT, *mounts],
        # A CPU limit would only throttle the data loader.
        "cpu_request": job.cpu and f"{job.cpu:g}",
        "memory_request": job.memory_bytes and str(job.memory_bytes),
        "memory_limit": job.memory_bytes and str(job.memory_bytes),
    }
    pods = _pod_count(recipe, job)
    return variables | _several_pods(pods, variables, recipe, job) if pods > 1 else variables


def _pod_count(recipe: Recipe, job: JobSettings) -> int:
    compute = recipe.compute
    if job.machines is None:
        # A recipe that names the first machine's address is joined by hand.
        return 1 if job.type != "kubernetes" or compute.main_address else compute.machines or 1
    if compute.machines not in (None, job.machines):
        raise UserError(
            f"--machines is {job.machines}, and {recipe.release_name} has compute.machines: {compute.machines}. "
            "Leave one out."
        )
    if job.machines > 1 and compute.main_address:
        raise UserError(f"{recipe.release_name}: pods find each other themselves. Leave out compute.main_address.")
    return job.machines


def _several_pods(pods: int, one_pod: dict[str, Any], recipe: Recipe, job: JobSettings) -> dict[str, Any]:
    """An Indexed Job. Pod 0 runs the flow, and the others find it through the first volume."""
    if not job.volumes:
        raise UserError(
            f"{recipe.release_name} trains on {pods} machines, which need a folder in common, also with runs in object "
            "storage. Add a --volume whose claim is ReadWriteMany."
        )
    shared = f"{job.volumes[0].folder}/.tuneyard"
    # When one pod fails, Kubernetes stops the others. Prefect would take that for an eviction and reschedule the run
    # without limit. This way the run crashes, and our automation counts its attempts.
    env = {WORK_DIR: f"{shared}/work", _ON_SIGTERM: "relinquish", **one_pod["env"], MACHINES: str(pods)}
    if is_url(recipe.output_dir) and inside_job(env[WORK_DIR], job.volumes) is None:
        raise UserError(f"--env {WORK_DIR}: the machines must share it. Leave it out, or put it on a --volume.")
    fields = [{"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in _POD_FIELDS.items()]
    return {
        "pods": pods,
        "completion_mode": "Indexed",
        # The end of the flow also removes a pod that was never scheduled.
        "success_policy": {"rules": [{"succeededIndexes": "0"}]},
        "command": shlex.join(["tuneyard", "together", shared, "--", "prefect", "flow-run", "execute"]),
        "env": env,
        "secret_env": [*(one_pod["secret_env"] or job.pool_secret_env), *fields],
    }


def _container_env(folder: Path, job: JobSettings) -> dict[str, str]:
    if not job.volumes:
        return dict(job.env)
    first = job.volumes[0].folder
    return {
        RECIPE_DIR: inside_job(str(folder), job.volumes) or first,
        "HF_HOME": f"{first}/.tuneyard/huggingface",
        **job.env,
    }


def _secret_blocks(job: JobSettings) -> dict[str, str]:
    """The worker fills these in as it starts a job."""
    return {variable: f"{{{{ prefect.blocks.secret.{name} }}}}" for variable, name in job.secrets.items()}


def _secret_reference(variable: str, source: str) -> dict[str, Any]:
    name, _, key = source.partition("/")
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": name, "key": key or variable}}}
