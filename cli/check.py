"""`tuneyard check`: what a recipe would train on and what it would take, before a GPU is paid for."""

import os
from argparse import Namespace
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from ..data.files.snapshots import snapshot
from ..data.inputs import data_files, steady_inputs
from ..data.release_feed import as_warning, changes_since_current
from ..data.sets import SetSource, beside_training, set_warnings
from ..errors import UserError
from ..evaluation.judge import wants_judge
from ..evaluation.metrics import check_metric_names, load_metrics, named_metrics
from ..evaluation.ranking import ranking_metric, require_one_scale
from ..launch.converters import check_architecture, check_programs
from ..launch.topology import topology_of
from ..methods import row_format
from ..recipes import Recipe, load_recipe
from ..recipes.search_space import search_space
from ..recipes.secrets import sealed, step_env, warn_of_unset_variables
from ..reports.wording import duration, source_shares, truncation
from ..store.cache import cache_folder
from ..store.disk import naming_a_full_disk
from ..store.locations import local_path
from ..store.prepared import PreparedData, PreparedSet
from ..store.records import FEWEST_GROUPS, RowText
from ..store.runs import ReleaseLine
from ..worker.jobs import PrepareJob, SetsJob, SilentChannel
from ..worker.scorable_sets import require_scorable
from .terminal import log_plainly, print_json, printable, quiet_libraries

if TYPE_CHECKING:
    from ..models.hardware import Hardware
    from ..worker.forecast import Forecast

_SHOWN_CHARACTERS = 600


def command(arguments: Namespace) -> None:
    log_plainly()
    quiet_libraries()
    recipe = sealed(load_recipe(arguments.recipe, arguments.overrides))
    if arguments.gpu is not None and arguments.time:
        raise UserError("--time takes real steps on this machine, so it cannot be used with --gpu. Leave one out.")
    check_metric_names(recipe)
    if recipe.sweep.space or recipe.sweep.metric:
        require_one_scale(recipe, search_space(recipe), ranking_metric(recipe))
    warn_of_unset_variables(recipe)
    os.environ.update(step_env(recipe))
    ReleaseLine.of(recipe).require_safe_storage()
    ReleaseLine.of(recipe).pulled()
    files = data_files(recipe)
    load_metrics(named_metrics(recipe))
    if wants_judge(recipe):
        from ..tasks.judge import check_judge

        check_judge(recipe, weights=False)
    from ..models.sources import fill_defaults, resolve_start

    hardware, sharded, elsewhere = _hardware(recipe, arguments.gpu)
    start = resolve_start(recipe, weights=False)
    recipe = fill_defaults(recipe, start)
    if recipe.export.format:
        check_programs(recipe)
        check_architecture(start.base)
    from ..methods import encoding, load_method
    from ..worker import prepare

    with (
        naming_a_full_disk(local_path(recipe.output_dir)),
        steady_inputs(recipe, start, files, row_format(recipe.method)) as (copies, key),
    ):
        data = prepare.run(PrepareJob(recipe=recipe, start=start, files=copies, inputs_key=key), SilentChannel())
        sets = _sets(recipe, data)
    from ..worker.forecast import forecast

    plan = forecast(recipe, start, data, hardware, sharded)
    if arguments.time:
        from ..worker.trial import predict_seconds

        if plan.shortage:
            raise UserError(plan.shortage)
        start = resolve_start(recipe)
        plan.train_seconds = round(predict_seconds(recipe, start, data, plan, SilentChannel()), 1)
    method = encoding(recipe.method)
    processor = method.load_processor(data.processor, recipe)
    encoder, trial = method.encoder(recipe, processor), load_method(recipe.method).try_settings(recipe, data, processor)
    samples = {title: encoder.show(record) for title, record in _sample_records(recipe, data, arguments.show)}
    changes = changes_since_current(recipe, data)
    warnings = [*data.summary.warnings, *_too_few_test_rows(recipe, data)]
    warnings += [warning for one in sets.values() for warning in set_warnings(one, recipe)]
    warnings += [as_warning(change, recipe) for change in changes]
    warnings += [*elsewhere, *plan.warnings, *trial.warnings]
    if arguments.json:
        more = {
            "warnings": warnings,
            "samples": [sample.model_dump() for sample in samples.values()],
            "sets": {
                name: {"rows": one.summary.rows.test, "trained_rows": one.trained_rows} for name, one in sets.items()
            },
            "feed": [change.model_dump() for change in changes],
        }
        print_json(data.summary.model_dump() | plan.model_dump() | trial.fields | more, indent=2)
    else:
        _print(data, sets, plan, samples, trial.facts, warnings)


def _too_few_test_rows(recipe: Recipe, data: PreparedData) -> list[str]:
    """The gate counts the rows of one group, such as the windows of a document, as one."""
    rows = data.held_out(recipe.evaluate.max_rows)
    if (distinct := len({row["group"] for row in rows})) >= FEWEST_GROUPS:
        return []
    if len(rows) < data.summary.rows.test:
        fix = "Raise evaluate.max_rows"
    else:
        fix = "Add rows to data.test" if recipe.data.test else "Raise data.test_fraction, or add data.test"
    grouped = " Rows of one group, such as one prompt or document, count once." if distinct < len(rows) else ""
    return [
        f"The gate needs {FEWEST_GROUPS} distinct test rows to compare two models, and it would have {distinct}."
        f"{grouped} So a first model is not compared with the starting model, and a later one waits for "
        f"`tuneyard promote`. {fix}."
    ]


