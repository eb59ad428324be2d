"""Fetches the starting model and pins it to its content, unless it cannot be trained on this machine."""

import logging
from importlib.metadata import version

from ..data.cores import usable_memory
from ..errors import ModelTooLarge
from ..launch.commands import plain_command
from ..launch.converters import check_architecture
from ..launch.topology import Topology, topology_of
from ..models.sources import fill_defaults, has_large_model, lacks_weights, resolve_start
from ..recipes import Recipe
from ..store.cache import fit_file, fit_log
from ..store.files import value_hash
from ..store.records import StartingModel
from ..store.runs import ReleaseLine, Run
from ..store.temporary import temporary_folder
from ..worker.jobs import Fit, FitJob
from .runtime.jobs import run_jobs
from .runtime.secrets import hub_token
from .runtime.task import pipeline_task

logger = logging.getLogger(__name__)


@pipeline_task
def resolve_model(recipe: Recipe) -> tuple[Recipe, StartingModel]:
    """The recipe comes back with the defaults that depend on the model, among them the strategy."""
    start = resolve_start(recipe, hub_token(recipe), weights=False)
    if recipe.export.format:
        check_architecture(start.base)
    filled = fill_defaults(recipe, start)
    # Finding out takes a process of its own, which a small model is spared.
    if has_large_model(start) and _needs_sharding(filled, start):
        logger.info("The model does not fit one device, so it is sharded: compute.strategy is fsdp.")
        filled.compute.strategy = "fsdp"
    if lacks_weights(start):
        start = resolve_start(recipe, hub_token(recipe))
    logger.info("Model: %s at %s", recipe.model.name, start.base.commit[:12])
    return filled, start


def _needs_sharding(recipe: Recipe, start: StartingModel) -> bool:
    """Whether the model must be sharded although the recipe does not say so. Refuses one that cannot fit."""
    topology, releases = topology_of(recipe), ReleaseLine.of(recipe)
    note = fit_file(recipe, _fit_key(recipe, start, topology))
    known = Fit.read_if_present(note)
    fit = known or _check_fit(recipe, start, topology)
    if fit.shortage:
        # A run that was trained on a larger machine may only be scored, judged or published here.
        if not any(_is_trained_alike(run, recipe, start) for run in releases.runs()):
            raise ModelTooLarge(fit.shortage)
        logger.warning("%s", fit.shortage)
    # A torch that cannot use the GPUs measures the CPU, and its answer must not outlast the repair.
    if not known and fit.on_gpu == bool(topology.gpus):
        fit.write(note)
    return fit.sharded and not topology.sharded


def _is_trained_alike(run: Run, recipe: Recipe, start: StartingModel) -> bool:
    """A smaller run excuses nothing: a sweep must refuse the same trials after one has finished as before."""
    same_model = run.training() is not None and run.info().start.base.commit == start.base.commit
    return same_model and _what_takes_memory(run.recipe()) == _what_takes_memory(recipe)


def _what_takes_memory(recipe: Recipe) -> tuple[object, ...]:
    return recipe.lora.enabled and recipe.lora.r, recipe.model.quantization, recipe.train.optim


def _fit_key(recipe: Recipe, start: StartingModel, topology: Topology) -> str:
    sources = (start.base, start.tokenizer, start.adapter, *start.others.values())
    machine = (topology.gpus, topology.planned_processes, topology.machines, topology.sharded, usable_memory())
    commits = [source and source.commit for source in sources]
    return value_hash(version("tuneyard"), recipe.model_dump(mode="json"), commits, machine)


def _check_fit(recipe: Recipe, start: StartingModel, topology: Topology) -> Fit:
    with temporary_folder() as folder:
        job = FitJob(
            recipe=recipe,
            start=start,
            processes=topology.planned_processes,
            machines=topology.machines,
            sharded=topology.sharded,
            out=folder / "fit.json",
        )
        run_jobs([job], plain_command(recipe), fit_log(recipe))
        return Fit.read(job.out)
