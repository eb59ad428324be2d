"""One MLflow run for each of our runs, and a registered model whose versions are the releases."""

import os
import re
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from importlib.util import find_spec
from queue import SimpleQueue
from threading import Thread
from typing import Any

from ..errors import UserError
from ..recipes import Recipe
from ..recipes.base import MlflowSettings
from ..recipes.fields import flattened
from ..store.files import value_hash
from ..store.mirror import fetched
from ..store.runs import Run
from .tracker import Tracker

ALIAS = "current"
_KEY, _NEXT_STEP = "tuneyard.key", "tuneyard.next_step"
# MLflow never changes a parameter, so only the settings that stay as they are for a run's life are sent.
_PARAMETERS_LEFT_OUT = {
    *("output_dir", "evaluate", "gate", "sweep", "export", "hub", "compute"),
    *("wandb", "mlflow", "tensorboard"),
}
_SECONDS_TO_FINISH = 30
_CLIENT_DEFAULTS = {
    # MLflow's own would spend over four minutes on each call to a server that is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}


def check_mlflow(settings: MlflowSettings) -> None:
    if not settings.experiment:
        return
    if not find_spec("mlflow"):
        raise UserError('mlflow.experiment needs MLflow\'s client. In the checkout, run: pip install ".[mlflow]"')
    if not _server(settings):
        raise UserError("mlflow.experiment needs a server. Set mlflow.tracking_uri, or MLFLOW_TRACKING_URI.")


def _server(settings: MlflowSettings) -> str | None:
    return settings.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")


class MlflowLog(Tracker):
    """Steps are sent by a thread, so that a slow server does not hold training up."""

    name = "MLflow"

    def __init__(self, recipe: Recipe, run: Run) -> None:
        super().__init__()
        self._recipe, self._run = recipe, run
        self._key = value_hash(run.id, run.info().created.isoformat())
        self._points: SimpleQueue[tuple[int, dict[str, float], float] | None] = SimpleQueue()
        self._sender: Thread | None = None

    @cached_property
    def _client(self) -> Any:
        for name, value in _CLIENT_DEFAULTS.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient

        # Without a server, MLflow would make a database in the working directory.
        check_mlflow(self._recipe.mlflow)
        return MlflowClient(_server(self._recipe.mlflow))

    @cached_property
    def _theirs(self) -> Any:
        """Found by a tag on the server, so that an attempt on another machine continues it too."""
        from_name, name = self._client.get_experiment_by_name, self._recipe.mlflow.experiment
        if not from_name(name):
            _unless_it_exists(lambda: self._client.create_experiment(name))
        experiment = from_name(name).experiment_id
        if found := self._client.search_runs([experiment], f"tags.`{_KEY}` = '{self._key}'"):
            return found[0]
        run_name = f"{self._recipe.release_name}-{self._run.id}"
        return self._client.create_run(experiment, tags={_KEY: self._key}, run_name=run_name)

    def _log(self, step: int, values: dict[str, float]) -> None:
        self._points.put((step, values, time.time()))
        if self._sender is None:
            self._sender = Thread(target=self._send_points, daemon=True)
            self._sender.start()

    def _send_points(self) -> None:
        with self.harmless("could not be reached. It gets what it lacks when the recipe next runs to its end"):
            run_id, first = self._theirs.info.run_id, int(self._theirs.data.tags.get(_NEXT_STEP, 0))
            from mlflow.entities import Metric, Param, RunTag

            settings = flattened(self._recipe.model_dump(exclude=_PARAMETERS_LEFT_OUT))
            params = {_allowed(key): str(value) for key, value in settings.items()}
            new = [Param(key, value) for key, value in params.items() if key not in self._theirs.data.params]
            self._client.log_batch(run_id, params=new)
            is_open = True
            while is_open:
                batch = [self._points.get()]
                while len(batch) < 50 and not self._points.empty():
                    batch.append(self._points.get())
                is_open = batch[-1] is not None
                metrics = [
                    Metric(_allowed(name), value, int(when * 1000), step)
                    for step, values, when in filter(None, batch)
                    for name, value in values.items()
                    if step >= first
                ]
                if metrics:
                    self._client.log_batch(run_id, metrics, tags=[RunTag(_NEXT_STEP, str(metrics[-1].step + 1))])

    def summarise(self, values: dict[str, Any]) -> None:
        self.close()
        if self.warnings:
            return
        with self.harmless("did not take the results. It gets them when the recipe next runs"):
            run_id = self._theirs.info.run_id
            for name, value in values.items():
                send = self._client.log_metric if isinstance(value, float) else self._client.set_tag
                send(run_id, _allowed(name), value)
            if self._run.report.is_file():
                self._client.log_artifact(run_id, self._run.report)
            self._client.set_terminated(run_id)

    def close(self) -> None:
        if sender := self._sender:
            self._sender = None
            self._points.put(None)
            sender.join(_SECONDS_TO_FINISH)
            if sender.is_alive():
                self.warn("is too slow. It gets what it lacks when the recipe next runs to its end")

    def make_current(self) -> None:
        """Register the run's model, if it is not yet, and move the alias to it."""
        with self.harmless(f'could not move the alias "{ALIAS}" to {self._run.id}. The next run of the recipe does it'):
            name, run_id = self._recipe.release_name, _in_time(lambda: self._theirs).info.run_id
            _unless_it_exists(lambda: self._client.create_registered_model(name))
            versions = [one for one in self._client.search_model_versions(f"run_id = '{run_id}'") if one.name == name]
            if not versions:
                self._client.log_artifacts(run_id, fetched(self._run.model), "model")
                source, tags = f"{self._theirs.info.artifact_uri}/model", {"tuneyard.run_id": self._run.id}
                versions = [self._client.create_model_version(name, source, run_id, tags)]
                self._client.set_terminated(run_id)
            self._client.set_registered_model_alias(name, ALIAS, versions[0].version)


def _in_time(call: Callable[[], Any]) -> Any:
    """The caller holds the release line's lock, which a silent server must not keep from a rollback for minutes."""
    outcome: Future[Any] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    Thread(target=attempt, daemon=True).start()
    return outcome.result(_SECONDS_TO_FINISH)


def _unless_it_exists(create: Callable[[], Any]) -> None:
    from mlflow import MlflowException

    try:
        create()
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


def _allowed(name: str) -> str:
    """MLflow's rule for the names of metrics and parameters."""
    return re.sub(r"[^\w./ -]", "_", name)[:250]
