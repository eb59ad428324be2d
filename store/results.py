"""Puts a run's result together from what its folder and the registry hold."""

from ..errors import UserError
from .exports import GGUFExport
from .records import Metrics, RunResult, Verdict
from .registry import Registry
from .runs import Run
from .status import status_of


def result_of(run: Run, cached: bool | None = None) -> RunResult:
    """`cached` is whether nothing was trained this time. Without it, that and the Hub URL stay as stored."""
    training, info, evaluation, verdict = run.finished_training(), run.info(), run.evaluation(), run.verdict()
    if verdict is None:
        raise UserError(f"Run {run.id} has not been through the gate. Run its recipe again to finish it.")
    registry, stored = run.release_line.registry(), run.result() if cached is None else None
    before, after, release = map(run.scores, (evaluation.before, evaluation.after, evaluation.release))
    warnings = [*info.data.warnings, *training.warnings, *(after.warnings if after else []), *evaluation.warnings]
    for scores in filter(None, (run.scores(keys.after) for keys in evaluation.sets.values())):
        warnings += [warning for warning in scores.warnings if warning not in warnings]
    if export := GGUFExport.stored_in(run.folder):
        warnings += export.warnings + ([export.refusal] if export.refusal and verdict.verdict != "refused" else [])
    metrics = Metrics(before=before.metrics if before else {}, after=after.metrics if after else {})
    metrics.release = release.metrics if release else {}
    return RunResult(
        name=run.release_line.name,
        method=info.identity["method"],
        run_id=run.id,
        run_dir=run.folder,
        model_dir=run.model,
        cached=stored.cached if stored else bool(cached),
        steps=training.steps,
        resumed_from_step=training.resumed_from_step,
        train_seconds=training.train_seconds,
        rows=info.data.rows,
        metrics=stored.metrics if stored and not (before and after) else metrics,
        gate=verdict,
        released=run.id in registry.standing,
        status=status_of(run, registry, verdict),
        unchanged=bool(cached) and _is_as_stored(run, registry, verdict, metrics),
        rescored=evaluation.after_release,
        hub_url=stored.hub_url if stored else None,
        warnings=warnings,
    )


def _is_as_stored(run: Run, registry: Registry, verdict: Verdict, metrics: Metrics) -> bool:
    """Whether nothing was scored, decided or released since the stored result was written."""
    stored = run.result()
    if stored is None or (stored.gate, stored.metrics.after) != (verdict, metrics.after):
        return False
    if registry.current == run.id and registry.change and registry.change.kind == "passed":
        return False
    written = (run.folder / RunResult.file_name).stat().st_mtime_ns
    files = (*run.scores_file("").parent.glob("[!.]*"), *run.folder.glob(GGUFExport.file_name))
    return all(file.stat().st_mtime_ns <= written for file in files)
