"""The pipeline that every method's flow runs."""

import logging
from collections.abc import Callable
from datetime import datetime
from importlib import import_module
from typing import Any, NamedTuple, ParamSpec, TypeVar

from prefect import Flow
from prefect.runtime import flow_run

from ..data.inputs import Files
from ..errors import Overtaken, UserError
from ..evaluation.plan import ScoringPlan
from ..recipes import Recipe
from ..recipes.methods import RECIPES, recipe_class
from ..store.disk import naming_a_full_disk
from ..store.locations import local_path
from ..store.prepared import PreparedData, PreparedSet
from ..store.records import Evaluation, RunResult, StartingModel
from ..store.runs import Lineage, Run
from ..tasks.check_feed import check_feed
from ..tasks.evaluate import evaluate, plan_scoring
from ..tasks.export import export
from ..tasks.gate import gate
from ..tasks.preflight import preflight
from ..tasks.prepare_data import prepare_data, prepare_sets
from ..tasks.publish import publish
from ..tasks.release import closing_release, finish_interrupted, release
from ..tasks.report import report
from ..tasks.resolve_model import resolve_model
from ..tasks.runtime.events import announce_verdict
from ..tasks.runtime.outcomes import clear_outcome, show_outcome
from ..tasks.runtime.server import flushed_afterwards, log_through_prefect, quiet_tracebacks
from ..tasks.train import Trained, find_or_start_run, train
from .parameters import RecipeFlow, first_attempt, flow_recipe
from .run_names import chosen_name

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


class Scored(NamedTuple):
    """What the first half of the pipeline hands to the second."""

    trained: Trained
    sets: dict[str, PreparedSet]
    plan: ScoringPlan
    evaluation: Evaluation


def fine_tune(recipe: Recipe, fresh: bool) -> RunResult:
    with naming_a_full_disk(local_path(recipe.output_dir)):
        recipe, start, files = starting_point(recipe)
        return train_and_release(recipe, start, prepare_data(recipe, start, files), fresh=fresh and first_attempt())


def starting_point(recipe: Recipe) -> tuple[Recipe, StartingModel, Files]:
    log_through_prefect()
    files = preflight(recipe)
    recipe, start = resolve_model(recipe)
    return recipe, start, files


def train_and_release(
    recipe: Recipe,
    start: StartingModel,
    data: PreparedData,
    fresh: bool = False,
    lineage: Lineage | None = None,
    just_trained: bool = False,
) -> RunResult:
    """`just_trained` is for a run that this flow has trained already, as a sweep has its winner."""
    check_feed(recipe, data)
    run = find_or_start_run(recipe, start, data, fresh, lineage)
    while True:
        try:
            with run.locked(), flushed_afterwards():
                scored = train_and_score(recipe, run, start, data)
                scored.trained.cached &= not just_trained
                return judge_and_release(recipe, run, start, data, scored)
        except Overtaken:
            logger.warning("Another machine took over while this one was out of touch. Going on from what it stored.")


def train_and_score(recipe: Recipe, run: Run, start: StartingModel, data: PreparedData) -> Scored:
    sets = prepare_sets(recipe, data)
    plan = plan_scoring(recipe, run, start, data, sets)
    trained = train(recipe, run, start, data, plan, sets)
    return Scored(trained, sets, plan, evaluate(recipe, run, start, data, plan, sets))


def judge_and_release(recipe: Recipe, run: Run, start: StartingModel, data: PreparedData, scored: Scored) -> RunResult:
    trained, sets, plan, evaluation = scored
    exported = export(recipe, run, start, data, evaluation) if recipe.export.format else None
    with run.release_line.locked():
        finish_interrupted(run.release_line, except_release_of=run)
        if plan.current != run.release_line.registry().current:
            # Training and scoring hold no lock, so another run may have been released meanwhile.
            evaluation = evaluate(recipe, run, start, data, plan_scoring(recipe, run, start, data, sets), sets)
        verdict = gate(recipe, run, evaluation, exported)
        result = release(recipe, run, trained, verdict)
        with closing_release(run):
            try:
                result = publish(recipe, run, result)
            finally:
                announce_verdict(run, result)
            return report(recipe, run, result)


def pipeline_flow(name: str) -> Callable[[Callable[P, T]], Flow[P, T]]:
    """Prefect's `flow` decorator, with the settings that all our flows have."""
    quiet_tracebacks()
    # A flow checks its own recipe: Prefect's check gives no plain message, and would refuse a partial override.
    return lambda function: RecipeFlow(
        function,
        name=f"tuneyard-{name}",
        flow_run_name=lambda: chosen_name() or _run_name(),
        persist_result=False,
        validate_parameters=False,
        on_running=[clear_outcome],
        on_completion=[show_outcome],
    )


def flow_of(method: str) -> Flow[..., RunResult]:
    module = import_module(recipe_class(method).info.flow_module.format(method=method))
    return getattr(module, f"{method}_flow")


def _run_name() -> str:
    given: Any = flow_run.parameters
    method = str(flow_run.flow_name).removeprefix("tuneyard-")
    try:
        name = flow_recipe(
            given.get("recipe"), given.get("overrides"), method if method in RECIPES else None
        ).release_name
    except UserError:
        name = method
    return f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
