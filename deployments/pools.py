"""Work pools, and their job templates: Prefect's own, extended for training on GPUs."""

from collections.abc import Collection
from pkgutil import resolve_name
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate, WorkPoolUpdate
from prefect.client.schemas.objects import WorkPool
from prefect.exceptions import ObjectNotFound

from ..errors import UserError
from .jobs import DOCKER_GPUS, DOCKER_SHARED_MEMORY, SHARED_MEMORY, SHARED_MEMORY_MOUNT, PoolType

Template = dict[str, Any]

RELEASE_QUEUE = "releases"
_DESCRIPTION = "Runs Tuneyard's flows."
_WORKERS = {
    "process": "prefect.workers.process:ProcessWorker",
    "docker": "prefect_docker.worker:DockerWorker",
    "kubernetes": "prefect_kubernetes.worker:KubernetesWorker",
}
_GPU_TAINT = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
# name: type, default, description
_KUBERNETES_VARIABLES: dict[str, tuple[str, Any, str]] = {
    "gpus": ("integer", 1, "The GPUs of each job."),
    "node_selector": ("object", {}, "The labels of the nodes to run on."),
    "tolerations": ("array", [_GPU_TAINT], "The taints that the pod tolerates."),
    "volumes": ("array", [SHARED_MEMORY], "The pod's volumes."),
    "volume_mounts": ("array", [SHARED_MEMORY_MOUNT], "Where the container sees the volumes."),
    "secret_env": ("array", [], "Environment variables that refer to Kubernetes Secrets."),
    "image_pull_secrets": ("array", [], 'The Secrets for a private registry, each as {"name": ...}.'),
    # Prefect gives a stopping flow 30 s, after it has told the server.
    "grace_seconds": ("integer", 60, "The time that an evicted pod gets to save a checkpoint."),
    "pods": ("integer", None, "Set by `tuneyard deploy --machines`. Deploy again to change it."),
    "completion_mode": ("string", None, "Set by `tuneyard deploy --machines`."),
    "success_policy": ("object", None, "Set by `tuneyard deploy --machines`."),
}


def find_pool(client: SyncPrefectClient, name: str) -> WorkPool | None:
    try:
        return client.read_work_pool(name)
    except ObjectNotFound:
        return None


def default_secret_env(pool: WorkPool | None) -> list[dict[str, Any]]:
    variables = pool.base_job_template.get("variables", {}).get("properties", {}) if pool else {}
    return variables.get("secret_env", {}).get("default") or []


def ensure_pool(client: SyncPrefectClient, name: str, kind: PoolType, variables: Collection[str]) -> None:
    """Create the pool, or add to ours what its template lacks. It must take these job variables."""
    pool = find_pool(client, name)
    if pool is None:
        template = base_template(kind)
        client.create_work_pool(
            WorkPoolCreate(name=name, type=kind, base_job_template=template, description=_DESCRIPTION)
        )
        return
    if pool.type != kind:
        raise UserError(f"The work pool {name} is of type {pool.type}, not {kind}. Give --pool another name.")
    template = pool.base_job_template
    if pool.description == _DESCRIPTION:
        template = _filled_in(template, base_template(kind))
        if template != pool.base_job_template:
            client.update_work_pool(name, WorkPoolUpdate(base_job_template=template))
    # Prefect ignores a variable that the template does not know, and the job would start without its volumes.
    if unknown := sorted(set(variables) - set(template.get("variables", {}).get("properties", {}))):
        raise UserError(
            f"The work pool {name} was not made by Tuneyard, and its template does not take {', '.join(unknown)}. "
            "Give --pool another name."
        )


def ensure_release_queue(client: SyncPrefectClient, pool: str) -> str | None:
    """The queue of promote and rollback, which goes before the others. None in a pool that is not ours."""
    if client.read_work_pool(pool).description != _DESCRIPTION:
        return None
    try:
        client.read_work_queue_by_name(RELEASE_QUEUE, pool)
    except ObjectNotFound:
        client.create_work_queue(RELEASE_QUEUE, "Promotes and rolls back.", priority=1, work_pool_name=pool)
    return RELEASE_QUEUE


def base_template(kind: PoolType) -> Template:
    try:
        template: Template = resolve_name(_WORKERS[kind]).get_default_base_job_template()
    except ModuleNotFoundError:
        raise UserError(f"A {kind} pool needs an extra. Install it: pip install 'tuneyard[{kind}]'") from None
    if kind == "docker":
        kwargs = {**DOCKER_SHARED_MEMORY, **DOCKER_GPUS}
        # IfPossible also finds an image that was built on the host and never pushed.
        _set_defaults(template, container_create_kwargs=kwargs, auto_remove=True, image_pull_policy="IfPossible")
    if kind == "kubernetes":
        _extend_manifest(template)
        # With no retries by Kubernetes, Prefect reschedules an evicted run. A GPU node can take long to appear.
        _set_defaults(template, backoff_limit=0, finished_job_ttl=24 * 3600, pod_watch_timeout_seconds=3600)
    return template


def _extend_manifest(template: Template) -> None:
    for name, (kind, default, description) in _KUBERNETES_VARIABLES.items():
        variable = {"title": name.replace("_", " ").title(), "type": kind, "description": description}
        items = {"items": {"type": "object"}} if kind == "array" else {}
        # Without a value, Prefect leaves the key out of the manifest.
        template["variables"]["properties"][name] = variable | items | ({} if default is None else {"default": default})
    job = template["job_configuration"]["job_manifest"]["spec"]
    job.update(
        completions="{{ pods }}",
        parallelism="{{ pods }}",
        completionMode="{{ completion_mode }}",
        successPolicy="{{ success_policy }}",
    )
    pod = job["template"]["spec"]
    pod.update(
        nodeSelector="{{ node_selector }}",
        tolerations="{{ tolerations }}",
        volumes="{{ volumes }}",
        imagePullSecrets="{{ image_pull_secrets }}",
        terminationGracePeriodSeconds="{{ grace_seconds }}",
    )
    container = pod["containers"][0]
    # The worker adds the plain variables of `env` to this list.
    container.update(env="{{ secret_env }}", volumeMounts="{{ volume_mounts }}")
    container["resources"]["limits"]["nvidia.com/gpu"] = "{{ gpus }}"


def _set_defaults(template: Template, **defaults: Any) -> None:
    for name, default in defaults.items():
        template["variables"]["properties"][name]["default"] = default


def _filled_in(theirs: Template, ours: Template) -> Template:
    """What was edited in the UI stays."""
    result = dict(theirs)
    for key, value in ours.items():
        if key not in theirs:
            result[key] = value
        elif key != "default" and isinstance(value, dict) and isinstance(theirs[key], dict):
            result[key] = _filled_in(theirs[key], value)
    return result
