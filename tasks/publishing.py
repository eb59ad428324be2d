"""The steps that release a model, publish it, and report on the run."""

import logging
import re
import tempfile
from pathlib import Path

from prefect.artifacts import create_markdown_artifact, create_table_artifact
from pydantic import Field

from ..methods.jobs import Job
from ..models.sources import ADAPTER_CONFIG
from ..recipes import Recipe
from ..store import registry
from ..store.files import PARTIAL, value_hash, write_text
from ..store.hub import check_access, push_model
from ..store.markdown import run_markdown
from ..store.model_card import model_card
from ..store.records import Metrics, RunResult, StoredRecord, Verdict
from ..store.report import render_report
from ..store.runs import Evaluation, Run
from ..store.wandb_log import send_results
from .commands import plain_command
from .launcher import launch
from .reporting import in_background
from .secrets import hub_token, secret_env
from .step import cached, step
from .training import Trained

logger = logging.getLogger(__name__)


class _Pushes(StoredRecord):
    """hub.json: the URL of each push that has landed, by a hash of where it went and in which form."""

    urls: dict[str, str] = Field(default_factory=dict)


@step
def release(recipe: Recipe, run: Run, trained: Trained, evaluation: Evaluation, verdict: Verdict) -> RunResult:
    """Enter a model that has passed in the registry, and record the outcome either way."""
    releases = registry.release(run.line, run.id) if verdict.passed else registry.Registry.of(run.line)
    before, after, data = run.scores(evaluation.before), run.scores(evaluation.after), run.info().data
    warnings = [*data.warnings, *trained.training.warnings, *(after.warnings if after else [])]
    if releases.has_released(run.id) and releases.current != run.id:
        warnings.append(f"This run was released earlier. The current release is {releases.current}, and stays so.")
    result = RunResult(
        name=recipe.line,
        method=recipe.method,
        run_id=run.id,
        run_dir=run.folder,
        model_dir=run.model,
        cached=trained.cached,
        steps=trained.training.steps,
        resumed_from_step=trained.training.resumed_from_step,
        train_seconds=trained.training.train_seconds,
        rows=data.rows,
        metrics=Metrics(before=before.metrics if before else {}, after=after.metrics if after else {}),
        gate=verdict,
        released=releases.has_released(run.id),
        warnings=warnings,
    )
    # Written now, so that a push that fails for good leaves a run that `tuneyard push` can finish.
    write_outcome(recipe, run, result)
    return result


@step
def publish(recipe: Recipe, run: Run, result: RunResult) -> RunResult:
    """Push the current release to the Hub, once."""
    pushed = _pushes(run).urls.get(_destination(recipe))
    if pushed or not recipe.hub.repo_id or registry.Registry.of(run.line).current != run.id:
        return cached(result.model_copy(update={"hub_url": pushed})) if pushed else result
    return push(recipe, run, result)


def push(recipe: Recipe, run: Run, result: RunResult) -> RunResult:
    token = hub_token(recipe)
    repo_id = check_access(recipe.hub, token)
    merged = recipe.hub.merge and (run.model / ADAPTER_CONFIG).is_file()
    card = model_card(run.summary(recipe, result), merged, repo_id)
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=run.folder) as scratch:
        folder = Path(scratch) / "merged" if merged else run.model
        if merged:
            logger.info("Merging the adapter into its base model.")
            job = Job(step="export", recipe=recipe.model_dump(), start=run.info().start, run_dir=run.folder, out=folder)
            launch(job, plain_command(recipe), run.log, secret_env(recipe))
        logger.info("Pushing to %s.", repo_id)
        url = push_model(folder, card, recipe.hub, run.id, token)
    pushes = _pushes(run)
    pushes.urls[_destination(recipe)] = url
    pushes.write(run.folder / "hub.json")
    return result.model_copy(update={"hub_url": url})


@step
def report(recipe: Recipe, run: Run, result: RunResult) -> RunResult:
    write_outcome(recipe, run, result)
    send_results(recipe, run, result, secret_env(recipe).get("WANDB_API_KEY"))
    markdown, metrics = run_markdown(run.summary(recipe, result)), result.metrics
    table = [
        {"metric": name, "before": metrics.before.get(name), "after": value} for name, value in metrics.after.items()
    ]
    key = re.sub(r"[^a-z0-9]+", "-", result.name.lower()).strip("-") or result.method
    in_background(lambda: create_markdown_artifact(markdown, f"{key}-report", f"The report of run {run.id}"))
    if table:
        in_background(lambda: create_table_artifact(table, f"{key}-metrics", "Test metrics before and after training"))
    return result


def write_outcome(recipe: Recipe, run: Run, result: RunResult) -> None:
    write_text(run.folder / "report.html", render_report(run.summary(recipe, result)))
    result.write(run.folder / "result.json")


def _pushes(run: Run) -> _Pushes:
    return _Pushes.read_if_present(run.folder / "hub.json") or _Pushes()


def _destination(recipe: Recipe) -> str:
    return value_hash(recipe.hub.repo_id, recipe.hub.merge)
