"""Reads the secrets that a recipe names by their Prefect block."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from prefect.blocks.system import Secret
from prefect.runtime import flow_run

from ...errors import UserError
from ...evaluation.metrics import JUDGE
from ...integrations.chat_endpoint import Endpoint
from ...methods.chat.judges import judge_endpoint
from ...recipes import DistillRecipe, Recipe
from ...recipes.grpo import REWARD
from ...recipes.secrets import missing_secrets, with_secret_values
from ...store.files import value_hash


def hub_token(recipe: Recipe) -> str | None:
    return _read("hub.token_block", recipe.hub.token_block)


def judge_key(recipe: Recipe) -> str | None:
    judge = recipe.evaluate.judge
    return _read("evaluate.judge.key_block", judge.key_block) if judge else None


def endpoint_key(endpoint: Endpoint) -> str | None:
    """From the environment, or else from the Secret block that has the variable's name: tuneyard-key-HOST."""
    if key := endpoint.key_from_environment():
        return key
    with suppress(UserError):
        return _read("", endpoint.key_variable.lower().replace("_", "-"))
    return None


def secret_env(recipe: Recipe) -> dict[str, str]:
    """For a subprocess. Never a task's argument or result, which Prefect may store."""
    secrets = {"HF_TOKEN": hub_token(recipe), "WANDB_API_KEY": _read("wandb.key_block", recipe.wandb.key_block)}
    filters = isinstance(recipe, DistillRecipe) and recipe.distill.filter == JUDGE
    if (judge := recipe.evaluate.judge) and judge.base_url and (filters or JUDGE in recipe.parts_of(REWARD)):
        secrets[judge_endpoint(judge).key_variable] = judge_key(recipe)
    if isinstance(recipe, DistillRecipe) and (teacher := Endpoint.named_by(recipe.teacher)):
        # A host has one variable, and the judge may be there too.
        secrets[teacher.key_variable] = endpoint_key(teacher) or secrets.get(teacher.key_variable)
    return {name: value for name, value in secrets.items() if value}


def block_name(method: str, name: str, variable: str) -> str:
    """Of the Secret block in which the deployed recipe `name` keeps the value of `${variable}`."""
    words = re.sub("[^a-z0-9]+", "-", f"tuneyard {name} {variable.removeprefix('TUNEYARD_')}".lower())
    return f"{words}-{value_hash(method, name, variable)[:6]}"


def with_deployed_secrets(recipe: Recipe, method: str, name: str) -> Recipe:
    """The recipe with the values that deploying put in blocks. The worker's environment comes first."""
    values = {}
    for variable in missing_secrets(recipe):
        # A value that is missing is reported where it is needed.
        with suppress(ValueError):
            block: Any = Secret.load(block_name(method, name, variable), _sync=True)  # type: ignore[call-arg]
            values[variable] = str(block.value.get_secret_value())  # `get` would read 1e5 as a JSON number
    return with_secret_values(recipe, values)


def _read(key: str, block: str | None) -> str | None:
    return None if block is None else _load(key, block, flow_run.id)


@lru_cache(maxsize=8)
def _load(key: str, block: str, flow_run_id: str | None) -> str:
    """Once in a flow run, at its start: the server may be away when a later step needs it."""
    try:
        return str(Secret.load(block, _sync=True).get()).strip()  # type: ignore[call-arg,union-attr]
    except ValueError:
        raise UserError(f"{key}: Prefect has no Secret block of that name. Create it under Blocks in the UI.") from None
