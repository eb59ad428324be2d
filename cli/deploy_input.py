"""Checks the arguments of `tuneyard deploy` and `tuneyard ui`, and makes records of them."""

import math
import os
import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import cast, get_args
from zoneinfo import available_timezones

from prefect.client.schemas.schedules import CronSchedule
from pydantic import ByteSize, TypeAdapter, ValidationError

from ..deployments.jobs import JobSettings, PoolType
from ..deployments.paths import Volume
from ..deployments.registration import Retraining
from ..errors import UserError
from ..recipes import Recipe, load_recipe
from ..recipes.base import SECRET_NAME, SECRET_VALUE
from ..recipes.mistakes import nearest

_CONTAINER_FLAGS = ("image", "volume", "cpu", "memory")
_KUBERNETES_FLAGS = ("namespace", "service_account", "node_selector")
_VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"
_RESOURCE = r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?"


def read_recipes(words: Sequence[str]) -> list[tuple[Path, Recipe]]:
    overrides = [word for word in words if "=" in word and not os.path.isfile(word)]  # noqa: PTH113 (may be too long)
    files = dict.fromkeys(Path(word) for word in words if word not in overrides)
    if not files:
        raise UserError("Name a recipe file. `tuneyard init` writes one.")
    return [(file, load_recipe(file, overrides)) for file in files]


def retraining(arguments: Namespace) -> Retraining | None:
    if arguments.cron is None:
        if arguments.timezone or arguments.start_from:
            raise UserError('--timezone and --start-from belong to a schedule. Add one, such as --cron "0 2 * * *".')
        return None
    zone = arguments.timezone or "UTC"
    if zone != "UTC" and zone not in (zones := available_timezones()):
        raise UserError(
            f'--timezone: there is no zone "{zone}".{nearest(zone, zones) or " Name one like Europe/Oslo."}'
        )
    try:
        schedule = CronSchedule(cron=arguments.cron, timezone=zone)
    except ValidationError:
        raise UserError(
            f'--cron: "{arguments.cron}" is not a schedule. Give minute, hour, day, month and weekday, as in '
            '"0 2 * * *".'
        ) from None
    return Retraining(schedule, arguments.start_from or "base")


def pool_name(name: str) -> str:
    if not name.strip() or re.search("[/%&<>]", name) or name.lower().startswith("prefect"):
        raise UserError('--pool: choose a name without / % & < >, that does not begin with "prefect".')
    return name


def job_settings(arguments: Namespace, kind: str) -> JobSettings:
    if kind not in get_args(PoolType):
        raise UserError(f"The work pool {arguments.pool} is of type {kind}. Use a process, docker or kubernetes pool.")
    _check_flags_fit(arguments, kind)
    if arguments.gpus is not None and arguments.gpus < 0:
        raise UserError("--gpus must be 0 or more.")
    if arguments.machines is not None and arguments.machines < 1:
        raise UserError("--machines must be 1 or more.")
    if arguments.cpu is not None and not 0 < arguments.cpu < math.inf:
        raise UserError("--cpu must be more than 0.")
    env, secrets = _env(arguments.env), _secrets(arguments.secret, kind)
    if twice := sorted(env.keys() & secrets.keys()):
        raise UserError(f"{twice[0]} is given by both --env and --secret. Leave one out.")
    return JobSettings(
        type=cast(PoolType, kind),
        gpus=arguments.gpus,
        machines=arguments.machines,
        env=env,
        secrets=secrets,
        image=arguments.image,
        volumes=_volumes(arguments.volume, kind),
        cpu=arguments.cpu,
        memory_bytes=None if arguments.memory is None else _bytes(arguments.memory),
        namespace=_resource("--namespace", arguments.namespace),
        service_account=_resource("--service-account", arguments.service_account),
        node_selector=_pairs(arguments.node_selector, r"[\w./-]+", "--node-selector takes LABEL=VALUE."),
    )


