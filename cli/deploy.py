"""`tuneyard deploy`, and what `tuneyard ui` shares with it."""

import shlex
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.exceptions import PrefectHTTPStatusError
from prefect.settings import get_current_settings

from ..deployments.pools import default_secret_env, find_pool
from ..deployments.registration import deploy, plan
from ..errors import TuneyardError, UserError
from .deploy_input import job_settings, pool_name, read_recipes, retraining
from .prefect_server import require_server
from .terminal import log_plainly


def command(arguments: Namespace) -> None:
    log_plainly()
    recipes, schedule, pool = read_recipes(arguments.recipes), retraining(arguments), pool_name(arguments.pool)
    if not get_current_settings().api.url:
        raise UserError(
            "No Prefect server is configured. Set PREFECT_API_URL to that of your workers, or use `tuneyard ui`, "
            "which starts one."
        )
    require_server()
    with prefect_client() as client:
        existing = find_pool(client, pool)
        job = job_settings(arguments, arguments.type or (existing.type if existing else "process"))
        job = replace(job, pool_secret_env=default_secret_env(existing))
        print_deployments(deploy(client, plan(recipes, job), pool, job, schedule))
    print(f"Runs start once a worker is up: prefect worker start --pool {shlex.quote(pool)}")


def print_deployments(ids: dict[str, UUID]) -> None:
    for name, deployment_id in ids.items():
        print(f"{name:{max(map(len, ids))}}  {get_current_settings().ui_url}/deployments/deployment/{deployment_id}")


@contextmanager
def prefect_client() -> Iterator[SyncPrefectClient]:
    """A request that the server refuses becomes a plain error."""
    try:
        with get_client(sync_client=True) as client:
            yield client
    except PrefectHTTPStatusError as error:
        status, text = error.response.status_code, error.response.text[:500]
        fix = " Check PREFECT_API_KEY or PREFECT_API_AUTH_STRING." if status == 401 else ""
        raise TuneyardError(f"The Prefect server answered {status}: {text}{fix}") from None
