"""The pipeline that every method's flow runs."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, ParamSpec

from prefect import Flow, flow
from prefect.runtime import flow_run

from ..models.sources import settle
from ..recipes import Recipe
from ..recipes.loading import with_overrides
from ..store.files import locked
from ..store.records import RunResult
from ..store.registry import deciding_releases
from ..tasks.inputs import preflight, prepare_data, resolve_model
from ..tasks.judging import evaluate, gate
from ..tasks.publishing import publish, release, report
from ..tasks.reporting import flushed_afterwards, log_through_prefect
from ..tasks.training import find_or_start_run, train

P = ParamSpec("P")


def fine_tune(recipe: Recipe, overrides: Sequence[str] | None, fresh: bool) -> RunResult:
    log_through_prefect()
    recipe = with_overrides(recipe, overrides or ())
    files = preflight(recipe)
    start = resolve_model(recipe)
    recipe = settle(recipe, start)
    data = prepare_data(recipe, start, files)
    run = find_or_start_run(recipe, start, data, fresh)
    with locked(run.folder / ".lock", f"run {run.id}"), flushed_afterwards():
        trained = train(recipe, run, start, data)
        with deciding_releases(run.line):
            evaluation = evaluate(recipe, run, start, data)
            verdict = gate(recipe, run, evaluation)
            result = release(recipe, run, trained, evaluation, verdict)
            result = publish(recipe, run, result)
        return report(recipe, run, result)


def pipeline_flow(name: str) -> Callable[[Callable[P, RunResult]], Flow[P, RunResult]]:
    """Prefect's `flow` decorator, with the settings that all our flows have."""
    return flow(name=f"tuneyard-{name}", flow_run_name=_run_name, persist_result=False)


def _run_name() -> str:
    recipe: Any = flow_run.parameters["recipe"]
    name = recipe.line if isinstance(recipe, Recipe) else recipe.get("name") or recipe.get("method", "run")
    return f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
