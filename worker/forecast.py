"""What a recipe would take to train, worked out without loading any weights."""

import warnings
from itertools import islice
from typing import Any

from pydantic import Field

from ..methods import encoding, load_method
from ..methods.loading import base_model
from ..models.adapters import count_parameters
from ..models.footprint import footprint
from ..models.hardware import Hardware
from ..models.loading import META
from ..models.memory import plan_memory, remedies, shortage, with_strategy
from ..models.micro_batches import BatchItem, cut, cut_packed, unshared_tokens
from ..models.sharing.forward import config_obstacle
from ..models.sharing.trie import count_nodes
from ..models.sources import has_large_model
from ..recipes import Recipe
from ..store.prepared import PreparedData
from ..store.records import Record, StartingModel
from ..training.arguments import check_settings
from ..training.order import StepLoader, total_steps

_STEPS_SAMPLED = 50
_LOW_EFFICIENCY = 0.6


class Forecast(Record):
    steps: int
    trainable_parameters: int
    total_parameters: int
    device: str
    processes: int  # over all machines
    strategy: str  # ddp or fsdp
    micro_batch_tokens: int
    activation_checkpointing: bool
    peak_memory_bytes: int  # an estimate, for one process
    available_memory_bytes: int
    shared_fraction: float  # the share of tokens that prefix sharing saves
    parallel_efficiency: (
        float  # one process's tokens, over those that all could compute while they wait for the busiest
    )
    train_seconds: float | None = None  # predicted from a trial, where one was made
    step_tokens: list[int] = Field(exclude=True)  # those computed in each of the first steps
    shortage: str | None = Field(exclude=True)  # why a run would be refused
    warnings: list[str] = Field(exclude=True)


def model_without_weights(recipe: Recipe, start: StartingModel, processor: Any) -> Any:
    with META, warnings.catch_warnings(action="ignore"):
        model = base_model(recipe, start.base.path, processor, device=META)
        return load_method(recipe.method).make_trainable(model, recipe, [])


def forecast(recipe: Recipe, start: StartingModel, data: PreparedData, hardware: Hardware, sharded: bool) -> Forecast:
    """`sharded` is whether FSDP is asked for."""
    check_settings(recipe)
    method = load_method(recipe.method)
    processor = encoding(recipe.method).load_processor(data.processor, recipe)
    model, beside = model_without_weights(recipe, start, processor), method.frozen_models(recipe, start, processor)
    # As in a run, which asks only of a large model whether it fits.
    hardware = (
        with_strategy(model, recipe, hardware, sharded, beside) if sharded or has_large_model(start) else hardware
    )
    cost, longest = footprint(model, recipe, hardware, beside), data.summary.lengths["max"]
    plan = plan_memory(cost, recipe, longest, hardware)
    shares = method.shares_prefixes and recipe.compute.share_prefixes is not False
    shares = shares and config_obstacle(model.config.get_text_config()) is None
    packs, budget = method.packs_rows(model), plan.micro_batch_tokens

    def computed(items: list[BatchItem], ranks: int) -> list[int]:
        """The tokens of each micro-batch."""
        batches = cut_packed(items, budget, ranks) if packs else cut(items, budget, lambda length: shares, ranks)
        return [
            count_nodes([row for item in batch for row in item.sequences]) if shares else unshared_tokens(batch, packs)
            for batch in batches
        ]

    count, ranks = total_steps(recipe.train, data.summary.rows.train), hardware.processes
    tokens, largest, steps, waited = 0, longest, [], 0
    for step in islice(StepLoader(data.split("train"), recipe), min(_STEPS_SAMPLED, count)):
        items = [item for record in step for item in method.trainer.items_of(record)]
        tokens += sum(len(sequence) for item in items for sequence in item.sequences)
        alone = computed(items, 1)
        sizes = computed(items, ranks) if ranks > 1 else alone
        largest = max(largest, *sizes)
        steps.append(sum(alone))
        waited += ranks * sum(max(sizes[first : first + ranks]) for first in range(0, len(sizes), ranks))
    peak, efficiency = cost.peak(largest, plan.activation_checkpointing), min(1.0, sum(steps) / waited)
    found = []
    if problem := shortage(cost, recipe, longest, hardware):
        found.append(problem)
    elif peak > hardware.memory:
        found.append(f"It is unlikely to fit. {remedies(cost, recipe, longest, hardware)}")
    if recipe.model.quantization != "none" and cost.mostly_experts:
        found.append("model.quantization saves little here: most of the weights are experts, which it does not pack.")
    if efficiency < _LOW_EFFICIENCY:
        found.append(
            f"train.batch_size is {recipe.train.batch_size}, which is too small for {ranks} devices: they would do the "
            f"work of {efficiency * ranks:.1f}, since each computes the shared prefixes again or waits for rows. "
            + ("Raise it." if hardware.sharded else "Raise it, or lower compute.processes.")
        )
    trainable, total = count_parameters(model)
    return Forecast(
        steps=count,
        trainable_parameters=trainable.total(),
        total_parameters=total.total(),
        device=hardware.kind,
        processes=ranks,
        strategy="fsdp" if hardware.sharded else "ddp",
        micro_batch_tokens=plan.micro_batch_tokens,
        activation_checkpointing=plan.activation_checkpointing,
        peak_memory_bytes=peak,
        available_memory_bytes=hardware.memory,
        shared_fraction=max(0.0, 1 - sum(steps) / tokens),
        parallel_efficiency=efficiency,
        step_tokens=steps,
        shortage=problem,
        warnings=found,
    )
