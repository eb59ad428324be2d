"""Creates or updates a recipe's deployments: to run, to sweep, to retrain on a schedule, to promote, to roll back."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal
from uuid import UUID

from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound

from .. import flows
from ..errors import UserError
from ..flows.pipeline import flow_of
from ..recipes import Recipe
from ..recipes.search_space import search_space
from ..store.locations import address
from ..store.runs import ReleaseLine
from .automations import TAG, ensure_automations
from .edits import editable, undone_edits, with_record
from .form import Schema, form_schema, release_form_schema
from .jobs import JobSettings, job_variables, recipe_for_job, release_job_variables
from .paths import missing_inputs
from .pools import ensure_pool, ensure_release_queue
from .secrets import with_secrets_in_blocks

logger = logging.getLogger(__name__)

# With no pull step, Prefect copies a container's working directory for each run, and that may be the whole volume.
_STAY_PUT = {"prefect.deployments.steps.set_working_directory": {"directory": "."}}


@dataclass(frozen=True)
class Retraining:
    schedule: CronSchedule
    start_from: Literal["base", "release"] = "base"


@dataclass(frozen=True)
class Plan:
    """One recipe, ready for its pool."""

    name: str
    recipe: Recipe
    variables: dict[str, Any]
    release_variables: dict[str, Any]  # for promote and rollback
    pull_steps: list[dict[str, Any]]


@dataclass(frozen=True)
class _Deployment:
    flow: Flow[..., Any]
    parameters: dict[str, Any]
    form: Schema
    variables: dict[str, Any]
    tags: list[str]
    schedule: CronSchedule | None = None
    queue: str | None = None


def plan(recipes: Sequence[tuple[Path, Recipe]], job: JobSettings) -> list[Plan]:
    """Refuses what would not work, before anything on the server is changed."""
    files: dict[str, Path] = {}
    plans = []
    for file, recipe in recipes:
        name = re.sub("[%&]", "-", recipe.release_name)  # Prefect allows neither in a name
        if name in files:
            raise UserError(f"{files[name]} and {file} are both named {name}. Set another `name` in one of them.")
        files[name] = file
        if recipe.sweep.space:
            search_space(recipe)
        if job.type == "process":
            for path, key in missing_inputs(recipe).items():
                logger.warning(
                    "%s: %s: %s is not on this machine. A run fails if its worker lacks it.", file, key, path
                )
        folder, pull_steps = file.absolute().parent, [] if job.type == "process" else [_STAY_PUT]
        variables = job_variables(recipe, folder, job), release_job_variables(recipe, folder, job)
        plans.append(Plan(name, recipe_for_job(recipe, job), *variables, pull_steps))
    return plans


def deploy(
    client: SyncPrefectClient, plans: Sequence[Plan], pool: str, job: JobSettings, retraining: Retraining | None
) -> dict[str, UUID]:
    """The id of each deployment, by its name as Prefect's commands take it: flow/deployment."""
    if job.type != "kubernetes":
        _require_secret_blocks(client, job.secrets)
    ensure_pool(client, pool, job.type, {name for planned in plans for name in planned.variables})
    queue = ensure_release_queue(client, pool)
    ensure_automations(client)
    deployed: dict[str, UUID] = {}
    for planned in plans:
        planned = replace(planned, recipe=with_secrets_in_blocks(planned.recipe))
        if is_on_another_pool(client, planned, pool):
            logger.warning("%s was deployed on another pool, and moves to %s.", planned.name, pool)
        wanted = [_training(flow_of(planned.recipe.method), planned, {}), _training(flows.sweep_flow, planned, {})]
        if retraining:
            options = {"start_from": retraining.start_from}
            wanted.append(_training(flows.retrain_flow, planned, options, retraining.schedule))
        elif earlier := _find(client, flows.retrain_flow, planned.name):
            # Left as it was, it would go on releasing models of the old recipe.
            if earlier.schedules:
                logger.warning("%s is no longer retrained on a schedule. Give --cron to keep one.", planned.name)
            options = {"start_from": earlier.parameters.get("start_from", "base")}
            wanted.append(_training(flows.retrain_flow, planned, options))
        wanted += [_releasing(flow, planned, queue) for flow in (flows.promote_flow, flows.rollback_flow)]
        for deployment in wanted:
            deployed |= _register(client, deployment, planned, pool)
    return deployed


def is_on_another_pool(client: SyncPrefectClient, planned: Plan, pool: str) -> bool:
    found = [_find(client, flow, planned.name) for flow in (flow_of(planned.recipe.method), flows.retrain_flow)]
    return any(deployment and deployment.work_pool_name != pool for deployment in found)


def _training(
    flow: Flow[..., Any], planned: Plan, options: dict[str, Any], schedule: CronSchedule | None = None
) -> _Deployment:
    recipe = planned.recipe
    parameters = {"recipe": recipe.model_dump(mode="json"), **options}
    tags = [TAG, recipe.method, recipe.release_name]
    return _Deployment(flow, parameters, form_schema(flow, recipe), planned.variables, tags, schedule=schedule)


def _releasing(flow: Flow[..., Any], planned: Plan, queue: str | None) -> _Deployment:
    """Without our tag, so that no automation repeats it: a second rollback would go further back."""
    folder = address(ReleaseLine.of(planned.recipe).folder)
    form, tags = release_form_schema(flow, folder), [planned.recipe.release_name]
    return _Deployment(flow, {"folder": folder}, form, planned.release_variables, tags, queue=queue)


def _register(client: SyncPrefectClient, wanted: _Deployment, planned: Plan, pool: str) -> dict[str, UUID]:
    flow, tags, schedules = wanted.flow, list(dict.fromkeys(wanted.tags)), [wanted.schedule] if wanted.schedule else []
    name, description = f"{flow.name}/{planned.name}", (flow.description or "").partition("\n\n")[0]
    values = editable(wanted.parameters, wanted.variables, schedules, tags, description, wanted.queue)
    if (earlier := _find(client, flow, planned.name)) and (edits := undone_edits(earlier, wanted.form, values)):
        logger.warning(
            "%s was edited on the server, and these edits are now undone: %s. To keep one, put it in the recipe or "
            "in this command.",
            name,
            ", ".join(edits),
        )
    deployment_id = client.create_deployment(
        flow_id=client.create_flow_from_name(flow.name),
        name=planned.name,
        description=description,
        version=version("tuneyard"),
        tags=tags,
        entrypoint=f"{flows.__name__}.{flow.fn.__name__}",
        pull_steps=planned.pull_steps,
        parameters=wanted.parameters,
        parameter_openapi_schema=with_record(wanted.form, values),
        # The recipe's own checks decide, so that the API takes what a file takes, and a mistake gets our message.
        enforce_parameter_schema=False,
        work_pool_name=pool,
        work_queue_name=wanted.queue,
        job_variables=wanted.variables,
        schedules=[DeploymentScheduleCreate(schedule=schedule, slug="retrain") for schedule in schedules],
    )
    return {name: deployment_id}


def _find(client: SyncPrefectClient, flow: Flow[..., Any], name: str) -> DeploymentResponse | None:
    try:
        return client.read_deployment_by_name(f"{flow.name}/{name}")
    except ObjectNotFound:
        return None


def _require_secret_blocks(client: SyncPrefectClient, secrets: dict[str, str]) -> None:
    for variable, name in secrets.items():
        try:
            client.read_block_document_by_name(name, "secret", include_secrets=False)
        except ObjectNotFound:
            raise UserError(
                f"--secret {variable}: Prefect has no Secret block of that name. Create it under Blocks in the UI."
            ) from None
