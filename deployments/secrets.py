"""Moves the keys in a recipe into Prefect Secret blocks, since a deployment shows its recipe to everyone."""

import logging
from uuid import UUID

from prefect import get_client
from prefect.blocks.system import Secret

from ..recipes import Recipe
from ..recipes.secrets import sealed, secret_values
from ..tasks.runtime.secrets import block_name, secret_env, with_deployed_secrets

logger = logging.getLogger(__name__)


def with_secrets_in_blocks(recipe: Recipe) -> Recipe:
    """The recipe to store in a deployment. Its runs read the blocks."""
    recipe = sealed(recipe)
    for variable, value in secret_values(recipe).items():
        name = block_name(recipe.method, recipe.release_name, variable)
        Secret(value=value).save(name, overwrite=True, _sync=True)  # type: ignore[call-arg]
        logger.info("%s: the value of ${%s} is kept in the Secret block %s.", recipe.release_name, variable, name)
    return recipe


def secrets_of_deployed_run(recipe: Recipe, flow_run_id: str) -> tuple[Recipe, dict[str, str]]:
    """For a pod that joins the run: the recipe with its values, and the variables that the flow gives its own job."""
    with get_client(sync_client=True) as client:
        deployment_id = client.read_flow_run(UUID(flow_run_id)).deployment_id
        stored = client.read_deployment(deployment_id).parameters.get("recipe", {}) if deployment_id else {}
    method = stored.get("method", recipe.method)
    return with_deployed_secrets(recipe, method, stored.get("name") or method), secret_env(recipe)
