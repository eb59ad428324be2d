"""Applies the metrics to a comparison's answers, and writes its result and report."""

import logging
import re
from collections.abc import Iterator, Sequence

import numpy as np
from prefect.artifacts import create_markdown_artifact

from ..errors import TransientError
from ..evaluation.grading import for_judge, needs_own_process, with_grades
from ..evaluation.metrics import JUDGE
from ..evaluation.side_by_side import differences, leading_metric, rows_result, tokenizer_warnings
from ..launch.commands import metrics_command
from ..models.references import LocalModel
from ..recipes import Recipe
from ..reports.comparison import ScoredRows, comparison_markdown, render_comparison
from ..reports.predictions import predictions_csv
from ..store.comparisons import ComparisonFolder, EvalResult, ModelResult, RowsResult
from ..store.files import write_text
from ..store.prompt_defaults import prompt_defaults, shared_by
from ..store.records import SOURCE, Scores
from ..worker.comparison_metrics import score_answers
from ..worker.entrants import Entrant, Part
from ..worker.jobs import ComparisonMetricsJob
from .judge import apply_judge
from .runtime.jobs import run_jobs
from .runtime.server import in_background
from .runtime.task import pipeline_task

logger = logging.getLogger(__name__)


@pipeline_task
def compare_models(recipe: Recipe, entrants: Sequence[Entrant], parts: Sequence[Part]) -> EvalResult:
    scored, confidence = _scored(recipe, entrants, parts), recipe.gate.confidence
    judge = recipe.evaluate.judge
    place = ComparisonFolder.of(
        recipe,
        [[one.name, one.model.identity, one.defaults.model_dump()] for one in entrants],
        [[part.rows_key, part.prepared.slices_key, part.metrics] for part in parts],
        judge and judge.model_dump(),
    )
    models = [_model_result(entrant, scored) for entrant in entrants]
    warnings = [
        f"Set {part.set_name}: {warning}" if part.set_name else warning
        for part, rows in zip(parts, scored, strict=True)
        for warning in _warnings(recipe, entrants, part, rows, models)
    ]
    result = EvalResult(
        models=models,
        comparisons=[one for rows in scored for one in differences(rows.models, rows.set_name, confidence)],
        confidence=confidence,
        warnings=list(dict.fromkeys(warnings)),
        report=place.report,
        predictions=place.predictions,
    )
    for warning in result.warnings:
        logger.warning("%s", warning)
    write_text(place.predictions, predictions_csv({rows.set_name or "test": rows.models for rows in scored}))
    write_text(place.report, render_comparison(result, scored))
    place.save(result)
    key = re.sub(r"[^a-z0-9]+", "-", f"{recipe.release_name.lower()}-comparison").strip("-")
    markdown = comparison_markdown(result)
    in_background(lambda: create_markdown_artifact(markdown, key, "Models side by side"))
    return result


def _scored(recipe: Recipe, entrants: Sequence[Entrant], parts: Sequence[Part]) -> list[ScoredRows]:
    job = ComparisonMetricsJob(recipe=recipe, entrants=list(entrants), parts=list(parts))
    if any(needs_own_process(recipe, part.metrics) for part in parts):
        with metrics_command(recipe) as command:
            run_jobs([job], command, entrants[0].cache(recipe).log)
    else:
        score_answers(job)
    scores = [{entrant.name: _stored(recipe, entrant, part) for entrant in entrants} for part in parts]
    cells = [
        (models, name) for part, models in zip(parts, scores, strict=True) if JUDGE in part.metrics for name in models
    ]
    graded = [for_judge(models[name]) for models, name in cells]
    apply_judge(recipe, [row for rows in graded for row in rows])
    for (models, name), rows in zip(cells, graded, strict=True):
        models[name] = with_grades(models[name], rows)
    return [
        ScoredRows(part.set_name, models, leading_metric(models, part.metrics))
        for part, models in zip(parts, scores, strict=True)
    ]


def _stored(recipe: Recipe, entrant: Entrant, part: Part) -> Scores:
    if (scores := entrant.stored(recipe, part, with_metrics=True)) is None:
        raise TransientError(f"The scores of {entrant.name} were deleted as they were made.")
    return scores


def _model_result(entrant: Entrant, scored: Sequence[ScoredRows]) -> ModelResult:
    trained = np.concatenate([np.empty(0, np.uint64), *(entrant.run.trained_groups() if entrant.run else ())])
    sets, test = {}, RowsResult(rows=0, metrics={})
    for rows in scored:
        scores = rows.models[entrant.name]
        groups = np.array([int(row.group, 16) for row in scores.rows if row.group], np.uint64)
        own = rows_result(scores, int(np.isin(groups, trained).sum()))
        if rows.set_name is None:
            test = own
        else:
            sets[rows.set_name] = own
    return ModelResult(model=entrant.name, run_id=entrant.run and entrant.run.id, sets=sets, **dict(test))


def _warnings(
    recipe: Recipe, entrants: Sequence[Entrant], part: Part, scored: ScoredRows, results: Sequence[ModelResult]
) -> Iterator[str]:
    asked, total = len(part.prepared.held_out(recipe.evaluate.max_rows)), part.prepared.summary.rows.test
    yield from part.warnings
    if asked < total:
        yield f"A fixed sample of {asked:,} of the {total:,} rows is scored. Raise evaluate.max_rows for more."
    for entrant, result in zip(entrants, results, strict=True):
        name, scores = entrant.name, scored.models[entrant.name]
        own = result.sets[part.set_name] if part.set_name else result
        yield from (f"{name}: {warning}" for warning in scores.warnings)
        if own.rows < asked:
            yield _missing_rows(entrant, part, own.rows, asked)
        if scores.truncated:
            fix = ", or set data.long_text=split for plain text" if recipe.splits_text else ""
            yield (
                f"{name} is scored on only a part of {scores.truncated:,} of these {own.rows:,} rows, which are too "
                f"long. Raise data.max_length if the model takes more{fix}."
            )
        if own.trained_rows:
            yield f"{name} was trained on {own.trained_rows:,} of these {own.rows:,} prompts, which flatters it."
        if entrant.run and ("group" in entrant.run.recipe().data.columns) != part.grouped_by_column:
            yield f"{name} was split by other groups than these rows have, so it may have been trained on some of them."
        system = prompt_defaults(entrant.run).system if entrant.run and part.set_name is None else None
        rows, main = entrant.rows(recipe, part) if system else [], recipe.data.source_names[recipe.data.main_source]
        # The other sources of a mixture are meant to have system turns of their own.
        rows = [row for row in rows if not recipe.data.is_mixture or row.slices.get(SOURCE, main) == main]
        if rows and shared_by(row.content for row in rows).system != system:
            yield f"{name} was trained under a system turn that not all of these rows have."
    yield from tokenizer_warnings(scored.models)


def _missing_rows(entrant: Entrant, part: Part, scored: int, asked: int) -> str:
    if isinstance(entrant.model, LocalModel):
        why = "the others are too long for it, or of a kind that it cannot take"
    elif part.metrics:
        why = "it only chats, and the others are no dialogues"
    else:
        lacks = "cannot take an lm-eval task" if part.task else "gives no loss"
        return f"{entrant.name} is not scored on these rows: it only chats, and {lacks}."
    return (
        f"{entrant.name} is scored on {scored:,} of {asked:,} rows: {why}. "
        "Gains are measured on the rows that both models have."
    )
