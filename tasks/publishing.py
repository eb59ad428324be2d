"""The steps that publish a model and report on its run."""

import logging
import re
import tempfile
from pathlib import Path

from prefect.artifacts import create_markdown_artifact, create_table_artifact
from pydantic import Field

from ..methods.jobs import Job
from ..models.sources import ADAPTER_CONFIG
from ..recipes import Recipe
from ..store.files import PARTIAL, remove_partials, write_text
from ..store.hub import check_access, push_model
from ..store.markdown import run_markdown
from ..store.model_card import model_card
from ..store.records import Record, RunResult, StoredRecord
from ..store.registry import Registry
from ..store.report import render_report
from ..store.runs import Run
from ..store.wandb_log import send_results
from .commands import plain_command
from .events import announce_verdict
from .launcher import launch
from .reporting import in_background
from .secrets import hub_token, secret_env
from .step import cached, step

logger = logging.getLogger(__name__)


class _Push(Record):
    run_id: str
    merged: bool
    url: str


class _Pushes(StoredRecord):
    """hub.json, beside the registry: what each repository holds now."""

    repos: dict[str, _Push] = Field(default_factory=dict)


@step
def publish(recipe: Recipe, run: Run, result: RunResult) -> RunResult:
    """Push the current release to the Hub, unless it is there."""
    if not recipe.hub.repo_id or Registry.of(run.line).current != run.id:
        return result
    pushed = _pushes(run).repos.get(recipe.hub.repo_id)
    if pushed and (pushed.run_id, pushed.merged) == (run.id, recipe.hub.merge):
        return cached(result.model_copy(update={"hub_url": pushed.url}))
    return push(recipe, run, result)


def push(recipe: Recipe, run: Run, result: RunResult) -> RunResult:
    """The caller holds `deciding_releases`."""
    assert recipe.hub.repo_id
    token = hub_token(recipe)
    repo_id = check_access(recipe.hub, token)
    merged = recipe.hub.merge and (run.model / ADAPTER_CONFIG).is_file()
    card = model_card(run.summary(recipe, result), merged, repo_id)
    pushes = _pushes(run)
    # While a push is under way, or after one was killed, nobody knows what the repository holds.
    pushes.repos.pop(recipe.hub.repo_id, None)
    pushes.write(run.line / "hub.json")
    remove_partials(run.folder, of="merge")
    with tempfile.TemporaryDirectory(prefix=PARTIAL, suffix="merge", dir=run.folder) as scratch:
        folder = Path(scratch) / "merged" if merged else run.model
        if merged:
            logger.info("Merging the adapter into its base model.")
            job = Job(step="export", recipe=recipe.model_dump(), start=run.info().start, run_dir=run.folder, out=folder)
            launch(job, plain_command(recipe), run.log, secret_env(recipe))
        logger.info("Pushing to %s.", repo_id)
        url = push_model(folder, card, recipe.hub, run.id, token)
    pushes.repos[recipe.hub.repo_id] = _Push(run_id=run.id, merged=recipe.hub.merge, url=url)
    pushes.write(run.line / "hub.json")
    return result.model_copy(update={"hub_url": url})


@step
def report(recipe: Recipe, run: Run, result: RunResult) -> RunResult:
    write_outcome(recipe, run, result)
    announce_verdict(run, result)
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
    return _Pushes.read_if_present(run.line / "hub.json") or _Pushes()
