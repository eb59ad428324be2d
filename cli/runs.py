"""`tuneyard runs`: lists runs, or puts a few side by side."""

import json
import sys
from argparse import Namespace
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..recipes.fields import flattened
from ..reports.charts import read_columns
from ..reports.wording import clip, promote_command, value
from ..store.locations import local_path
from ..store.mirror import fetch_all_but_weights
from ..store.records import Training
from ..store.registry import Registry
from ..store.runs import Run, find_run, runs_under
from ..store.status import status_of
from ..store.trials import TrialOutcome
from .run_reference import find_release_line, finish_interrupted_change
from .terminal import log_plainly, print_json, print_table, printable

_NOT_COMPARED = ("output_dir", "name", "sweep")


def command(arguments: Namespace) -> None:
    log_plainly()
    references = arguments.runs or (["runs"] if Path("runs").is_dir() else [])
    runs = list(dict.fromkeys(run for reference in references for run in _runs_at(reference)))
    registries = {}
    for releases in {run.release_line for run in runs}:
        finish_interrupted_change(releases)
        registries[releases] = releases.registry()
        current = registries[releases].current
        if current and (damage := releases.run(current).damage(needs_scores=False)):
            print(f"Warning: The current release of {releases.name} is damaged. {damage}", file=sys.stderr)
    entries = [_entry(run, registries[run.release_line]) for run in runs]
    if arguments.json:
        print_json({"runs": entries}, indent=2)
    elif not runs:
        print("No runs yet. For another output_dir than runs/, name that folder.")
    elif len(references) > 1:
        _compare(runs, entries)
    else:
        _list(runs, entries)
    groups = [runs] if len(references) > 1 else [[run for run in runs if run.release_line == one] for one in registries]
    if not arguments.json and any(map(_are_scored_differently, groups)):
        print("Their test rows or scoring differ, so the scores do not compare directly. The gate's comparison does.")


def _are_scored_differently(runs: list[Run]) -> bool:
    """Either key shows that two runs were scored alike. Older runs have only the first."""
    keys = {frozenset(filter(None, (one.scoring_key, one.comparable_key))) for one in map(Run.evaluation, runs)}
    return any(first.isdisjoint(second) for first, second in combinations(filter(None, keys), 2))


def _runs_at(reference: str) -> list[Run]:
    if releases := find_release_line(reference):
        return releases.runs()
    if run := find_run(reference):
        return [run]
    if (folder := local_path(reference)).is_dir():
        return runs_under(folder.resolve())
    raise UserError(f"{reference} is no run, no recipe's name in runs/ and no folder of runs. Check the spelling.")


def _entry(run: Run, registry: Registry) -> dict[str, Any]:
    info, result = run.info(), run.result()
    return {
        "name": run.release_line.name,
        "run_id": run.id,
        "run_dir": run.folder,
        "created": info.created.isoformat(timespec="seconds"),
        "status": status_of(run, registry),
        "rows": info.data.rows.model_dump(),
        "steps": result and result.steps,
        "metrics": result.metrics.after if result else {},
        "gate": result and result.gate.model_dump(mode="json"),
        "validation": _validation(run),
        "trial": (trial := TrialOutcome.stored_in(run.folder)) and trial.model_dump(exclude={"format_version"}),
    }


def _validation(run: Run) -> dict[str, float]:
    """What training measured at the step that was kept, or in an unfinished run at the newest."""
    with suppress(UserError):
        fetch_all_but_weights(run.metrics)
    columns, training = read_columns(run.metrics), Training.stored_in(run.folder)
    # Where there is a reward, the loss is only its negative.
    name = "reward" if "eval_reward" in columns else "loss"
    values = dict(columns.get(f"eval_{name}", []))
    step = training.kept_step if training else max(values, default=0)
    return {name: values[step]} if step in values else {}


def _validation_cells(entries: list[dict[str, Any]]) -> dict[str, list[str]]:
    """By heading, a cell for each run. A sweep scores more rows than training does, so it has columns of its own."""
    scores = [{("validation", name): score for name, score in entry["validation"].items()} for entry in entries]
    for own, trial in zip(scores, (entry["trial"] for entry in entries), strict=True):
        if trial and trial["score"] is not None:
            own["sweep", trial["metric"]] = trial["score"]
    columns = sorted({column for own in scores for column in own}, reverse=True)
    return {" ".join(one): [value(one[1], own[one]) if one in own else "" for own in scores] for one in columns}


def _gate_metrics(run: Run, entry: dict[str, Any]) -> list[str]:
    """The one that it was judged by. A release keeps its verdict, so it may have been scored again for another."""
    names = [entry["gate"]["metric"]] if entry["metrics"] else []
    if names and (names[0] not in entry["metrics"] or run.evaluation().after_release):
        with suppress(UserError):
            names.append(run.recipe().gate.metric)
    return [name for name in names if name in entry["metrics"]] or list(entry["metrics"])[:1]


def _list(runs: list[Run], entries: list[dict[str, Any]]) -> None:
    """Each metric that a gate goes by has a column of its own."""
    metrics = list(dict.fromkeys(name for both in zip(runs, entries, strict=True) for name in _gate_metrics(*both)))
    rows, validation = [], _validation_cells(entries)
    for place, entry in enumerate(entries):
        started = entry["created"][:16].replace("T", " ")
        facts = [entry["name"], entry["run_id"], started, _status(entry), f"{entry['rows']['train']:,}"]
        facts += [cells[place] for cells in validation.values()]
        rows.append(facts + [_shown(metric, entry) if metric in entry["metrics"] else "" for metric in metrics])
    print_table(
        ["Name", "Run", "Started (UTC)", "Status", "Rows", *validation, *(f"test {name}" for name in metrics)], rows
    )
    newest_waiting = {entry["run_dir"].parent: entry for entry in entries if entry["status"] == "waiting"}
    for entry in newest_waiting.values():
        print(printable(f"Run {entry['run_id']} is waiting. To release it: {promote_command(entry['run_dir'])}"))


def _status(entry: dict[str, Any]) -> str:
    if entry["status"] == "unfinished" and (trial := entry["trial"]) and trial["status"] != "won":
        return "lost a sweep" if trial["status"] == "lost" else f"{trial['status']} at step {trial['steps']:,}"
    by_hand = entry["status"] == "current" and entry["gate"] and entry["gate"]["verdict"] != "passed"
    return "current, by hand" if by_hand else entry["status"]


def _compare(runs: list[Run], entries: list[dict[str, Any]]) -> None:
    rows = [["status", *map(_status, entries)]]
    rows.append(["training rows", *(f"{entry['rows']['train']:,}" for entry in entries)])
    rows += [[heading, *cells] for heading, cells in _validation_cells(entries).items()]
    for metric in dict.fromkeys(name for entry in entries for name in entry["metrics"]):
        rows.append([f"test {metric}", *(_shown(metric, entry) for entry in entries)])
    settings = [flattened(run.recipe().model_dump()) for run in runs]
    for key in dict.fromkeys(key for own in settings for key in own if key.partition(".")[0] not in _NOT_COMPARED):
        values = [json.dumps(own.get(key), ensure_ascii=False).strip('"') for own in settings]
        if len(set(values)) > 1:
            rows.append([key, *(clip(value, 60) for value in values)])
    print_table(["", *(run.id for run in runs)], rows)


def _shown(metric: str, entry: dict[str, Any]) -> str:
    return value(metric, entry["metrics"].get(metric))
