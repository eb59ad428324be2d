"""Converts the trained model to the file that the recipe asks for, and checks that file."""

import logging
from contextlib import nullcontext
from functools import partial

from ..launch.commands import metrics_command, plain_command
from ..launch.gguf_export import Conversion, export_gguf
from ..recipes import Recipe
from ..store.exports import GGUFExport, GGUFFolder, checked_gguf
from ..store.files import value_hash
from ..store.prepared import PreparedData
from ..store.prompt_defaults import prompt_defaults
from ..store.records import Evaluation, StartingModel
from ..store.runs import Run
from ..worker.jobs import ExportMetricsJob, Job
from .judge import apply_judge
from .runtime.jobs import run_jobs
from .runtime.task import cached, pipeline_task

logger = logging.getLogger(__name__)


@pipeline_task
def export(recipe: Recipe, run: Run, start: StartingModel, data: PreparedData, evaluation: Evaluation) -> GGUFExport:
    quantize, defaults = recipe.export.quantize, prompt_defaults(run)
    limits = recipe.gate.model_dump(include={"metric", "tolerance", "confidence", "floors"})
    key = value_hash(run.finished_training().model_hash, evaluation.after, quantize, limits, defaults.model_dump())
    stored, is_whole = GGUFExport.stored_in(run.folder), checked_gguf(run.folder) is not None
    is_in_use = is_whole and run.release_line.registry().has_released(run.id)
    # Like its verdict, a release's file is not judged again. A refusal is: the programs may have been updated.
    if stored and is_whole and (stored.key == key or (is_in_use and stored.quantize == quantize)):
        return cached(stored)
    conversion = Conversion(
        recipe=recipe,
        start=start,
        model=run.model,
        quantize=quantize,
        log=run.export_log,
        run_job=partial(_run_job, recipe, run),
        defaults=defaults,
        data=data if data.summary.rows.test else None,
        scores=run.scores(evaluation.after),
        judge=apply_judge,
        key=key,
    )
    result = export_gguf(conversion, GGUFFolder.in_run(run.folder, quantize).folder)
    for check in result.checks:
        logger.info("%s", check.reason)
    if stored and is_in_use and result.refusal:
        logger.warning("%s The release keeps its %s file.", result.refusal, stored.quantize)
        return stored
    result.save_in(run.folder)
    return result


def _run_job(recipe: Recipe, run: Run, job: Job) -> None:
    applies_metrics = isinstance(job, ExportMetricsJob)
    with metrics_command(recipe) if applies_metrics else nullcontext(plain_command(recipe)) as command:
        run_jobs([job], command, run.export_log)
