"""Trains a run, unless it is trained."""

import logging
import shutil
from datetime import datetime
from threading import Event

import yaml

from ..errors import TooLittleDisk
from ..evaluation.plan import ScoringPlan
from ..launch.commands import training_command
from ..launch.topology import topology_of
from ..recipes import Recipe
from ..recipes.fields import flattened
from ..recipes.loading import dump_recipe
from ..store.checkpoints import all_checkpoints
from ..store.identity import open_run, record_inputs
from ..store.locations import local_path
from ..store.mirror import stored_files
from ..store.prepared import PreparedData, PreparedSet
from ..store.records import Record, StartingModel, Training
from ..store.runs import Lineage, Run
from ..store.trials import TrialOutcome
from ..worker.jobs import EvaluateJob, Job, TrainJob
from .runtime.jobs import run_jobs
from .runtime.task import cached, pipeline_task

logger = logging.getLogger(__name__)


class Trained(Record):
    training: Training
    cached: bool


def find_or_start_run(
    recipe: Recipe, start: StartingModel, data: PreparedData, fresh: bool, lineage: Lineage | None
) -> Run:
    run = open_run(recipe, start, data, fresh, lineage)
    if not run.log.exists() and not fresh:
        _say_what_is_not_resumed(run)
    return run


def _say_what_is_not_resumed(run: Run) -> None:
    last = next((other for other in reversed(run.release_line.runs()) if other != run), None)
    if last is None or last.training() or TrialOutcome.stored_in(last.folder):
        return
    if all_checkpoints(last.checkpoints) or stored_files(last.checkpoints):
        ours, theirs = (flattened(own.info().identity) for own in (run, last))
        names = {"commits.base": "model.name", "commits.adapter": "model.adapter"}
        keys = [names.get(key, key) for key in sorted(ours | theirs) if ours.get(key) != theirs.get(key)]
        logger.warning("Run %s is unfinished, and is not resumed: it differs in %s.", last.id, ", ".join(keys))


@pipeline_task
def train(
    recipe: Recipe, run: Run, start: StartingModel, data: PreparedData, plan: ScoringPlan, sets: dict[str, PreparedSet]
) -> Trained:
    record_inputs(run, recipe, start, data)
    if training := run.training():
        logger.info("Run %s is already trained.", run.id)
        run.drop_pruned_checkpoints(recipe.train.save_total_limit)
        return cached(Trained(training=training, cached=True))
    run.fetch_checkpoints()
    logger.info("Run %s, with these settings beside the defaults:\n%s", run.id, _one_line_a_section(recipe))
    scoring = EvaluateJob(recipe=recipe, run=run, start=start, data=data, plan=plan, sets=sets) if plan.roles else None
    run_training(TrainJob(recipe=recipe, run=run, start=start, data=data), scoring)
    return Trained(training=run.finished_training(), cached=False)


def run_training(job: TrainJob, scoring: Job | None, stop: Event | None = None) -> None:
    """The caller holds the run's lock, and has fetched its checkpoints. `scoring` may be left undone."""
    recipe, run = job.recipe, job.run
    _check_disk(recipe, run, job.start)
    with run.log.open("a", encoding="utf-8") as log:
        log.write(f"# {datetime.now():%Y-%m-%d %H:%M:%S} Run {run.id}, with this recipe:\n{dump_recipe(recipe)}\n")
    topology = topology_of(recipe)
    # The processes that train have the libraries and the GPUs, and a sharded model may need all of them.
    later = [scoring] if scoring and (topology.sharded or topology.machines == 1) else []
    with training_command(recipe) as command:
        run_jobs([job, *later], command, run.log, stop)


def _check_disk(recipe: Recipe, run: Run, start: StartingModel) -> None:
    # Full training stores float32 weights and two moments, from files that are mostly in 16 bits.
    checkpoint = start.weight_bytes * (0.03 if recipe.lora.enabled else 6)
    # Those that are kept, the best, the one being written, and the model.
    needed = checkpoint * (recipe.train.save_total_limit + 2.33) + 2**26
    free = shutil.disk_usage(run.folder).free
    free += sum(file.stat().st_size for file in run.checkpoints.rglob("*") if file.is_file())
    if free < needed:
        raise TooLittleDisk(
            f"output_dir: checkpoints will take about {needed / 1e9:.1f} GB, and {local_path(recipe.output_dir)} has "
            f"{free / 1e9:.1f} GB free. Free some space, or lower train.save_total_limit."
        )


def _one_line_a_section(recipe: Recipe) -> str:
    lines = []
    for key, value in recipe.model_dump(exclude_defaults=True).items():
        if isinstance(value, dict):
            value = {name: _clipped(item) for name, item in value.items()}
        if value == {}:
            continue
        line = yaml.safe_dump({key: value}, default_flow_style=True, sort_keys=False, width=10**6, allow_unicode=True)
        lines.append(f"  {line.strip()[1:-1]}")
    return "\n".join(lines)


def _clipped(value: object) -> object:
    return f"{value[:100]}…" if isinstance(value, str) and len(value) > 200 else value
