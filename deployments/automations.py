"""The two automations by which a deployed run survives the death of its process or its machine."""

from datetime import timedelta
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.events.schemas.automations import AutomationCore

TAG = "tuneyard"
ATTEMPTS = 5
# Over three of Prefect's heartbeats, so that a short outage of the server does not pass for a dead machine.
SILENCE = timedelta(minutes=10)
_LONGEST_ATTEMPT = timedelta(days=90)


def ensure_automations(client: SyncPrefectClient) -> None:
    """One that is there is left alone: it may have been edited, and an update would forget the runs that it watches."""
    for automation in (resume_crashed(), notice_silence()):
        if not client.read_automations_by_name(automation.name):
            client.create_automation(automation)


def resume_crashed() -> AutomationCore:
    # Prefect counts an attempt when it reaches Running, so a job that cannot start would otherwise be tried for ever.
    trigger = {
        "posture": "Reactive",
        "after": ["prefect.flow-run.Running"],
        "expect": ["prefect.flow-run.Crashed"],
        "match": {"prefect.run-count": [str(attempt) for attempt in range(1, ATTEMPTS)]},
        "within": _LONGEST_ATTEMPT,
    }
    return _automation(
        "tuneyard-resume-crashed-runs",
        f"Schedules a crashed Tuneyard run again, for up to {ATTEMPTS} attempts. It goes on from its last checkpoint.",
        trigger,
        {"state": "SCHEDULED", "name": "AwaitingRetry", "message": "It crashed, and goes on from its last checkpoint."},
    )


def notice_silence(silence: timedelta = SILENCE) -> AutomationCore:
    trigger = {
        "posture": "Proactive",
        "after": ["prefect.flow-run.heartbeat"],
        "expect": ["prefect.flow-run.*"],
        "within": silence,
    }
    return _automation(
        "tuneyard-notice-dead-runs",
        "Marks a Tuneyard run as crashed when its heartbeat stops, as when its machine is lost.",
        trigger,
        {"state": "CRASHED", "message": "Its heartbeat stopped."},
    )


def _automation(name: str, description: str, trigger: dict[str, Any], state: dict[str, str]) -> AutomationCore:
    each_deployed_run = {
        "type": "event",
        "for_each": ["prefect.resource.id"],
        "match_related": [{"prefect.resource.id": f"prefect.tag.{TAG}"}, {"prefect.resource.role": "deployment"}],
    }
    return AutomationCore.model_validate(
        {
            "name": name,
            "description": description,
            "trigger": each_deployed_run | trigger,
            "actions": [{"type": "change-flow-run-state", **state}],
        }
    )
