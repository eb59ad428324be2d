"""The step that scores a sweep's trial on the validation rows: its model, or the checkpoint at which it paused."""

import gc
import math
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from ..errors import Diverged
from ..evaluation.grading import apply_metrics
from ..evaluation.ranking import answer_metrics_for, answers_for
from ..methods import encoding
from ..methods.loading import saved_model, starting_model
from ..models.cpu.layers import speed_up_layers
from ..models.devices import join_processes
from ..models.sharding import shard_count
from ..models.sources import fetched_here
from ..store.records import Progress, Scores
from ..store.samples import SampleRow
from ..store.trials import Divergence, TrialScores, newest_checkpoint, shared_scores, validation_file, validation_sample
from .evaluate import check_finite, score_model
from .jobs import Channel, ValidateJob


def run(job: ValidateJob, channel: Channel) -> None:
    recipe, state = job.recipe, join_processes()
    found = (_weights(job), shared_scores(job.run, job.starting_key)) if state.is_main_process else None
    (folder, step, total, key), before = broadcast_object_list([found])[0]
    rows = validation_sample(job.data, recipe.evaluate.max_rows)
    before = before or _score_start(job, rows, channel)
    # What this process held before, a trainer included, refers to itself.
    gc.collect()
    how = {"fused_kernels": recipe.compute.fused_kernels, "sharded": shard_count() > 1}
    loaded = saved_model(recipe, job.start.base, folder, **how)
    scores = _score(job, loaded, rows, channel, answers=answers_for(recipe, job.metric), before=before)
    if not state.is_main_process:
        return
    if not all(math.isfinite(value) for row in scores.rows for value in row.values.values()):
        Divergence(step=step).save_in(job.run.folder)
        raise Diverged(f"The validation scores are NaN or infinite at step {step}.")
    scores = apply_metrics(recipe, scores, rows, answer_metrics_for(recipe, job.metric), job.data.classes)
    TrialScores(**dict(scores), step=step, total_steps=total).write(validation_file(job.run, key))


def _weights(job: ValidateJob) -> tuple[Path, int, int, str]:
    """Their folder, their step, the run's steps, and the key of their scores."""
    if training := job.run.training():
        return job.run.model, training.steps, training.steps, job.final_key(training)
    checkpoint = newest_checkpoint(job.run)
    assert checkpoint
    return *checkpoint, job.paused_key


def _score_start(job: ValidateJob, rows: list[SampleRow], channel: Channel) -> Scores:
    """Some methods measure a model against the starting model."""
    gc.collect()
    sharded = shard_count() > 1
    processor = encoding(job.recipe.method).load_processor(job.data.processor, job.recipe)
    model = starting_model(job.recipe, fetched_here(job.start) if sharded else job.start, processor, sharded=sharded)
    scores = _score(job, (model, processor), rows, channel, answers="none")
    check_finite(scores.rows, "the starting model", "validation")
    if PartialState().is_main_process:
        scores.write(validation_file(job.run, job.starting_key))
    return scores


def _score(job: ValidateJob, loaded: tuple[Any, Any], rows: list[SampleRow], channel: Channel, **how: Any) -> Scores:
    def progress(done: int, total: int) -> None:
        channel.progress(Progress(label="Scoring the validation rows", done=done, total=total))

    speed_up_layers(loaded[0])
    return score_model(job.recipe, job.start, *loaded, rows, progress=progress, out_of_memory=job.out_of_memory, **how)
