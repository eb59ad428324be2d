"""A run's summary as Markdown, for Prefect artifacts and model cards."""

import base64
import re
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ..store.locations import address
from ..store.runs import Run
from . import wording
from .charts import chart_titles, stored_chart
from .findings import Findings
from .history import history_of
from .samples import fair_sample, pair_rows
from .summary import RunSummary
from .tables import Table

SAMPLES = 5

_MARKUP = re.compile(
    r"""
      [\\`*\[\]<>|~&$#]
    | (?<![^\W_])_ | _(?![^\W_])       # inside a word an underscore is no markup
    | :(?=//) | (?<=www)\. | @         # bare addresses would become links
    | ^[-+=]
    """,
    re.VERBOSE,
)


def escape(text: str) -> str:
    """The text on one line, with nothing left that Markdown would read as markup, in a table cell or outside."""
    line = _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", line)


def markdown_table(table: Table) -> str:
    aligned = [":--" if place < table.text_columns else "--:" for place in range(len(table.headings))]
    lines = [
        map(escape, table.headings),
        aligned,
        *([_cell(wording.clip(text, 120)) for text in row] for row in table.texts),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def run_markdown(summary: RunSummary) -> str:
    title = chart_titles(summary)[0]
    return render_markdown(
        "run.md.jinja",
        **vars(summary),
        findings=Findings(summary),
        releases=history_of(summary),
        warnings=wording.all_warnings(summary),
        chart=base64.b64encode(stored_chart(summary, title=title).encode()).decode(),
        chart_title=title,
        samples=fair_sample([pair for pair in pair_rows(summary) if pair.after.answer is not None], SAMPLES),
        model=address(summary.result.model_dir),
        report=address(Run(summary.result.run_dir).report),
        report_name=Run(summary.result.run_dir).report.name,
    )


def render_markdown(template: str, **values: object) -> str:
    """Nothing is escaped by default: a template passes users' text through `md`, `cell` or `fenced`."""
    return _templates().get_template(template).render(values, wording=wording)


@cache
def _templates() -> Environment:
    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters.update(md=escape, cell=_cell, fenced=_fenced, table=markdown_table)
    return environment


def _cell(text: str) -> str:
    # A cell holds no list, so a signed number needs no backslash.
    return text if re.fullmatch(r"[-+][\d.,]+( pts)?", text) else escape(text)


def _fenced(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}{fence}"
