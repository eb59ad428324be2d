"""Every view of a run tells one status. The runs are those that version 0.1.0 stored."""

import json
import shlex
import shutil
import time
from pathlib import Path

import pytest
from prefect import flow, get_client
from prefect.client.schemas.filters import ArtifactFilter
from prefect.settings import PREFECT_API_URL, temporary_settings

from support.pages import Page
from tuneyard.store.results import result_of
from tuneyard.store.runs import ReleaseLine
from tuneyard.store.status import Artifacts
from tuneyard.tasks import report as reporting
from tuneyard.tasks.runtime.server import flushed_afterwards

CURRENT, WITHDRAWN, REFUSED, WAITING = "d7bb15765b", "30dc94ccaa", "955a7e41a3", "a9cb57c521"


@pytest.fixture
def line(tmp_path):
    folder = tmp_path / "Ann's runs"
    shutil.copytree(Path(__file__).parents[1] / "stored/0.1.0-cases/verdicts/runs", folder, symlinks=True)
    return ReleaseLine(folder / "case")


def verdict_shown(line, run_id):
    return Page(line.run(run_id).report.read_text(encoding="utf-8")).words("verdict")


def statuses(line):
    return {run.id: json.loads((run.folder / "result.json").read_text()).get("status") for run in line.runs()}


def release_by_hand(line, run_id):
    registry, run = line.registry(), line.run(run_id)
    registry.release(run_id, run.finished_training().model_hash, "promoted", run.recipe().hub)
    registry.change = None
    line.save(registry)


def test_the_command_that_a_waiting_run_shows_releases_it_and_all_reports_follow(line, tuneyard, prefect_server):
    reporting.refresh_outcomes(line)
    command = shlex.join(["tuneyard", "promote", str(line.run(WAITING).folder)])
    assert command in verdict_shown(line, WAITING) and command in tuneyard("runs", line.folder).out
    assert tuneyard(*shlex.split(command)[1:]).code == 0
    expected = {CURRENT: "replaced", WITHDRAWN: "rolled back", REFUSED: "refused", WAITING: "current"}
    listed = {run["run_id"]: run["status"] for run in tuneyard("runs", line.folder, "--json").json["runs"]}
    assert statuses(line) == listed == expected
    assert verdict_shown(line, WAITING).startswith("Released by hand") and "waits" not in verdict_shown(line, WAITING)
    assert verdict_shown(line, CURRENT).startswith("Released earlier")
    assert tuneyard("rollback", line.folder).code == 0
    assert verdict_shown(line, WAITING).startswith("Rolled back")
    assert verdict_shown(line, CURRENT).startswith("Released Its loss")


def test_a_later_release_supersedes_a_waiting_run_and_only_changed_runs_are_rewritten(line):
    reporting.refresh_outcomes(line)
    files = {run.id: run.report.stat().st_ino for run in line.runs()}
    release_by_hand(line, REFUSED)
    reporting.refresh_outcomes(line)
    assert statuses(line)[WAITING] == "superseded" and verdict_shown(line, WAITING).startswith("Superseded")
    assert [run.id for run in line.runs() if run.report.stat().st_ino == files[run.id]] == [WITHDRAWN]


def test_the_list_of_runs_has_a_column_for_each_gate_metric(line, tuneyard):
    for run_id, metric in {CURRENT: "exact_match", WITHDRAWN: "loss", REFUSED: "loss", WAITING: "loss"}.items():
        result = json.loads((file := line.run(run_id).folder / "result.json").read_text())
        result["gate"]["metric"], result["metrics"]["after"] = metric, {"loss": 1876.2639374589776, "exact_match": 0.25}
        file.write_text(json.dumps(result))
    lines = tuneyard("runs", line.folder).out.splitlines()[:5]
    headings, *rows = (text.replace("test ", "").split()[-2:] for text in lines)
    assert [dict(zip(headings, row, strict=True)) for row in rows] == [{"loss": "1,876", "exact_match": "25.0%"}] * 4


def test_scoring_anything_anew_is_a_change(line):
    run = line.run(WAITING)
    reporting.refresh_outcomes(line)
    assert result_of(run, cached=True).unchanged and not result_of(run, cached=False).unchanged
    time.sleep(0.02)
    run.scores(run.evaluation().after).write(run.scores_file("of-a-new-set"))
    assert not result_of(run, cached=True).unchanged


def test_a_damaged_runs_result_follows_all_the_same(line):
    shutil.rmtree(line.run(CURRENT).model)
    release_by_hand(line, WAITING)
    reporting.refresh_outcomes(line)
    assert statuses(line)[CURRENT] == "replaced"


def test_artifacts_follow_once_there_is_a_server_and_an_unchanged_night_says_so(line, prefect_server, monkeypatch):
    run = line.run(WAITING)

    @flow
    def night(cached):
        with flushed_afterwards():
            reporting.report(run.recipe(), run, result_of(run, cached))

    def newest(key):
        with get_client(sync_client=True) as client:
            artifacts = client.read_artifacts(artifact_filter=ArtifactFilter(key={"any_": [key]}))
        return max(artifacts, key=lambda artifact: artifact.created).data

    night(cached=False)
    assert "**Waiting for promotion.**" in newest("case-report")
    loss = {"metric": "loss", "before": "7.09", "current release": "3.75", "after": "3.87", "change": "+0.120"}
    assert json.loads(newest("case-metrics"))[0] == loss
    release_by_hand(line, WAITING)
    with monkeypatch.context() as patch, temporary_settings({PREFECT_API_URL: None}):
        patch.setattr(reporting, "server_answers", lambda: pytest.fail("This would start a server."))
        reporting.refresh_outcomes(line)
    assert Artifacts.stored_in(run.folder).status == "waiting"
    night(cached=True)
    assert "**Released by hand" in newest("case-report") and "promote" not in newest("case-report")
    assert f"Nothing changed. The current release is {WAITING}." in newest("case-unchanged")
    assert len(Artifacts.stored_in(run.folder).ids) == 1
