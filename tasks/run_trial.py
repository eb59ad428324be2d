"""Trains a sweep's trial up to a share of its steps, and scores it on the validation rows."""

import logging
from threading import Event

from ..errors import Diverged, Overtaken, TransientError, TuneyardError, UserError
from ..evaluation.grading import for_judge, with_grades
from ..evaluation.metrics import JUDGE
from ..evaluation.ranking import answer_metrics_for
from ..launch.commands import scoring_command
from ..recipes import Recipe
from ..store.checkpoints import finish_last_save
from ..store.files import value_hash
from ..store.identity import judge_identity, record_inputs
from ..store.mirror import fetched
from ..store.prepared import PreparedData
from ..store.records import Record, StartingModel
from ..store.runs import Run
from ..store.trials import Divergence, TrialScores, newest_checkpoint, step_after, validation_file
from ..worker.jobs import Failure, TrainJob, ValidateJob
from .judge import apply_judge
from .runtime.jobs import run_jobs
from .runtime.task import cached, pipeline_task
from .train import run_training

logger = logging.getLogger(__name__)


class Stage(Record):
    """How a trial stands after a share of its steps. With no result, its run had already gone further."""

    scores: TrialScores | None = None
    divergence: Divergence | None = None
    failure: Failure | None = None  # it is not stored, so the same command tries again
    trained: bool = False  # it took steps this time


@pipeline_task
def run_trial(
    recipe: Recipe, run: Run, start: StartingModel, data: PreparedData, metric: str, share: float, stop: Event
) -> Stage:
    job = ValidateJob(recipe=recipe, run=run, start=start, data=data, metric=metric, share=share)
    try:
        with run.locked():
            if stage := _stored(job):
                return cached(_graded(job, stage))
            return _graded(job, _advance(job, stop))
    except Overtaken as error:
        raise TransientError(str(error)) from None


def _key(job: ValidateJob) -> str | None:
    if job.share < 1:
        return job.paused_key
    return job.final_key(training) if (training := job.run.training()) else None


def _stored(job: ValidateJob) -> Stage | None:
    """Scores come first. A sweep that resumes must see what it saw before, whatever became of the run since."""
    if (key := _key(job)) and (scores := TrialScores.read_if_present(validation_file(job.run, key))):
        return Stage(scores=scores)
    if divergence := Divergence.stored_in(job.run.folder):
        return Stage(divergence=divergence)
    return Stage() if job.share < 1 and job.run.training() else None


def _advance(job: ValidateJob, stop: Event) -> Stage:
    recipe, run, trained = job.recipe, job.run, False
    run.clear_up()
    try:
        if run.training() is None:
            record_inputs(run, recipe, job.start, job.data)
            run.fetch_checkpoints()
            finish_last_save(run.checkpoints, recipe.train.save_total_limit)
            _, step, total = newest_checkpoint(run) or (None, 0, 1)
            if job.share < 1 and step > step_after(job.share, total):
                return Stage()
            if trained := job.share == 1 or step < step_after(job.share, total):
                pause_after = job.share if job.share < 1 else None
                logger.info("Training run %s up to %d%% of its steps.", run.id, 100 * job.share)
                training = TrainJob(recipe=recipe, run=run, start=job.start, data=job.data, pause_after=pause_after)
                run_training(training, job, stop)
        if (stage := _stored(job)) is None:
            fetched(run.model)
            with scoring_command(recipe) as command:
                run_jobs([job], command, run.log, stop)
            stage = _stored(job)
    except Diverged:
        # Another rank may have ended the job before the first had said at which step.
        divergence = Divergence.stored_in(run.folder) or Divergence()
        divergence.save_in(run.folder)
        stage = Stage(divergence=divergence)
    except TuneyardError as error:
        # Each special kind, such as a full disk or a lost worker, says nothing about the trial's settings.
        if type(error) not in (TuneyardError, UserError):
            raise
        stage = Stage(failure=Failure(kind=type(error).__name__, message=str(error)))
    if stage is None:
        raise TransientError(f"The validation scores of run {run.id} were deleted as they were made.")
    return stage.model_copy(update={"trained": trained})


def _graded(job: ValidateJob, stage: Stage) -> Stage:
    if (scores := stage.scores) is None:
        return stage
    if JUDGE in answer_metrics_for(job.recipe, job.metric):
        file = validation_file(job.run, value_hash(_key(job), judge_identity(job.recipe)))
        if (graded := TrialScores.read_if_present(file)) is None:
            apply_judge(job.recipe, rows := for_judge(scores))
            graded = TrialScores.model_validate(with_grades(scores, rows))
            graded.write(file)
        scores = graded
    if job.metric not in scores.metrics:
        raise UserError(f"sweep.metric: {job.metric} has no value on the validation rows. Choose another metric.")
    return stage.model_copy(update={"scores": scores})
