"""The step that runs each model on the test rows and the sets. It stores losses and answers; metrics come later."""

import gc
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

from ..data.chat.template import tokenizer_of
from ..errors import BadRow, TuneyardError, UserError
from ..evaluation.plan import Role, RowsPlan
from ..evaluation.scoring import Answers, HeldOutRow, Scoring, mean_metrics, with_perplexity
from ..methods import encoding, load_method
from ..methods.loading import saved_model, starting_model
from ..models.cpu.layers import speed_up_layers
from ..models.devices import join_processes
from ..models.lockstep import lockstep
from ..models.memory import scoring_tokens
from ..models.sharding import is_sharded, shard_count
from ..models.sources import fetched_here
from ..recipes import Recipe
from ..store.files import value_hash
from ..store.prepared import PreparedSet
from ..store.records import Progress, RowScore, Scores, StartingModel
from ..store.samples import SampleRow, read_sample
from .jobs import Channel, EvaluateJob


def run(job: EvaluateJob, channel: Channel) -> None:
    state = join_processes()
    for role, parts in broadcast_object_list([job.unanswered() if state.is_main_process else None])[0].items():
        # What this process held before, a trainer included, refers to itself.
        gc.collect()
        _score_parts(job, role, parts, channel)


def _score_parts(job: EvaluateJob, role: Role, parts: list[RowsPlan], channel: Channel) -> None:
    recipe, state, sharded = job.recipe, PartialState(), shard_count() > 1
    start = fetched_here(job.start) if sharded else job.start
    if owner := job.owner(role):
        # An earlier release is loaded the way that it was trained, and asked the way that this recipe asks.
        how = {"fused_kernels": recipe.compute.fused_kernels, "sharded": sharded}
        model, processor = saved_model(owner.recipe(), owner.info().start.base, owner.model, **how)
    else:
        processor = encoding(recipe.method).load_processor(job.data.processor, recipe)
        model = starting_model(recipe, start, processor, sharded=sharded)
    speed_up_layers(model)
    for part in parts:
        prepared, label = job.rows(part), f"the {role}" + (f" on {part.set_name}" if part.set_name else "")

        def progress(done: int, total: int, label: str = label) -> None:
            channel.progress(Progress(label=f"Scoring {label}", done=done, total=total))

        if isinstance(prepared, PreparedSet) and prepared.task:
            scores = score_task_set(recipe, prepared, model, processor)
        else:
            scores = score_model(
                recipe,
                start,
                model,
                processor,
                read_sample(prepared, recipe.evaluate.max_rows),
                answers=part.answers,
                before=job.answers(part, "starting model") if owner else None,
                progress=progress,
                out_of_memory=job.out_of_memory,
            )
        check_finite(scores.rows, label)
        if state.is_main_process:
            scores.test_tokens = prepared.test_tokens
            scores.write(job.run.scores_file(job.key(part.answers_keys[0], role)))
        state.wait_for_everyone()


def score_model(
    recipe: Recipe,
    start: StartingModel,
    model: Any,
    processor: Any,
    rows: Sequence[SampleRow],
    *,
    answers: Answers = "all",
    before: Scores | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    out_of_memory: int = 0,
) -> Scores:
    """A loaded model's losses and answers, for `apply_metrics`. `before` is this result for the starting model."""
    method, state = load_method(recipe.method), PartialState()
    encoded, truncated = _encode(recipe, processor, rows)
    mine = encoded[state.process_index :: state.num_processes]
    budget = max(1, scoring_tokens(recipe) >> out_of_memory)
    earlier = {row.index: row for row in before.rows} if before else None
    # A rank without rows must still load and serve what the method loads, such as DPO's reference.
    scored = mine or (encoded[:1] if is_sharded(model) else [])
    with torch.no_grad(), lockstep(model):
        scoring = Scoring(recipe, start, model, processor, scored, encoded, budget, progress, earlier, answers)
        results = method.score(scoring) if scored else []
    results = sorted(gather_object(results if mine else []), key=lambda row: row.index)
    for row in results:
        row.group = rows[row.index].group
    metrics = mean_metrics(results)
    return Scores(
        metrics=with_perplexity(metrics) if "perplexity" in recipe.info.metrics else metrics,
        lower_is_better=list(recipe.info.lower_is_better),
        undirected=list(recipe.info.undirected),
        vocabulary=value_hash(tokenizer_of(processor).get_vocab(), method.targets(processor)),
        truncated=truncated,
        rows=results,
        warnings=method.warnings(metrics, before.metrics) if before else [],
    )


def score_task_set(recipe: Recipe, prepared: PreparedSet, model: Any, tokenizer: Any) -> Scores:
    """Every rank calls this, and the first gets the scores."""
    from ..evaluation.harness import score_task

    assert prepared.task
    rows, metric = prepared.held_out(recipe.evaluate.max_rows), recipe.evaluate.sets[prepared.name].metric
    with lockstep(model):
        if not PartialState().is_main_process:
            return Scores(metrics={})
        results, lower = score_task(prepared.task, metric, rows, model, tokenizer, recipe.seed)
    for row in results:
        row.group = f"{rows[row.index]['group']:016x}"
    return Scores(metrics=mean_metrics(results), lower_is_better=lower, rows=results)


def _encode(recipe: Recipe, processor: Any, rows: Sequence[SampleRow]) -> tuple[list[HeldOutRow], int]:
    """The rows that this model can take, and how many of them were cut to fit."""
    encoder = encoding(recipe.method).encoder(recipe, processor)
    encoded, truncated = [], 0
    for index, row in enumerate(rows):
        try:
            one = encoder.encode(row.content)
        except (BadRow, UserError):
            # Only an earlier release, with another template, can fail on a prepared row. The gate pairs the rest.
            continue
        encoded.append(HeldOutRow(index, row.content, one.record))
        truncated += bool(one.truncated)
    return encoded, truncated


def check_finite(rows: list[RowScore], label: str, split: str = "test") -> None:
    for row in rows:
        for name, value in row.values.items():
            if not math.isfinite(value):
                raise TuneyardError(
                    f"The {name} of {label} is {value} on a {split} row, so nothing is published. "
                    "Lower train.learning_rate; in float16, try model.dtype: bfloat16 or float32."
                )
