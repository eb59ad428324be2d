"""Runs the pipeline's heavy steps in the test's own process, without Prefect."""

import subprocess
import sys
from dataclasses import dataclass, field
from uuid import uuid4

from tuneyard.data.inputs import data_files, inputs_key
from tuneyard.evaluation.plan import RowsPlan, ScoringPlan
from tuneyard.methods import row_format
from tuneyard.models.sources import fill_defaults, resolve_start
from tuneyard.recipes import Recipe
from tuneyard.store.files import value_hash
from tuneyard.store.identity import open_run
from tuneyard.store.prepared import PreparedData
from tuneyard.store.records import StartingModel
from tuneyard.store.runs import Run
from tuneyard.worker.jobs import EvaluateJob, PrepareJob, TrainJob


@dataclass
class Channel:
    """Asks training to save and stop once it has taken `stop_after` steps."""

    stop_after: int | None = None
    seen: list = field(default_factory=list)

    def progress(self, progress):
        self.seen.append(progress)

    def stop_requested(self):
        return self.stop_after is not None and self.seen[-1].done + 1 >= self.stop_after


@dataclass
class Prepared:
    """A recipe whose data is prepared and whose run folder exists."""

    recipe: Recipe
    start: StartingModel
    data: PreparedData
    run: Run

    def job(self, kind=TrainJob, **fields):
        return kind(recipe=self.recipe, start=self.start, data=self.data, run=self.run, **fields)

    def scoring_job(self):
        """Under keys of its own, so that no stored scores stand in."""
        key, metrics = value_hash(uuid4().hex), self.recipe.evaluate.metrics
        part = RowsPlan(metrics=metrics, answers="all" if metrics else "sample", rows_key=key, metrics_key=key)
        return self.job(EvaluateJob, plan=ScoringPlan(parts=[part], starting_model_key=key))

    def trainer(self):
        from tuneyard.methods import load_method
        from tuneyard.worker.train import training_setup

        return load_method(self.recipe.method).trainer(training_setup(self.job(), Channel()))

    def train(self, stop_after=None):
        from tuneyard.worker import train

        train.run(self.job(), Channel(stop_after))
        return self.run.finished_training()

    def evaluate(self):
        """The scores before and after."""
        from tuneyard.worker import evaluate, metrics

        evaluate.run(job := self.scoring_job(), Channel())
        metrics.score_answers(job)
        return [self.run.scores(job.key(job.plan.test.scores_key, role)) for role in job.plan.roles]

    def train_in_subprocess(self):
        """As the flow starts it, on `compute.processes` processes."""
        from tuneyard.launch.commands import training_command
        from tuneyard.launch.launcher import launch

        with training_command(self.recipe) as command:
            launch([self.job()], command, self.run.log, {}, lambda progress: None)
        return self.run.finished_training()

    def weights(self):
        return weights_in(self.run.model)


def prepare(recipe, fresh=False):
    from tuneyard.worker import prepare as step

    files, start = data_files(recipe), resolve_start(recipe)
    recipe = fill_defaults(recipe, start)
    key = inputs_key(recipe, start, files, row_format(recipe.method))
    data = step.run(PrepareJob(recipe=recipe, start=start, files=files, inputs_key=key), Channel())
    return Prepared(recipe, start, data, open_run(recipe, start, data, fresh))


def weights_in(folder):
    from safetensors.torch import load_file

    files = list(folder.glob("adapter_model.safetensors")) or folder.glob("*.safetensors")
    weights = {name: value for file in files for name, value in load_file(file).items()}
    assert weights
    return weights


def relative_error(actual, expected):
    """Between two dicts of tensors, each taken as one vector."""
    assert actual.keys() == expected.keys()
    difference = sum((actual[name].double() - expected[name].double()).square().sum() for name in expected)
    return float((difference / sum(value.double().square().sum() for value in expected.values())).sqrt())


def tuneyard_process(*arguments, **options):
    """The installed command, in a process of its own."""
    command = [sys.executable, "-c", "from tuneyard.cli.main import main; main()", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, encoding="utf-8", check=False, **options)
