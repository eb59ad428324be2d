"""MLflow, on a real server, and TensorBoard, read back by TensorBoard."""

import csv
import errno
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from support.servers import unused_port
from support.steps import Channel, prepare
from support.worker import eventually
from tuneyard.errors import TuneyardError, UserError
from tuneyard.flows import sft_flow, sweep_flow
from tuneyard.integrations import mlflow_log
from tuneyard.integrations.tensorboard_log import TensorBoardLog
from tuneyard.integrations.tracking import check_trackers
from tuneyard.store.runs import Run
from tuneyard.worker import train

QUICK = ("train.max_steps=4", "train.batch_size=4", "evaluate.metrics=[]", "gate.tolerance=9", "gate.safeguards=false")
# What `mlflow server` starts, and with these settings. That command would first load all of it once more itself.
SERVE = """
import gc, sys, uvicorn
gc.set_threshold(200_000)
uvicorn.run("mlflow.server.fastapi_app:app", port=int(sys.argv[1]))
"""
SETTINGS = {
    "_MLFLOW_SERVER_FILE_STORE": "sqlite:///mlflow.db",
    "_MLFLOW_SERVER_REGISTRY_STORE": "sqlite:///mlflow.db",
    "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
    "_MLFLOW_SERVER_ARTIFACT_DESTINATION": "./mlartifacts",
    "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
    "_MLFLOW_SGI_NAME": "uvicorn",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


@pytest.fixture(scope="module")
def mlflow_server(tmp_path_factory):
    port, folder = unused_port(), tmp_path_factory.mktemp("mlflow")
    url, command = f"http://127.0.0.1:{port}", [sys.executable, "-c", SERVE, str(port)]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=os.environ | SETTINGS, stdout=log, stderr=subprocess.STDOUT)

    def answers():
        """The first request for an experiment makes the database."""
        assert server.poll() is None, (folder / "log").read_text()
        with suppress(httpx.ConnectError):
            return httpx.get(f"{url}/api/2.0/mlflow/experiments/get?experiment_id=0", timeout=300).raise_for_status()

    try:
        eventually(answers)
        yield url
    finally:
        server.kill()
        server.wait()


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy() | {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"})
    os.environ.pop("MLFLOW_TRACKING_URI", None)


def losses_in(run_dir):
    with (run_dir / "metrics.csv").open() as file:
        return [(int(row["step"]), pytest.approx(float(row["loss"]))) for row in csv.DictReader(file) if row["loss"]]


def test_mlflow_and_tensorboard_get_one_run_across_a_retry_and_the_alias_follows_each_release(
    mlflow_server, sft_recipe, plain_flows, tuneyard, tmp_path
):
    import mlflow
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tracked = (*QUICK, "mlflow.experiment=it's colours", f"mlflow.tracking_uri={mlflow_server}", "tensorboard=true")
    with pytest.raises(TuneyardError):
        train.run(prepare(sft_recipe(*tracked)).job(), Channel(stop_after=2))
    first = sft_flow(sft_recipe(*tracked))
    assert (first.resumed_from_step, [warning for warning in first.warnings if "MLflow" in warning]) == (2, [])

    client = mlflow.MlflowClient(mlflow_server)
    (run,) = client.search_runs([client.get_experiment_by_name("it's colours").experiment_id])
    points = client.get_metric_history(run.info.run_id, "train/loss")
    assert sorted((point.step, point.value) for point in points) == losses_in(first.run_dir)
    assert len(points) == 4
    assert (run.info.status, run.data.tags["verdict"], run.data.params["train.max_steps"]) == (
        "FINISHED",
        "passed",
        "4",
    )
    assert run.data.metrics["test/loss_after"] == first.metrics.after["loss"]
    assert {file.path for file in client.list_artifacts(run.info.run_id)} == {"model", "report.html"}

    events = EventAccumulator(str(first.run_dir / "tensorboard")).Reload()
    assert [(point.step, point.value) for point in events.Scalars("train/loss")] == losses_in(first.run_dir)
    assert events.Scalars("test/loss_after")[0].value == pytest.approx(first.metrics.after["loss"])

    def current():
        version = client.get_model_version_by_alias("colours", "current")
        return int(version.version), version.tags["tuneyard.run_id"]

    assert current() == (1, first.run_id)
    second = sft_flow(sft_recipe(*tracked, "seed=1", "gate.approval=manual"))
    assert current() == (1, first.run_id)
    assert tuneyard("promote", second.run_dir).code == 0
    assert current() == (2, second.run_id)
    assert tuneyard("rollback", first.run_dir.parent).code == 0
    assert current() == (1, first.run_id)
    assert sft_flow(sft_recipe(*tracked)).cached
    assert len(client.search_model_versions("name = 'colours'")) == 2

    os.environ["MLFLOW_TRACKING_URI"] = mlflow_server
    folder = Path(mlflow.artifacts.download_artifacts("models:/colours@current", dst_path=str(tmp_path / "fetched")))
    weights = "adapter_model.safetensors"
    assert (folder / weights).read_bytes() == (first.model_dir / weights).read_bytes()


def test_a_run_is_released_while_mlflow_is_down_and_sent_when_it_is_back(mlflow_server, sft_recipe, plain_flows):
    import mlflow

    settings = (*QUICK, "name=outage", "mlflow.experiment=outage")
    os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{unused_port()}"
    result = sft_flow(sft_recipe(*settings))
    assert result.released
    assert any(warning.startswith("MLflow could not be reached") for warning in result.warnings)

    os.environ["MLFLOW_TRACKING_URI"] = mlflow_server
    assert sft_flow(sft_recipe(*settings)).cached
    client = mlflow.MlflowClient(mlflow_server)
    points = client.get_metric_history(client.get_model_version_by_alias("outage", "current").run_id, "train/loss")
    assert sorted((point.step, point.value) for point in points) == losses_in(result.run_dir)


def test_every_trial_of_a_sweep_ends_in_mlflow_with_its_score(mlflow_server, sft_recipe, plain_flows):
    import mlflow

    tracked = ("name=swept", "mlflow.experiment=swept", f"mlflow.tracking_uri={mlflow_server}", "data.test_fraction=0")
    space = ("sweep.space.train.learning_rate=[1e-5, 1e-2, 1e30]", "sweep.prune=false", "train.max_steps=2")
    sweep = sweep_flow(sft_recipe(*QUICK, *tracked, *space))
    client = mlflow.MlflowClient(mlflow_server)
    runs = client.search_runs([client.get_experiment_by_name("swept").experiment_id])
    assert {run.data.tags["trial"]: (run.info.status, run.data.metrics.get("sweep/loss")) for run in runs} == {
        trial.status: ("FINISHED", trial.score) for trial in sweep.trials
    }
    assert len({run.data.params["train.learning_rate"] for run in runs}) == 3
    assert not [key for run in runs for key in run.data.params if key.startswith("sweep")]


def test_a_server_that_never_answers_holds_up_neither_the_steps_nor_a_release(sft_recipe, monkeypatch):
    monkeypatch.setattr(mlflow_log, "_SECONDS_TO_FINISH", 0.1)
    threads = []
    monkeypatch.setattr(mlflow_log, "Thread", lambda **how: threads.append(threading.Thread(**how)) or threads[-1])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        recipe = sft_recipe("mlflow.experiment=x", f"mlflow.tracking_uri=http://127.0.0.1:{silent.getsockname()[1]}")
        log, began = mlflow_log.MlflowLog(recipe, prepare(recipe).run), time.monotonic()
        log.log_steps([{"step": step, "loss": 1.0} for step in range(100)])
        log.close()
        log.make_current()
        assert time.monotonic() - began < 10  # a request waits 30 s
        assert "too slow" in log.warnings[0]
        assert "could not move the alias" in log.warnings[1]
    # They end with the socket. After this test, they would retry for minutes and hold up the next.
    for thread in threads:
        thread.join()


def test_a_tensorboard_log_that_cannot_be_written_does_not_hold_the_steps_up(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    log = TensorBoardLog(Run(tmp_path))
    monkeypatch.setattr("tensorboardX.record_writer.RecordWriter.write", fail)
    rows = [{"step": step, "loss": 1.0} for step in range(100)]
    (training := threading.Thread(target=log.log_steps, args=(rows,), daemon=True)).start()
    training.join(4)
    assert (training.is_alive(), log.warnings) == (False, ["TensorBoard stopped taking points (OSError)."])
    log.close()


def test_mlflow_without_a_server_is_refused_before_training(sft_recipe):
    with pytest.raises(UserError, match="MLFLOW_TRACKING_URI"):
        check_trackers(sft_recipe("mlflow.experiment=x"))
