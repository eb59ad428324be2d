"""Writes a run's report and result, sends them to Prefect and the tracker, and keeps those of older runs true."""

import logging
import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from uuid import UUID

from prefect import get_client
from prefect.artifacts import create_markdown_artifact, create_table_artifact
from prefect.client.schemas.actions import ArtifactUpdate
from prefect.context import FlowRunContext
from prefect.exceptions import PrefectHTTPStatusError
from prefect.settings import get_current_settings

from ..errors import UserError
from ..integrations.tracking import send_results
from ..recipes import Recipe
from ..reports import wording
from ..reports.findings import Findings
from ..reports.html import render_report
from ..reports.markdown import escape, run_markdown
from ..reports.summary import RunSummary, summarise
from ..store.files import write_text
from ..store.locations import address
from ..store.mirror import was_not_uploaded
from ..store.records import RunResult
from ..store.registry import Registry
from ..store.results import result_of
from ..store.runs import ReleaseLine, Run
from ..store.status import Artifacts, status_of
from .runtime.secrets import secret_env
from .runtime.server import flushed_afterwards, in_background, server_answers
from .runtime.task import pipeline_task

logger = logging.getLogger(__name__)


@pipeline_task
def report(recipe: Recipe, run: Run, result: RunResult) -> RunResult:
    summary = write_outcome(recipe, run, result)
    send_results(recipe, run, result, secret_env(recipe).get("WANDB_API_KEY"))
    _create_artifacts(run, summary)
    refresh_outcomes(run.release_line)
    return result


def write_outcome(recipe: Recipe, run: Run, result: RunResult) -> RunSummary:
    """The result is written last, so its status tells which one the report shows."""
    summary = summarise(run, recipe, result)
    predictions = Findings(summary).predictions()
    stored = run.predictions.read_bytes().decode(errors="replace") if run.predictions.is_file() else None
    if predictions and predictions != stored:
        write_text(run.predictions, predictions)
    write_text(run.report, render_report(summary))
    result.save_in(run.folder)
    return summary


def refresh_outcomes(releases: ReleaseLine) -> None:
    """Rewrite the result, report and artifacts of each run whose status has changed. The caller holds the line's lock.

    Without a Prefect server, the artifacts are left to the next flow with this name.
    """
    registry, behind = releases.registry(), []
    for run in releases.all_runs():
        # A run of a newer Tuneyard is left alone.
        with suppress(UserError):
            if (result := _refreshed(run, registry)) is None:
                continue
            if (artifacts := Artifacts.stored_in(run.folder)) and artifacts.status != result.status:
                behind.append((run, result))
    # Outside a flow, and with no server named, Prefect would start one.
    if behind and (FlowRunContext.get() or get_current_settings().api.url) and server_answers():
        with flushed_afterwards():
            for run, result in behind:
                with suppress(UserError):
                    markdown = run_markdown(summarise(run, run.recipe(), result))
                    in_background(partial(_update_artifacts, run, result, markdown))


def _refreshed(run: Run, registry: Registry) -> RunResult | None:
    if (stored := run.result()) is None:
        return None
    status = status_of(run, registry, stored.gate)
    # A kill may have come between its rewriting and its upload.
    is_up_to_date = status == stored.status and not was_not_uploaded(run.folder / RunResult.file_name)
    if is_up_to_date or status in ("running", "unfinished"):
        return stored
    run.clear_up()
    try:
        return write_outcome(run.recipe(), run, result_of(run)).result
    except UserError:
        # A run is often rolled back because it is damaged, and then its report cannot be made.
        result = stored.model_copy(update={"status": status, "released": run.id in registry.standing})
        result.save_in(run.folder)
        return result


def _create_artifacts(run: Run, summary: RunSummary) -> None:
    result = summary.result
    key = re.sub(r"[^a-z0-9]+", "-", result.name.lower()).strip("-") or result.method
    if result.unchanged:
        note = wording.nothing_changed(run.release_line.registry().current)
        note = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC: {note} The report of run {run.id} is {address(run.report)}."
        in_background(lambda: create_markdown_artifact(escape(note), f"{key}-unchanged"))
        if Artifacts.stored_in(run.folder):
            return
    in_background(partial(_create_report_artifact, run, result, run_markdown(summary), f"{key}-report"))
    table = Findings(summary).metrics
    if rows := [dict(zip(map(str.lower, table.headings), row, strict=True)) for row in table.texts]:
        in_background(lambda: create_table_artifact(rows, f"{key}-metrics", f"The test metrics of run {run.id}"))


def _create_report_artifact(run: Run, result: RunResult, markdown: str, key: str) -> None:
    created = UUID(str(create_markdown_artifact(markdown, key, f"The report of run {run.id}")))
    earlier = Artifacts.stored_in(run.folder) or Artifacts(ids=[], status=result.status)
    Artifacts(ids=[*earlier.ids, created], status=earlier.status).save_in(run.folder)


def _update_artifacts(run: Run, result: RunResult, markdown: str) -> None:
    run.clear_up()
    artifacts = Artifacts.read(run.folder / Artifacts.file_name)
    with get_client(sync_client=True) as client:
        for artifact_id in artifacts.ids:
            try:
                client.update_artifact(artifact_id, ArtifactUpdate(data=markdown))
            except PrefectHTTPStatusError as error:
                if error.response.status_code != 404:  # it was deleted, or another server holds it
                    raise
    Artifacts(ids=artifacts.ids, status=result.status).save_in(run.folder)
