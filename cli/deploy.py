"""`tuneyard deploy`."""

import shlex
from argparse import Namespace

from prefect import get_client
from prefect.settings import get_current_settings

from ..deployments.pools import find_pool
from ..deployments.registration import deploy, plan
from ..errors import UserError
from .deploy_input import job_settings, pool_name, read_recipes, retraining
from .deploy_output import plain_refusals, print_deployments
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
    with plain_refusals(), get_client(sync_client=True) as client:
        existing = find_pool(client, pool)
        job = job_settings(arguments, arguments.type or (existing.type if existing else "process"))
        print_deployments(deploy(client, plan(recipes, job), pool, job, schedule))
    print(f"Runs start once a worker is up: prefect worker start --pool {shlex.quote(pool)}")
