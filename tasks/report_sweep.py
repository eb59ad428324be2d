"""Writes a sweep's report, its winning recipe and each trial's outcome, and sends the report to Prefect."""

import re

import yaml
from prefect.artifacts import create_markdown_artifact

from ..integrations.tracking import send_trial
from ..recipes import Recipe
from ..recipes.search_space import Space
from ..reports.sweep import render_sweep, sweep_markdown
from ..store.files import remove_abandoned, write_text
from ..store.runs import ReleaseLine
from ..store.sweeps import Search, SweepFolder, SweepResult
from ..store.trials import TrialOutcome
from .runtime.secrets import secret_env
from .runtime.server import flushed_afterwards, in_background
from .runtime.task import pipeline_task


@pipeline_task
def record_search(winner: Recipe, space: Space, search: Search) -> None:
    """Before the winner meets the test rows, so that a failure there loses nothing of the search."""
    folder, is_tracked = SweepFolder(search.report.parent), winner.wandb.project or winner.mlflow.experiment
    for trial in search.trials:
        if trial.run_id is None:
            continue
        run = ReleaseLine.of(winner).run(trial.run_id)
        facts = trial.model_dump(include={"status", "steps", "score"})
        outcome = TrialOutcome(sweep=folder.folder.name, metric=search.metric, **facts)
        if is_tracked or TrialOutcome.stored_in(run.folder) != outcome:
            with run.locked():
                run.clear_up()
                outcome.save_in(run.folder)
                if is_tracked:
                    send_trial(winner, run, outcome, secret_env(winner).get("WANDB_API_KEY"))
    remove_abandoned(folder.folder)
    write_text(folder.winning_recipe, _as_yaml(winner, search))
    write_text(folder.report, render_sweep(search, space, _as_yaml(winner, search)))
    folder.upload()


@pipeline_task
def report_sweep(winner: Recipe, space: Space, result: SweepResult) -> SweepResult:
    folder = SweepFolder(result.report.parent)
    write_text(folder.report, render_sweep(result, space, _as_yaml(winner, result)))
    result.save_in(folder.folder)
    folder.upload()
    key, markdown = re.sub(r"[^a-z0-9]+", "-", f"{result.name} sweep".lower()).strip("-"), sweep_markdown(result, space)
    with flushed_afterwards():
        in_background(lambda: create_markdown_artifact(markdown, key, f"The sweep {folder.folder.name}"))
    return result


def _as_yaml(winner: Recipe, search: Search) -> str:
    """Without the defaults, as a person would write it."""
    values = {"method": winner.method, "name": winner.release_name} | winner.model_dump(exclude_defaults=True)
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=120)
    return f"# The winner of a sweep: trial {search.winner} of {len(search.trials)}.\n{text}"
