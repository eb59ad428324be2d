"""What a real server does about a crash. The tests play the worker's part."""

import time
from datetime import timedelta

import pytest
from prefect.events import emit_event
from prefect.states import Completed, Crashed, Pending, Running

from support.worker import eventually
from tuneyard.deployments.automations import notice_silence


@pytest.fixture
def new_run(tuneyard, client, recipe_file, name):
    assert tuneyard("deploy", recipe_file, "--pool", name).code == 0
    return lambda: client.create_flow_run_from_deployment(client.read_deployment_by_name(f"tuneyard-sft/{name}").id)


def go_through(client, run, *states):
    for state in states:
        client.set_flow_run_state(run.id, state())


def crash_and_wait(client, run):
    go_through(client, run, Pending, Running, Crashed)
    eventually(lambda: client.read_flow_run(run.id).state.is_scheduled(), 60)


def test_a_crashed_run_is_scheduled_again_but_not_for_ever(client, new_run):
    doomed, unable_to_start, witness = new_run(), new_run(), new_run()
    for _ in range(4):
        crash_and_wait(client, doomed)
    go_through(client, doomed, Pending, Running, Crashed)
    crash_and_wait(client, unable_to_start)
    go_through(client, unable_to_start, Pending, Crashed)
    # The server handles events in order, so by the time that it answers this crash it has passed over the others.
    crash_and_wait(client, witness)
    assert client.read_flow_run(doomed.id).run_count == 5
    assert [client.read_flow_run(run.id).state_name for run in (doomed, unable_to_start)] == ["Crashed", "Crashed"]


def test_a_run_whose_heartbeat_stops_is_scheduled_again(client, new_run):
    def beat(run):
        related = {"deployment": f"prefect.deployment.{run.deployment_id}", "tag": "prefect.tag.tuneyard"}
        emit_event(
            "prefect.flow-run.heartbeat",
            {"prefect.resource.id": f"prefect.flow-run.{run.id}"},
            related=[{"prefect.resource.role": role, "prefect.resource.id": id} for role, id in related.items()],
        )

    alive, done, dead = new_run(), new_run(), new_run()
    # The shortest that Prefect allows.
    impatient = client.create_automation(notice_silence(timedelta(seconds=10)).model_copy(update={"name": "impatient"}))
    try:
        time.sleep(2)  # the server loads a new automation in the background
        for run in (alive, done, dead):
            go_through(client, run, Pending, Running)
            beat(run)
        go_through(client, done, Completed)
        eventually(lambda: beat(alive) or client.read_flow_run(dead.id).state.is_scheduled(), 90)
    finally:
        client.delete_automation(impatient)
    assert [client.read_flow_run(run.id).state_name for run in (alive, done)] == ["Running", "Completed"]
    assert "Its heartbeat stopped." in [state.message for state in client.read_flow_run_states(dead.id)]
