"""Formatted tables of any number of models, scored on the same rows. Each view only has to lay them out."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from ..store.exports import GGUFExport
from ..store.records import RowScore, Scores
from .wording import Trend, direction, metric_row, percent, value

Models = Mapping[str, Scores]  # by column heading


@dataclass(frozen=True)
class Cell:
    text: str
    trend: Trend = "neutral"
    flag: str = ""  # a word that marks the row, such as "failed"


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[Cell]]
    subject: str = ""  # the heading of the model that the table is about
    text_columns: int = 1  # the columns after these hold numbers
    minor: Collection[str] = ()  # the headings of the columns that a narrow page leaves out

    @property
    def texts(self) -> list[list[str]]:
        return [[f"{cell.text} ({cell.flag})" if cell.flag else cell.text for cell in row] for row in self.rows]

    def part(self, start: int, stop: int | None = None) -> "Table":
        return replace(self, rows=self.rows[start:stop])


def metric_table(models: Models, baseline: str | None = None) -> Table:
    """A row for each metric. A last column has the change from `baseline` to the last model."""
    subject = list(models)[-1]
    rows = []
    for metric in dict.fromkeys(name for scores in (models[subject], *models.values()) for name in scores.metrics):
        values = {heading: scores.metrics.get(metric) for heading, scores in models.items()}
        rows.append([Cell(metric), *value_cells(metric, values, models[subject], baseline, subject)])
    return Table(["Metric", *models, *(["Change"] if baseline else [])], rows, subject)


def slice_table(
    models: Models,
    metric: str,
    baseline: str | None = None,
    subject: str | None = None,
    column: str | None = None,
    failed: Collection[str] = (),
    ranked_by: Collection[str] = (),
) -> Table:
    """A row for each value of `column`, or of every column. The `failed` ones come first, then the worst scores.

    `failed` names a slice as a check does: "column: value". The worst scores are the subject's, or the mean of the
    models in `ranked_by`.
    """
    subject = subject or list(models)[-1]
    members = defaultdict(list)
    for row in models[subject].rows:
        for name, label in row.slices.items():
            if column in (None, name) and metric in row.values:
                members[name, label].append(row.index)
    by_index = {heading: {row.index: row for row in scores.rows} for heading, scores in models.items()}
    sign, ranked = direction(metric, models[subject]), []
    for (name, label), indexes in members.items():
        values = {
            heading: _mean(metric, [rows[index] for index in indexes if index in rows])
            for heading, rows in by_index.items()
        }
        has_failed = f"{name}: {label}" in failed
        first = Cell(label if column else f"{name}: {label}", flag="failed" if has_failed else "")
        cells = [first, Cell(f"{len(indexes):,}"), *value_cells(metric, values, models[subject], baseline, subject)]
        own = fmean([one for heading in ranked_by or [subject] if (one := values[heading]) is not None] or [0])
        theirs = values[baseline or subject] or 0
        ranked.append(((not has_failed, sign * own, -sign * theirs, -len(indexes), label), cells))
    headings = [column or "Slice", "Rows", *models, *(["Change"] if baseline else [])]
    return Table(headings, [cells for _, cells in sorted(ranked, key=lambda entry: entry[0])], subject)


def export_table(export: GGUFExport) -> Table:
    """A GGUF file's answers in each engine, beside the unconverted model's."""
    rows = [["same answer", "", *(percent(engine.agreement) for engine in export.engines)]]
    for metric in export.metrics:
        values = [export.metrics[metric], *(engine.metrics.get(metric) for engine in export.engines)]
        rows.append([metric, *(value(metric, one, *values) for one in values)])
    title = f"GGUF {export.quantize}{', refused' if export.refusal else ''}"
    headings = [title, "Unconverted", *(engine.engine for engine in export.engines)]
    return Table(headings, [[*map(Cell, row)] for row in rows])


def value_cells(
    metric: str, values: Mapping[str, float | None], scores: Scores, baseline: str | None, subject: str
) -> list[Cell]:
    """Each model's value, and the change. `scores` says which way the metric runs."""
    cells = [Cell(value(metric, one, *values.values())) for one in values.values()]
    if baseline:
        row = metric_row(metric, values[baseline], values[subject], direction(metric, scores))
        cells.append(Cell(row.change, row.trend))
    return cells


def _mean(metric: str, rows: Sequence[RowScore]) -> float | None:
    pairs = [(row.values[metric], row.weights.get(metric, 1.0)) for row in rows if metric in row.values]
    total = sum(weight for _, weight in pairs)
    return sum(one * weight for one, weight in pairs) / total if total else None
