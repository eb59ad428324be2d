"""Deployed runs, on the real worker of `tuneyard ui`: from the browser, the API and a schedule."""

import json
import logging
import re
import shutil
from datetime import UTC, datetime, timedelta
from uuid import UUID

import pytest
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter, LogFilter
from prefect.states import Cancelling, Suspended
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from support.services import service
from support.worker import eventually, finished
from tuneyard.flows import retrain_flow, sft_flow
from tuneyard.recipes import load_recipe


@pytest.fixture(scope="module")
def project(tmp_path_factory, tiny_llama):
    from support.tiny import write_colours

    return write_colours(tmp_path_factory.mktemp("project"), tiny_llama, system_prompt="You name {{ colours }}.").parent


@pytest.fixture(scope="module")
def links(prefect_server, project, warm_python, tmp_path_factory):
    with service(warm_python, "ui", project / "colours.yaml", folder=tmp_path_factory.mktemp("elsewhere")) as ui:
        yield dict(line.split() for line in ui.out.read_text().splitlines() if "/deployments/" in line)


@pytest.fixture
def colours(links, client):
    return client.read_deployment_by_name("tuneyard-sft/colours")


@pytest.fixture
def page(prefect_server, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(90_000)
        page.route(lambda url: not url.startswith(prefect_server.removesuffix("api")), lambda route: route.abort())
        yield page
        page.screenshot(path=tmp_path / "last.png")


def runs_of(client, deployment):
    return client.read_flow_runs(deployment_filter=DeploymentFilter(id={"any_": [deployment.id]}))


def logs_of(client, run):
    return [log.message for log in client.read_logs(LogFilter(flow_run_id={"any_": [run.id]}))]


def in_state(client, run_id, name):
    return eventually(lambda: (run := client.read_flow_run(run_id)).state_name == name and run, 120)


def submit(page):
    """Returns the new run's id. On a busy machine, Prefect's form has been seen to lose a click."""
    from playwright.sync_api import TimeoutError

    for attempt in Retrying(stop=stop_after_attempt(3), retry=retry_if_exception_type(TimeoutError), reraise=True):
        with attempt, page.expect_response(lambda to: "create_flow_run" in to.url and to.ok, timeout=30_000) as made:
            page.get_by_role("button", name="Submit").click()
    return UUID(made.value.json()["id"])


def test_a_run_is_changed_started_and_read_in_the_browser(page, links, colours, client, project, tmp_path):
    pages = links["tuneyard-sft/colours"].partition("/deployments/")[0] + "/v2"
    page.goto(f"{pages}/deployments/deployment/{colours.id}/run")
    batch_size = page.get_by_role("spinbutton", name="batch_size")
    assert batch_size.input_value() == "8"
    batch_size.fill("12")
    page.locator("input[name=name]").first.fill("larger-batches")
    page.screenshot(path=tmp_path / "form.png")
    run_id = submit(page)
    page.goto("about:blank")  # an open page asks the server for news, and takes a core from the run
    assert (run := finished(client, run_id)).state.is_completed(), run.state.message
    run = in_state(client, run_id, "Released")
    assert run.name == "larger-batches"
    assert sorted(run.tags) == ["colours", "released", "sft", "tuneyard"]
    assert len(logs_of(client, run)) < 40
    [result] = project.glob("runs/colours/*/result.json")
    filled_in = ["lora.variant=plain", "lora.r=16", "lora.alpha=32"]
    expected = load_recipe(project / "colours.yaml", ["train.batch_size=12", *filled_in])
    assert load_recipe(result.with_name("recipe.yaml")).model_dump() == expected.model_dump()
    assert json.loads(result.read_text())["released"]
    artifacts = client.read_artifacts(flow_run_filter=FlowRunFilter(id={"any_": [run.id]}))
    assert sorted(artifact.type for artifact in artifacts) == ["markdown", "progress", "table"]
    assert [artifact.data for artifact in artifacts if artifact.type == "progress"] == [100]

    page.goto(f"{pages}/runs/flow-run/{run.id}?tab=Artifacts")
    page.get_by_text("Released", exact=True).first.wait_for()
    page.get_by_text("colours-metrics").wait_for()
    page.screenshot(path=tmp_path / "run.png", full_page=True)
    page.get_by_text("colours-report").click()
    page.get_by_role("cell", name="exact_match").first.wait_for()


def test_a_waiting_model_is_found_in_the_run_list_and_released(
    page, links, colours, client, project, tuneyard, inline_jobs, tmp_path
):
    settings = ["name=checked", "train.max_steps=2", "evaluate.metrics=[]", "gate.approval=manual"]
    assert tuneyard("deploy", project / "colours.yaml", *settings, "--pool", colours.work_pool_name).code == 0
    waiting = sft_flow(load_recipe(project / "colours.yaml", settings))
    current = waiting.run_dir.with_name("current")
    assert not current.exists()

    run_list = links["tuneyard-sft/colours"].partition("/deployments/")[0] + "/v2/runs"
    page.goto(run_list)
    its_name = page.get_by_role("link", name=re.compile(r"^checked-\d"))
    card = its_name.locator("xpath=ancestor::div[contains(@class, 'border-l-8')]")
    card.get_by_text("Waiting", exact=True).wait_for()
    page.screenshot(path=tmp_path / "list.png")
    its_name.click()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("checked-release").click()
    page.get_by_role("link", name="Restore an earlier release").wait_for()
    page.screenshot(path=tmp_path / "links.png")
    artifact = page.url
    page.get_by_role("link", name=f"Release run {waiting.run_id}").click()
    page.get_by_role("button", name="Submit").wait_for()
    page.screenshot(path=tmp_path / "approval.png")
    submit(page)

    [approval] = runs_of(client, client.read_deployment_by_name("tuneyard-promote/checked"))
    page.goto("about:blank")
    assert (approval := finished(client, approval.id)).state.is_completed(), approval.state.message
    assert current.resolve() == waiting.model_dir
    page.goto(run_list)
    card.get_by_text("Released", exact=True).wait_for()
    page.goto(artifact)
    page.get_by_text("Released by hand").first.wait_for()
    assert page.get_by_role("link", name="Release run").count() == 0


def test_a_fresh_run_saves_when_paused_continues_when_resumed_and_is_cancelled_quietly(colours, client, project):
    overrides = ["name=long", "train.max_steps=100000", "train.early_stopping_patience=null"]
    run = client.create_flow_run_from_deployment(colours.id, parameters={"overrides": overrides, "fresh": True})
    own = FlowRunFilter(id={"any_": [run.id]})

    def once_training(times):
        eventually(lambda: len(client.read_artifacts(flow_run_filter=own)) == times)

    def stopped_steps(times):
        def look():
            steps = [step for step in client.read_task_runs(flow_run_filter=own) if step.state_name == "Stopped"]
            return len(steps) == times and sorted(steps, key=lambda step: step.created)

        return eventually(look, 120)

    once_training(1)
    client.set_flow_run_state(run.id, Suspended(timeout_seconds=300), force=True)  # as the UI's Pause does
    stopped_steps(1)
    [checkpoint] = project.glob("runs/long/*/checkpoints/checkpoint-*")
    assert client.read_flow_run(run.id).state_name == "Suspended"

    client.resume_flow_run(run.id)
    once_training(2)
    client.set_flow_run_state(run.id, Cancelling())
    assert "fresh turned off" in stopped_steps(2)[1].state.message
    in_state(client, run.id, "Cancelled")
    eventually(lambda: "Flow run was cancelled." in logs_of(client, run), 30)
    assert f"Resuming from step {checkpoint.name.partition('-')[2]}." in logs_of(client, run)
    assert len(list(project.glob("runs/long/*/checkpoints"))) == 1
    assert not [line for line in logs_of(client, run) if re.search(r"(?i)hook|crash", line)]
    loud = client.read_logs(LogFilter(flow_run_id={"any_": [run.id]}, level={"ge_": logging.ERROR}))
    assert [log.message for log in loud] == []


def test_a_bad_recipe_fails_at_once_with_the_plain_message(colours, client):
    parameters = {"recipe": {"train": {"lerning_rate": 0.1}}}
    run = finished(client, client.create_flow_run_from_deployment(colours.id, parameters=parameters).id)
    assert run.state.is_failed()
    assert re.fullmatch(r"sft-\d{8}-\d{6}", run.name)
    # Nothing else is wrong with it, since the other keys are the deployment's.
    assert run.state.message.endswith(": train.lerning_rate is not a setting. Did you mean train.learning_rate?")
    assert client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [run.id]})) == []
    assert "Traceback" not in "".join(eventually(lambda: logs_of(client, run)))


def test_a_schedule_fires_and_finds_nothing_new_to_train_on(colours, client, project, tuneyard, inline_jobs):
    settings = ["name=scheduled", "train.max_steps=2", "evaluate.metrics=[]"]
    retrain_flow(load_recipe(project / "colours.yaml", settings).model_dump())
    # A sixth field gives the second. The server looks for new schedules every five.
    soon = datetime.now(UTC) + timedelta(seconds=15)
    cron = f"{soon.minute} * * * * {soon.second}"
    outcome = tuneyard("deploy", project / "colours.yaml", *settings, "--pool", colours.work_pool_name, "--cron", cron)
    assert outcome.code == 0, outcome.err

    scheduled = client.read_deployment_by_name("tuneyard-retrain/scheduled")
    [run] = eventually(lambda: [run for run in runs_of(client, scheduled) if run.state.is_final()])
    assert (run.state.is_completed(), run.auto_scheduled) == (True, True), run.state.message
    assert re.fullmatch(r"scheduled-\d{8}-\d{6}", in_state(client, run.id, "Unchanged").name)
    assert len(list(project.glob("runs/scheduled/*/result.json"))) == 1
