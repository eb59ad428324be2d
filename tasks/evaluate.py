"""Scores the starting model, the trained one and the releases that the gate needs, on the test rows and each set."""

import logging

from ..evaluation.answer_warnings import answer_warnings
from ..evaluation.grading import for_judge, needs_own_process, with_grades
from ..evaluation.metrics import JUDGE, set_metrics
from ..evaluation.plan import RowsPlan, ScoringPlan
from ..evaluation.scoring import Answers
from ..launch.commands import metrics_command, scoring_command
from ..recipes import Recipe
from ..store.files import value_hash
from ..store.identity import (
    comparable_key,
    first_release_scoring_key,
    judge_identity,
    metrics_key,
    pinned_models,
    rows_key,
    scoring_models_of,
    starting_model_key,
)
from ..store.prepared import PreparedData, PreparedRows, PreparedSet
from ..store.records import Evaluation, SetEvaluation, StartingModel
from ..store.runs import Run
from ..worker.jobs import EvaluateJob, MetricsJob, ScoringJob
from ..worker.metrics import score_answers
from .gate import candidate_of
from .judge import apply_judge
from .reward_warnings import reward_warnings
from .runtime.jobs import run_jobs
from .runtime.task import cached, pipeline_task

logger = logging.getLogger(__name__)


def plan_scoring(
    recipe: Recipe, run: Run, start: StartingModel, data: PreparedData, sets: dict[str, PreparedSet]
) -> ScoringPlan:
    registry, training = run.release_line.registry(), run.training()
    parts = [_plan_rows(recipe, run, data, data, None)] if data.summary.rows.test else []
    parts += [_plan_rows(recipe, run, data, rows, name) for name, rows in sets.items()]
    plan = ScoringPlan(
        parts=parts, starting_model_key=starting_model_key(recipe, start, data), current=registry.current
    )
    if training:
        _keep_first_release_scores(recipe, run, data, plan, training.model_hash)
        scores_key = plan.key(plan.test.scores_key, training.model_hash) if plan.test else None
        if candidate_of(recipe, run, scores_key).standing_verdict():
            job = EvaluateJob(recipe=recipe, run=run, start=start, data=data, plan=plan, sets=sets)
            return _with_earlier_releases(job)
    current, best = registry.current, registry.best
    if current is None or current == run.id or run.release_line.run(current).damage(needs_scores=not recipe.data.test):
        return plan
    plan.release_id = current
    if recipe.gate.safeguards and best and best not in (current, run.id):
        plan.best_id, plan.best_is_damaged = best, bool(run.release_line.run(best).damage(needs_scores=False))
    return plan


def _plan_rows(recipe: Recipe, run: Run, data: PreparedData, rows: PreparedRows, set_name: str | None) -> RowsPlan:
    metrics = recipe.evaluate.metrics if set_name is None else set_metrics(recipe, set_name)
    answers: Answers = "all" if metrics or not recipe.info.generates else "sample" if set_name is None else "none"
    models = scoring_models_of(run)
    key = value_hash(metrics_key(recipe, rows, models, metrics, [data.classes, rows.classes]), set_name)
    return RowsPlan(
        set_name=set_name,
        metrics=metrics,
        answers=answers,
        rows_key=rows_key(recipe, rows, models),
        metrics_key=key,
        judge_key=value_hash(key, judge_identity(recipe)) if JUDGE in metrics else None,
        comparable_key=comparable_key(recipe, rows, pinned_models(run.info().start), metrics),
    )


def _with_earlier_releases(job: ScoringJob) -> ScoringPlan:
    """The releases behind a standing verdict get a new metric too, as long as no model must be loaded for it."""
    earlier = job.run.evaluation()
    releases = {"release_id": earlier.release_id, "best_id": earlier.best_id}
    if not all(job.run.release_line.run(run_id).training() for run_id in releases.values() if run_id):
        return job.plan
    plan = job.plan.model_copy(update=releases)
    return job.plan if job.model_copy(update={"plan": plan}).unanswered() else plan


