"""Shows a sweep: as sentences and a table, as Markdown, and as one HTML page."""

import base64
from collections.abc import Sequence

from markupsafe import Markup

from ..recipes.search_space import Choice, Range, Space
from ..store.locations import address
from ..store.runs import Run
from ..store.sweeps import Search, SweepResult, Trial
from . import wording
from .html import template
from .markdown import escape, markdown_table
from .sweep_charts import setting_chart, setting_text, stage_name
from .tables import Cell, Table


def settings_text(choice: Choice) -> str:
    return ", ".join(f"{key}={setting_text(value)}" for key, value in choice.items())


def edge_warnings(space: Space, trials: Sequence[Trial]) -> list[str]:
    winner, warnings = next(trial for trial in trials if trial.status == "won"), []
    for key, values in space.items():
        tried = sorted({trial.settings[key] for trial in trials}) if isinstance(values, Range) else []
        if len(tried) > 2 and winner.settings[key] in (tried[0], tried[-1]):
            side = "lowest" if winner.settings[key] == tried[0] else "highest"
            warnings.append(f"The winner has the {side} {key} that was tried. A better value may lie beyond it.")
    return warnings


def headline(search: Search) -> str:
    winner = search.trials[search.winner - 1]
    return f"Trial {winner.number} won: {settings_text(winner.settings)}"


def findings(search: Search) -> list[str]:
    """The winner's score, whether the others are within noise of it, and what pruning saved."""
    metric, winner = search.metric, search.trials[search.winner - 1]
    text = f"Its {metric} is {wording.value(metric, winner.score)} on {wording.count(search.rows, 'validation row')}."
    if search.baseline == search.winner:
        text += " These are the recipe's own settings."
    elif search.baseline:
        own = search.trials[search.baseline - 1]
        outcome = own.status if own.score is None else f"scored {wording.value(metric, own.score, winner.score)}"
        text += f" The recipe's own settings, in trial {search.baseline}, {outcome}."
    found = [text, *_noise(search)]
    if search.steps < search.unpruned_steps:
        share = wording.percent(search.steps / search.unpruned_steps)
        found.append(
            f"The trials took {wording.count(search.steps, 'step')}, which is {share} of the "
            f"{search.unpruned_steps:,} that they would take without pruning."
        )
    return found


def _noise(search: Search) -> list[str]:
    finished = [trial for trial in search.trials if trial.status == "lost"]
    close = [trial for trial in finished if trial.within_noise]
    early = [trial for trial in search.trials if trial.status == "pruned" and trial.within_noise]
    if any(trial.gain is not None and trial.interval is None for trial in search.trials):
        return ["There are too few validation rows to tell the winner's lead from noise."]
    found = []
    if close:
        found.append(
            f"The best are within noise of each other: these rows do not show that trial {search.winner} is better "
            f"than {_numbers(close)}."
        )
    elif finished and all(trial.within_noise is False for trial in finished):
        found.append("It is significantly better than every other trial that finished.")
    if early:
        found.append(f"At the time of pruning, it was within noise of {_numbers(early)}.")
    return found


def _numbers(trials: Sequence[Trial]) -> str:
    *first, last = (str(trial.number) for trial in trials)
    return f"trials {', '.join(first)} and {last}" if first else f"trial {last}"


def trial_table(search: Search) -> Table:
    """Those that got furthest come first, and among them the best."""
    sign, keys = 1 if search.lower_is_better else -1, list(search.trials[0].settings)
    values = [score for trial in search.trials for score in trial.scores]

    def place(trial: Trial) -> tuple[bool, int, float]:
        stage = max((at for at, score in enumerate(trial.scores) if score is not None), default=0)
        return trial.status != "won", 1 if trial.score is None else -stage, sign * (trial.score or 0)

    rows = []
    for trial in sorted(search.trials, key=place):
        settings = [wording.clip(setting_text(trial.settings[key]), 60) for key in keys]
        scores = ["" if score is None else wording.value(search.metric, score, *values) for score in trial.scores]
        status = f"{trial.status}, within noise" if trial.within_noise else trial.status
        names = [str(trial.number), trial.run_id or ""]
        rows.append([*map(Cell, [*names, *settings, status, f"{trial.steps:,}", *scores])])
    stages = [f"{search.metric} {stage_name(share)}" for share in search.stages]
    headings = ["Trial", "Run", *keys, "Outcome", "Steps", *stages]
    return Table(headings, rows, subject=stages[-1], text_columns=len(keys) + 3, minor=["Steps", "Run"])


def gain_table(search: Search) -> Table:
    winner, rows = search.trials[search.winner - 1], []
    for trial in search.trials:
        if trial.gain is not None:
            both = zip(search.stages, trial.scores, winner.scores, strict=True)
            share, *values = [stage for stage in both if None not in stage][-1]
            gain, *ends = (wording.gain(search.metric, x, *values) for x in (trial.gain, *(trial.interval or ())))
            rows.append([*map(Cell, [str(trial.number), stage_name(share), gain, " to ".join(ends)])])
    return Table(["Trial", "Compared", "Gain", f"{search.confidence * 100:g}% interval"], rows, text_columns=2)


def render_sweep(search: Search, space: Space, recipe_yaml: str) -> str:
    """A `SweepResult` also shows what the gate made of the winner."""
    result = search.result if isinstance(search, SweepResult) else None
    return template("sweep.html.jinja").render(
        search=search,
        headline=headline(search),
        findings=findings(search),
        trials=trial_table(search),
        gains=gain_table(search),
        # Scaled down to a phone, the wide chart's labels would be too small to read.
        charts={
            key: [Markup(setting_chart(search, key, values, *size)) for size in ((880, 300), (340, 260))]
            for key, values in space.items()
        },
        result=result,
        run_report=address(Run(result.run_dir).report) if result else None,
        recipe_file=address(search.recipe),
        recipe_yaml=recipe_yaml,
        wording=wording,
    )


def sweep_markdown(search: Search, space: Space) -> str:
    blocks = [f"## {escape(headline(search))}", *map(escape, findings(search)), markdown_table(trial_table(search))]
    for key, values in space.items():
        chart = base64.b64encode(setting_chart(search, key, values, 880, 300).encode()).decode()
        blocks.append(f"![{escape(f'{search.metric} by {key}')}](data:image/svg+xml;base64,{chart})")
    blocks += [f"**Warning:** {escape(warning)}" for warning in search.warnings]
    places = f"The report is {escape(address(search.report))}. The winning recipe is {escape(address(search.recipe))}."
    return "\n\n".join([*blocks, places]) + "\n"
