"""What a real server shows of each flow run's model, and which automations then fire."""

import time
from datetime import timedelta

import pytest
from prefect.client.schemas.filters import FlowRunFilter
from prefect.events.actions import DoNothing
from prefect.events.schemas.automations import AutomationCore, EventTrigger

from support.killer import without_drawing
from support.worker import eventually
from tuneyard.errors import UserError
from tuneyard.flows import RunResult, promote_flow, rollback_flow, sft_flow
from tuneyard.flows.run_names import is_made_up


@pytest.fixture
def automation(client, name):
    """automation(event, ...) makes one, and returns a function that lists the events which have fired it."""
    made = []

    def make(*expect, **match):
        trigger = EventTrigger(expect=set(expect), within=timedelta(0), **match)
        made.append(own := client.create_automation(AutomationCore(name=name, trigger=trigger, actions=[DoNothing()])))
        wanted = {
            "event": {"name": ["prefect.automation.triggered"]},
            "resource": {"id": [f"prefect.automation.{own}"]},
        }

        def fired():
            events = client.request("POST", "/events/filter", json={"filter": wanted}).json()["events"]
            return sorted(event["payload"]["triggering_event"]["event"] for event in events)

        return fired

    yield make
    for own in made:
        client.delete_automation(own)


def test_runs_are_told_apart_and_stay_true_and_completed_fires_once_each(
    client, name, sft_recipe, inline_jobs, tuneyard, automation, monkeypatch
):
    from prefect import tags

    without_drawing(monkeypatch.setattr)
    completed = automation("prefect.flow-run.Completed", match_related={"prefect.resource.id": f"prefect.tag.{name}"})
    # That of docs/retraining.md.
    alerts = automation("tuneyard.model.*", "prefect.flow-run.Failed", match={"prefect.resource.name": name})
    time.sleep(2)  # the server loads a new automation in the background

    def train(*settings):
        with tags(name):
            return sft_flow(sft_recipe(f"name={name}", "train.max_steps=2", "evaluate.metrics=[]", *settings))

    def flow_runs():
        return client.read_flow_runs(flow_run_filter=FlowRunFilter(tags={"all_": [name]}), sort="START_TIME_ASC")

    def shown():
        assert all(run.state.is_completed() and {*run.tags} == {name, run.state_name.lower()} for run in flow_runs())
        return [run.state_name for run in flow_runs()]

    first = train()
    assert isinstance(first, RunResult)
    train()
    train("train.max_steps=3", "gate.floors={loss: 0}")
    older, newer = (train(f"train.max_steps={steps}", "gate.approval=manual") for steps in (4, 5))
    assert shown() == ["Released", "Unchanged", "Refused", "Waiting", "Waiting"]
    assert flow_runs()[1].state.message == f"Nothing changed. The current release is {first.run_id}."
    assert flow_runs()[4].state.message.endswith(f"tuneyard promote {newer.run_dir}")

    by_name = tuneyard("promote", name)
    assert by_name.code == 2
    assert by_name.err.splitlines()[-2:] == [f"  tuneyard promote {run.run_dir}" for run in (older, newer)]
    with pytest.raises(UserError, match=f"Waiting now: {older.run_id}, {newer.run_id}"):
        promote_flow(f"runs/{name}", "newest")

    assert tuneyard("promote", newer.run_dir).code == 0
    assert shown()[3:] == ["Superseded", "Released"]
    assert "tuneyard promote" not in flow_runs()[4].state.message
    assert "is already the current release" in tuneyard("promote", name).out
    assert rollback_flow(f"runs/{name}").run_id == first.run_id
    assert shown() == ["Released", "Unchanged", "Refused", "Waiting", "RolledBack"]

    # The server handles events in order, and the rollback's came last.
    eventually(lambda: "tuneyard.model.rolled-back" in alerts(), 60)
    kinds = ["refused", "released", "released", "rolled-back", "waiting", "waiting"]
    assert alerts() == [f"tuneyard.model.{kind}" for kind in kinds]
    assert completed() == ["prefect.flow-run.Completed"] * 5


def test_only_a_name_that_prefect_made_up_is_replaced():
    from prefect.utilities.names import generate_slug

    assert [name for name in (generate_slug(2) for _ in range(500)) if not is_made_up(name)] == []
    assert not any(map(is_made_up, ["first-try", "lr-sweep", "june", "Big test", "tickets-20260101-020000"]))