def _sample_records(recipe: Recipe, data: PreparedData, count: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """The first rows, and one of each further source of a mixture, since each is read in its own way."""
    for number, record in enumerate(data.first_records(count), 1):
        yield f"Kept row {number}", record
    sources = data.summary.sources if count and recipe.data.is_mixture else []
    for start, source in zip(accumulate(source.rows for source in sources), sources[1:], strict=False):
        if source.rows:
            yield f"A training row of {source.name}", data.split("train")[start]


def _hardware(recipe: Recipe, gpu: str | None) -> tuple["Hardware", bool, list[str]]:
    """What to plan for, whether FSDP is asked for, and why this machine could not start the recipe."""
    from ..models.hardware import Hardware

    try:
        topology = topology_of(recipe)
        processes, machines, sharded = (
            topology.planned_processes,
            topology.machines,
            topology.sharded,
        )
        problems = []
    except UserError as error:
        # A recipe is often checked on a smaller machine than the one that trains.
        processes, machines, sharded, problems = 1, 1, recipe.compute.strategy == "fsdp", [str(error)]
    if gpu is not None:
        return Hardware.named(gpu, recipe), sharded, []
    return Hardware.of_this_machine(recipe, processes, machines), sharded, problems


def _sets(recipe: Recipe, data: PreparedData) -> dict[str, PreparedSet]:
    from ..worker import sets

    sources = [SetSource.of(recipe, name, row_format(recipe.method)) for name in recipe.evaluate.sets]
    with snapshot({source.name: source.files(None) for source in sources}, cache_folder(recipe)) as files:
        keys = {source.name: source.key(files[source.name], data.processor) for source in sources}
        prepared = sets.run(SetsJob(recipe=recipe, processor=data.processor, files=files, keys=keys), SilentChannel())
    for one in prepared.values():
        require_scorable(one, data, recipe)
    return {name: beside_training(one, data) for name, one in prepared.items()}


def _print(
    data: PreparedData,
    sets: dict[str, PreparedSet],
    plan: "Forecast",
    samples: dict[str, RowText],
    more_facts: dict[str, str],
    warnings: list[str],
) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for title, sample in samples.items():
        how = "; what carries loss is in [[double brackets]]" if sample.trained else ", as the model gets it"
        console.print(printable(f"{title}{how}:"), style="bold")
        console.print(_marked(sample), end="\n\n")
    summary, rows = data.summary, data.summary.rows
    adds_up = rows.train + rows.validation + rows.test == summary.rows_kept
    multiplied = "" if adds_up else " (each window or repeat of a row counts)"
    checkpointing = ", with activation checkpointing" if plan.activation_checkpointing else ""
    facts = {
        "Rows": f"{summary.rows_kept:,} kept of {summary.rows_read:,}: {rows.train:,} training, "
        f"{rows.validation:,} validation, {rows.test:,} test{multiplied}",
        "Dropped": ", ".join(f"{count:,} ({reason})" for reason, count in summary.dropped.items()) or "none",
        "Truncated": truncation(summary),
        "Lengths": ", ".join(f"{name} {length:,}" for name, length in summary.lengths.items()) + " tokens",
        "Tokens": f"{summary.tokens:,} an epoch, {summary.trained_tokens:,} with loss; "
        f"prefix sharing saves {plan.shared_fraction:.0%}",
        "Steps": f"{plan.steps:,}, in micro-batches of up to {plan.micro_batch_tokens:,} tokens{checkpointing}",
        "Parameters": f"{plan.trainable_parameters:,} trainable of {plan.total_parameters:,}",
        "Memory": f"about {plan.peak_memory_bytes / 1e9:.1f} GB of {plan.available_memory_bytes / 1e9:.1f} GB "
        f"({plan.device})",
    }
    if plan.processes > 1:
        facts["Memory"] += " for each process"
        facts["Processes"] = f"{plan.processes}, with {plan.strategy.upper()}, {plan.parallel_efficiency:.0%} efficient"
    if data.classes:
        facts["Classes"] = f"{len(data.classes.counts):,}"
    if sets:
        facts["Sets"] = ", ".join(f"{name} ({one.summary.rows.test:,} rows)" for name, one in sets.items())
    if plan.train_seconds is not None:
        facts["Time"] = (
            f"about {duration(plan.train_seconds)} of steps on one device, without start-up, validation and scoring"
        )
    if data.listed_rows:
        facts["Listed in"] = str(data.files.dropped_rows)
    sources = [("Source", f"{name}: {share}") for name, share in source_shares(summary).items()]
    for name, fact in [*(facts | more_facts).items(), *sources]:
        console.print(Text.assemble((f"{name:<12}", "bold"), printable(fact)))
    for warning in warnings:
        console.print(f"Warning: {printable(warning)}", style="yellow")


def _marked(sample: RowText) -> Text:
    """Spans are sought from the end, since an answer's text may also stand in the prompt."""
    parts, rest = [], sample.text
    for span in reversed(sample.trained):
        before, found, after = rest.rpartition(span)
        if found:
            parts += [Text(_clipped(after)), Text(f"[[{_clipped(span)}]]", style="green")]
            rest = before
    return Text().join([Text(_clipped(rest)), *reversed(parts)])


def _clipped(text: str) -> str:
    text = "".join(letter if letter.isprintable() or letter in "\n\t" else repr(letter)[1:-1] for letter in text)
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}"
