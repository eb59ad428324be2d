"""The step that finds out, from a model's config alone, whether it fits this machine and whether to shard it."""

from ..errors import UserError
from ..methods import encoding, load_method
from ..models.footprint import footprint
from ..models.hardware import Hardware
from ..models.memory import shortage, with_strategy
from ..store.files import write_text
from .forecast import model_without_weights
from .jobs import Channel, Fit, FitJob

# The rows have not been read yet, so only what cannot train even on short ones is refused.
_SHORT_ROW = 64


def run(job: FitJob, channel: Channel) -> None:
    recipe = job.recipe
    try:
        processor, _ = encoding(recipe.method).build_processor(recipe, job.start, lambda: iter(()))
    except UserError:
        # A tokenizer of the user's own may be made from the rows. Any other mistake is reported when they are prepared.
        write_text(job.out, Fit(sharded=job.sharded, shortage=None).model_dump_json())
        return
    model = model_without_weights(recipe, job.start, processor)
    beside = load_method(recipe.method).frozen_models(recipe, job.start, processor)
    machine = Hardware.of_this_machine(recipe, job.processes, job.machines)
    hardware = with_strategy(model, recipe, machine, job.sharded, beside)
    cost = footprint(model, recipe, hardware, beside)
    problem = shortage(cost, recipe, _SHORT_ROW, hardware)
    fit = Fit(sharded=hardware.sharded, shortage=problem, on_gpu=hardware.kind == "cuda")
    write_text(job.out, fit.model_dump_json())
