"""`tuneyard together`: runs on every machine of a Kubernetes or Slurm job, and makes one training of them."""

import os
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

from ..errors import UserError
from ..launch.allocation import enter_allocation
from ..launch.together import Follower, lead
from ..recipes import Recipe
from ..recipes.fields import is_url
from .terminal import log_plainly


def command(arguments: Namespace) -> None:
    if is_url(arguments.folder):
        raise UserError("FOLDER is a URL. Name a folder that all the machines have at the same path.")
    allocation = enter_allocation(Path(arguments.folder))
    if allocation.rank == 0:
        lead(allocation, arguments.words)
    log_plainly()
    if Follower(allocation, _read_secrets).follow():
        print("Training has finished. The first machine evaluates and releases the model.")
    else:
        print("The first machine has ended, and its log says how.")


def _read_secrets(recipe: Recipe) -> tuple[Recipe, Mapping[str, str]]:
    if not (flow_run_id := os.environ.get("PREFECT__FLOW_RUN_ID")):
        return recipe, {}
    from ..deployments.secrets import secrets_of_deployed_run

    log_plainly()
    return secrets_of_deployed_run(recipe, flow_run_id)