def _keep_first_release_scores(
    recipe: Recipe, run: Run, data: PreparedData, plan: ScoringPlan, model_hash: str
) -> None:
    """They lack classes and parsed answers, so they serve only a verdict that was reached on them and still stands."""
    key = first_release_scoring_key(recipe, data)
    before, after = plan.key(key, None), plan.key(key, model_hash)
    stored = all(run.obtain_scores(one, data.test_tokens) for one in (before, after))
    if plan.test and stored and candidate_of(recipe, run, after).standing_verdict():
        plan.test.metrics_key, plan.test.comparable_key = key, None


@pipeline_task
def evaluate(
    recipe: Recipe, run: Run, start: StartingModel, data: PreparedData, plan: ScoringPlan, sets: dict[str, PreparedSet]
) -> Evaluation:
    job = EvaluateJob(recipe=recipe, run=run, start=start, data=data, plan=plan, sets=sets)
    if unanswered := job.unanswered():
        logger.info("Scoring the %s.", " and the ".join(unanswered))
        with scoring_command(recipe) as command:
            run_jobs([job], command, run.log)
    if missing := job.without_metrics():
        if any(needs_own_process(recipe, part.metrics) for part, _ in missing):
            metrics_job = MetricsJob(recipe=recipe, run=run, start=start, data=data, plan=plan, sets=sets)
            with metrics_command(recipe) as command:
                run_jobs([metrics_job], command, run.log)
        else:
            score_answers(job)
    judged = _judge(job, again=bool(missing))
    evaluation, earlier = _evaluation(job), run.evaluation()
    evaluation.warnings = reward_warnings(recipe, run, evaluation) + answer_warnings(run.scores(evaluation.after))
    candidate = candidate_of(recipe, run, evaluation.after)
    if verdict := candidate.standing_verdict():
        evaluation.after_release = verdict.passed and verdict.key != candidate.verdict_key(verdict)
        if earlier.after == evaluation.after:
            _keep_releases(evaluation, earlier)
    earlier.comparable_key = evaluation.comparable_key  # adding it to an older file is no new work
    evaluation.save_in(run.folder)
    return evaluation if missing or judged or evaluation != earlier else cached(evaluation)


def _judge(job: ScoringJob, again: bool) -> bool:
    """Whether anything was graded. All models are graded together, since a name may come to mean another judge."""
    cells = [(part, role) for part in job.plan.parts if part.judge_key for role in job.plan.roles]
    sources = {job.key(part.scores_key, role): job.key(part.metrics_key, role) for part, role in cells}
    if not sources or (not again and all(map(job.run.scores, sources))):
        return False
    scores = {key: found for key, source in sources.items() if (found := job.run.scores(source))}
    rows = {key: for_judge(one) for key, one in scores.items()}
    apply_judge(job.recipe, [row for some in rows.values() for row in some])
    for key, one in scores.items():
        with_grades(one, rows[key]).write(job.run.scores_file(key))
    return True


def _evaluation(job: ScoringJob) -> Evaluation:
    def keys(part: RowsPlan) -> SetEvaluation:
        by_role = {role: job.key(part.scores_key, role) for role in job.plan.roles}
        return SetEvaluation(
            before=by_role["starting model"],
            after=by_role["trained model"],
            release=by_role.get("current release"),
            best=by_role.get("best release"),
            trained_rows=0 if part.set_name is None else job.sets[part.set_name].trained_rows,
        )

    plan, test = job.plan, job.plan.test
    return Evaluation(
        **(keys(test).model_dump(exclude={"trained_rows"}) if test else {}),
        release_id=plan.release_id,
        best_id=plan.best_id,
        sets={part.set_name: keys(part) for part in plan.parts if part.set_name is not None},
        scoring_key=test.scores_key if test else None,
        comparable_key=test.comparable_key if test else None,
    )


def _keep_releases(evaluation: Evaluation, earlier: Evaluation) -> None:
    """The report goes on showing the releases that a standing verdict was reached against."""
    evaluation.release, evaluation.release_id = earlier.release, earlier.release_id
    evaluation.best, evaluation.best_id = earlier.best, earlier.best_id
    for name, keys in evaluation.sets.items():
        if name in earlier.sets and earlier.sets[name].after == keys.after:
            keys.release, keys.best = earlier.sets[name].release, earlier.sets[name].best
