"""Renders a run's report: one HTML page that needs no script, no network and no other file."""

import re
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template
from markupsafe import Markup

from ..recipes.loading import dump_recipe
from ..store.locations import address
from ..store.records import ModelSource, Training
from . import wording
from .charts import MAX_POINTS, chart_titles, read_curves, stored_chart
from .findings import Findings
from .history import history_of
from .samples import by_trend, fair_sample, lowest, pair_rows
from .summary import RunSummary

SAMPLES = 8
WORSE_ROWS = 10
LOWEST_ROWS = 3

_PNG_URI = re.compile(r"data:image/png;base64,[A-Za-z0-9+/]+={0,2}")


@cache
def _pages() -> Environment:
    loader = FileSystemLoader(Path(__file__).parent)
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    pages.filters.update(counted=wording.count, duration=wording.duration)
    pages.tests["png"] = lambda uri: bool(uri and _PNG_URI.fullmatch(uri))
    return pages


def template(name: str) -> Template:
    """A page in this folder. It escapes every value."""
    return _pages().get_template(name)


def report_template() -> Template:
    return template("report.html.jinja")


def render_report(summary: RunSummary) -> str:
    pairs = pair_rows(summary)
    trends = by_trend(pairs)
    return report_template().render(
        vars(summary),
        wording=wording,
        findings=Findings(summary),
        history=history_of(summary),
        lowest=lowest(pairs, summary.after, LOWEST_ROWS),
        row_metric=pairs[0].gate.name if pairs else "",
        warnings=wording.all_warnings(summary),
        # Scaled down to a phone, the wide chart's labels would be too small to read.
        charts={
            title: (Markup(wide), Markup(stored_chart(summary, width=340, height=240, title=title)))
            for title in chart_titles(summary)
            if (wide := stored_chart(summary, title=title))
        },
        averaged=any(len(curve.points) > MAX_POINTS for curve in read_curves(summary.metrics_csv)),
        scored=len(pairs),
        answered=sum(pair.has_answer for pair in pairs),
        samples=fair_sample(pairs, SAMPLES),
        trends=trends,
        worst=trends["worse"][:WORSE_ROWS],
        training_facts=_training_facts(summary.training),
        provenance=_provenance(summary),
        recipe_yaml=dump_recipe(summary.recipe),
    )


def _training_facts(training: Training) -> dict[str, str]:
    facts = {
        "Steps": f"{training.steps:,}" + (", stopped early" if training.stopped_early else ""),
        "Kept step": f"{training.kept_step:,}",
    }
    if training.resumed_from_step:
        facts["Resumed from step"] = f"{training.resumed_from_step:,}"
    facts["Training time"] = wording.duration(training.train_seconds)
    facts["Parameters"] = f"{training.total_parameters:,}"
    facts["Trainable"] = wording.part(training.trainable_parameters, training.total_parameters)
    if training.tokens:
        facts["Tokens in all steps"] = f"{training.tokens:,}"
    if 0 < training.computed_tokens < training.tokens:
        facts["Computed, with prefix sharing"] = wording.part(training.computed_tokens, training.tokens)
    return facts | {"Precision": training.precision, "Hardware": training.hardware}


def _provenance(summary: RunSummary) -> list[tuple[str, str, str]]:
    """The role, name and hash of what went into the run, and of what came out."""
    start = summary.start
    sources = {"Base model": start.base, "Starting adapter": start.adapter}
    if start.tokenizer != start.base:
        sources["Tokenizer"] = start.tokenizer
    rows = [(role, _name(source), source.commit) for role, source in sources.items() if source]
    rows += [("Data", file, digest) for file, digest in summary.data.files.items()]
    rows.append(("Trained model", address(summary.result.model_dir), summary.training.model_hash))
    rows.append(("Libraries", ", ".join(f"{name} {v}" for name, v in summary.training.versions.items()), ""))
    return rows


def _name(source: ModelSource) -> str:
    return source.hub_id or address(source.path or "made from a config")