def _check_flags_fit(arguments: Namespace, kind: str) -> None:
    if arguments.machines is not None and kind != "kubernetes":
        raise UserError(
            f"--machines needs a kubernetes pool: a {kind} pool runs a job on one machine. Set compute.machines "
            "instead, and run `tuneyard join` on the others."
        )
    unfit = {"process": _CONTAINER_FLAGS + _KUBERNETES_FLAGS, "docker": _KUBERNETES_FLAGS}.get(kind, ())
    for flag in unfit:
        if getattr(arguments, flag) not in (None, []):
            raise UserError(f"--{flag.replace('_', '-')} does nothing on a {kind} pool. Leave it out, or set --type.")
    if kind != "process" and not arguments.image:
        raise UserError(f"A {kind} pool needs --image: one with Tuneyard installed, as deployments/Dockerfile builds.")


def _pairs(words: Sequence[str], key: str, mistake: str) -> dict[str, str]:
    """The message quotes nothing, since a malformed word may be a secret."""
    if not all(re.match(f"{key}=", word) for word in words):
        raise UserError(mistake)
    return dict(word.split("=", 1) for word in words)


def _env(words: Sequence[str]) -> dict[str, str]:
    env = _pairs(words, _VARIABLE, "--env takes VARIABLE=VALUE.")
    for name, value in env.items():
        if SECRET_NAME.search(name.upper()) or SECRET_VALUE.search(value):
            raise UserError(
                f"--env {name} is a secret, and deployments are stored and shown. Use --secret {name}=NAME."
            )
    return env


def _secrets(words: Sequence[str], kind: str) -> dict[str, str]:
    on_cluster = kind == "kubernetes"
    holder = "Kubernetes Secret (NAME/KEY if its key is not the variable)" if on_cluster else "Prefect Secret block"
    mistake = f"--secret takes VARIABLE=NAME, with the name of a {holder}, and never the value itself."
    secrets = _pairs(words, _VARIABLE, mistake)
    for name in secrets.values():
        # A W&B key is 40 hexadecimal digits, which would pass for a name.
        if not re.fullmatch(rf"{_RESOURCE}(/[\w.-]+)?" if on_cluster else "[a-z0-9-]+", name) or re.search(
            "[A-Za-z0-9]{30}", name
        ):
            raise UserError(mistake)
    return secrets


def _volumes(words: Sequence[str], kind: str) -> list[Volume]:
    volumes = [_volume(word, kind) for word in words]
    if len({volume.folder for volume in volumes}) < len(volumes):
        raise UserError("Two --volume flags name the same folder in the job. Give each its own.")
    return volumes


def _volume(word: str, kind: str) -> Volume:
    if "://" in word:
        raise UserError("--volume cannot be a URL. Mount the storage first, and name its folder or claim.")
    source, colon, folder = word.partition(":")
    if kind == "docker" and source and (not colon or "/" in source or source[0] in ".~"):
        source = os.path.normpath(Path(source).expanduser().absolute())
        folder = folder if colon else source
    elif not re.fullmatch(_RESOURCE if kind == "kubernetes" else r"\w[\w.-]+", source):
        folder = ""
    if not folder.startswith("/") or not folder.strip("/") or ":" in folder:
        form = "CLAIM:FOLDER, as in training:/mnt/training" if kind == "kubernetes" else "a folder, or SOURCE:FOLDER"
        raise UserError(f"--volume {word}: write {form}. FOLDER is an absolute path in the job.")
    return Volume(source, os.path.normpath(folder))


def _bytes(size: str) -> int:
    """Takes Kubernetes' 64Gi and Docker's 64g alike."""
    try:
        count = int(TypeAdapter(ByteSize).validate_python(size if size.lower().endswith("b") else f"{size}B"))
    except ValidationError:
        count = 0
    if count < 2**27:
        raise UserError(f"--memory: {size} is not a size that a run fits in. Write it like 64Gi.")
    return count


def _resource(flag: str, name: str | None) -> str | None:
    if name is not None and not re.fullmatch(_RESOURCE, name):
        raise UserError(f"{flag}: {name} is not a Kubernetes name. Use lower-case letters, digits and dashes.")
    return name
