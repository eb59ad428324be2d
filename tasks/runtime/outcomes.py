"""Shows in Prefect's run list what became of each flow run's model, and keeps that true when a release changes."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import ObjectNotFound, PrefectHTTPStatusError
from prefect.states import Completed, State

from ...errors import UserError
from ...reports import wording
from ...reports.control_characters import spelled_out
from ...reports.markdown import escape
from ...store.flow_runs import ShownOutcome, pull_outcomes, shown_outcomes
from ...store.records import RunResult
from ...store.runs import ReleaseLine, Run
from ...store.status import status_of
from ...store.sweeps import SweepResult
from .links import release_links
from .server import flushed_afterwards, has_server, in_background

logger = logging.getLogger(__name__)

UNCHANGED = "Unchanged"
STATE_NAMES = {
    "current": "Released",
    "replaced": "Released",
    "rolled back": "RolledBack",
    "waiting": "Waiting",
    "superseded": "Superseded",
    "refused": "Refused",
}
# The UI filters by Prefect's own state names only, so each outcome is a tag too.
_TAGS = {name.lower() for name in (UNCHANGED, *STATE_NAMES.values())}


def show_outcome(flow: Any, flow_run: FlowRun, state: State[Any]) -> None:
    """A flow's hook on completion.

    An event is named after its state. So the flow ends as Completed, which automations expect, and is renamed here.
    """
    result: Any = state.result(_sync=True)  # type: ignore[call-overload]
    result = result.result if isinstance(result, SweepResult) else result
    if not isinstance(result, RunResult):
        return
    run = Run(result.run_dir)
    nothing_changed = wording.nothing_changed(run.release_line.registry().current)
    # A terminal leaves this line out, as it does those on progress: it ends with a table.
    logger.info("%s", nothing_changed if result.unchanged else _message(result), extra={"progress": True})
    with flushed_afterwards():
        if result.unchanged:
            in_background(partial(_end_as_unchanged, flow_run, nothing_changed))
        if not result.unchanged or result.status == "waiting":
            earlier = next((shown for shown in shown_outcomes(run) if shown.flow_run_id == flow_run.id), None)
            links_id = earlier.links_id if earlier else None
            ShownOutcome(flow_run_id=flow_run.id, unchanged=result.unchanged, links_id=links_id).save_with(run)
        in_background(partial(_refresh, run.release_line))


def clear_outcome(flow: Any, flow_run: FlowRun, state: State[Any]) -> None:
    """A flow's hook as it starts: a run that is retried or copied in the UI has the tags of the finished one."""
    if _TAGS.intersection(flow_run.tags):
        with get_client(sync_client=True) as client:
            client.update_flow_run(flow_run.id, tags=[tag for tag in flow_run.tags if tag not in _TAGS])


@contextmanager
def refreshing_flow_runs(releases: ReleaseLine) -> Iterator[None]:
    """After the block, also if a push failed in it. Without a server it is left to the next flow, or `tuneyard ui`."""
    try:
        yield
    finally:
        if has_server():
            with flushed_afterwards():
                in_background(partial(_refresh, releases))


def _refresh(releases: ReleaseLine) -> None:
    registry = releases.registry()
    pull_outcomes(releases)
    for run in reversed(releases.all_runs()):
        # A run of a newer Tuneyard is left alone.
        with suppress(UserError):
            if not (outcomes := shown_outcomes(run)) or not (stored := run.result()):
                continue
            status = status_of(run, registry, stored.gate)
            for shown in outcomes:
                # A run that waits may be older than the deployment that releases it.
                is_behind = shown.status != status or (status == "waiting" and not shown.links_id)
                if is_behind and status in STATE_NAMES:
                    # It may have been deleted, or be on another server.
                    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
                        _show(client, run, stored.model_copy(update={"status": status}), shown)


def _show(client: SyncPrefectClient, run: Run, result: RunResult, shown: ShownOutcome) -> None:
    assert result.status
    flow_run = client.read_flow_run(shown.flow_run_id)
    links = release_links(client, run, result.status, flow_run.deployment_id)
    markdown = f"**{wording.status(result)}.** {escape(wording.reason(result))}\n\n{links}"
    description = f"Run {run.id}: {wording.status(result)}"
    if shown.links_id:
        try:
            client.update_artifact(shown.links_id, ArtifactUpdate(data=markdown, description=description))
        except PrefectHTTPStatusError as error:
            if error.response.status_code != 404:  # it was deleted
                raise
    elif links:
        key = re.sub(r"[^a-z0-9]+", "-", f"{result.name} release".lower()).strip("-")
        artifact = ArtifactCreate(
            key=key, type="markdown", data=markdown, description=description, flow_run_id=flow_run.id
        )
        shown.links_id = client.create_artifact(artifact).id
    if not shown.unchanged:
        _rename(client, flow_run, STATE_NAMES[result.status], _message(result))
    shown.status = result.status
    shown.save_with(run)


def _end_as_unchanged(flow_run: FlowRun, message: str) -> None:
    with get_client(sync_client=True) as client:
        _rename(client, client.read_flow_run(flow_run.id), UNCHANGED, message)


def _rename(client: SyncPrefectClient, flow_run: FlowRun, name: str, message: str) -> None:
    state = flow_run.state
    if state and state.is_completed() and state.name != name:
        client.update_flow_run(flow_run.id, tags=[*(tag for tag in flow_run.tags if tag not in _TAGS), name.lower()])
        client.set_flow_run_state(flow_run.id, Completed(name=name, message=spelled_out(message)))


def _message(result: RunResult) -> str:
    return " ".join([f"{wording.status(result)}.", wording.reason(result), *(wording.next_step(result) or ())])
