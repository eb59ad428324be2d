"""Reads the loss curves, or those of the rewards, from metrics.csv and draws them as SVG."""

import csv
import io
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape
from pathlib import Path
from statistics import fmean
from typing import Any

from ..store.files import value_hash, write_text
from ..store.runs import Run
from .summary import RunSummary

MAX_POINTS = 240  # a curve with more is drawn as means of neighbouring steps

# Mid tones, which read on a light page and on a dark one.
TRAINING, VALIDATION, INK = "#4c86e8", "#e07b22", "#7d8591"
_OTHERS = ("#2aa198", "#b06ad9", "#d9608c", "#8fa030")
_STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color", "grid.color"], INK),
    **{"svg.fonttype": "none", "text.parse_math": False, "font.size": 12, "font.sans-serif": ["DejaVu Sans"]},
    **{"axes.grid": True, "axes.grid.axis": "y", "grid.alpha": 0.3, "xtick.bottom": False, "ytick.left": False},
}

LOSS, _REWARD = "Loss", "Reward"
# The column that each chart draws, by its title.
_COLUMNS = {LOSS: "loss", _REWARD: "reward", "Answer length": "completions/mean_length", "Entropy": "entropy"}

Point = tuple[float, float]


@dataclass(frozen=True)
class Curve:
    label: str
    colour: str
    points: list[Point]  # step, value
    dotted: bool = False  # each point is marked


def read_columns(metrics_csv: Path) -> dict[str, list[Point]]:
    if not metrics_csv.is_file():
        return {}
    columns: dict[str, dict[float, float]] = {}
    with metrics_csv.open(encoding="utf-8", errors="replace", newline="") as file:
        for row in csv.DictReader(file):
            step = _finite(row.get("step"))
            for name in filter(None, row):
                if step is not None and (value := _finite(row[name])) is not None:
                    columns.setdefault(name, {})[step] = value
    return {name: sorted(values.items()) for name, values in columns.items()}


def chart_titles(summary: RunSummary) -> list[str]:
    """The loss of a method that learns from rewards stays near 0, and says nothing."""
    return [title for title in _COLUMNS if title != LOSS] if summary.recipe.parts_of(_COLUMNS[_REWARD]) else [LOSS]


def read_curves(metrics_csv: Path, title: str = LOSS) -> list[Curve]:
    """The training curve, the validation curve and the parts of a loss or reward, as far as the file has them."""
    columns, name = read_columns(metrics_csv), _COLUMNS[title]
    curves = [
        Curve("Training", TRAINING, columns.get(name, [])),
        Curve("Validation", VALIDATION, columns.get(f"eval_{name}", []), dotted=True),
    ]
    points = {part.removeprefix("rewards/"): own for part, own in columns.items() if _is_part(part, title)}
    if title == _REWARD and len(points) == 1:
        points = {}
    # Some of a dozen per-stream losses would mislead, and all of them would hide the two that matter.
    if len(points) <= len(_OTHERS):
        curves += [Curve(name, colour, points[name]) for name, colour in zip(points, _OTHERS, strict=False)]
    return [curve for curve in curves if curve.points]


def stored_chart(summary: RunSummary, width: int = 880, height: int = 300, title: str = LOSS) -> str:
    """The run's chart, or "" if it has no values. It is kept on disk, so a cached run does not load matplotlib."""
    if not (curves := read_curves(summary.metrics_csv, title)):
        return ""
    arguments = (curves, summary.training.kept_step, width, height, title)
    path = Run(summary.metrics_csv.parent).charts / f"loss-{value_hash(repr(arguments), _STYLE)}.svg"
    if not path.is_file():
        write_text(path, loss_chart(*arguments))
    return path.read_text(encoding="utf-8")


def loss_chart(curves: list[Curve], kept_step: int, width: int = 880, height: int = 300, title: str = LOSS) -> str:
    """An SVG that needs no style sheet, so it works inline and as an image. `curves` is not empty."""
    name = str(width) if title == LOSS else f"{width}-{list(_COLUMNS).index(title)}"
    with new_figure(name, width, height) as chart:
        from matplotlib import ticker

        axes = chart.add_subplot(xlabel="step", frame_on=False)
        for place, curve in enumerate(curves):
            steps, losses = zip(*_thinned(curve.points), strict=True)
            marker = "o" if len(steps) == 1 or (curve.dotted and len(steps) <= 40) else ""
            axes.plot(steps, losses, color=curve.colour, linewidth=2, marker=marker, gid=f"curve-{name}-{place}")
        labels = [curve.label for curve in curves]
        chart.legend(axes.lines, labels, loc="outside upper left", ncols=width // 140, frameon=False, handlelength=1)
        axes.axvline(kept_step, color=INK, linewidth=1, linestyle="--", gid=f"kept-{name}")
        axes.secondary_xaxis("top", frame_on=False).set_ticks([kept_step], [f"kept: step {kept_step:,}"])
        axes.update_datalim([(0, 0)])
        axes.xaxis.set(major_locator=ticker.MaxNLocator(width // 100, integer=True), major_formatter="{x:,.0f}")
        return as_svg(chart, f"{title} by step")


@contextmanager
def new_figure(name: str, width: int, height: int) -> Iterator[Any]:
    """In our style, while the block lasts. `name` sets its ids apart from those of other charts on the page."""
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # it warns of a read-only home, and works without one
    from matplotlib import figure, style

    # The warnings are about glyphs that matplotlib's font lacks and a browser has.
    with style.context(["default", _STYLE, {"svg.hashsalt": name}]), warnings.catch_warnings(action="ignore"):
        yield figure.Figure((width / 72, height / 72), layout="constrained", frameon=False)


def as_svg(chart: Any, label: str) -> str:
    """Without the XML prologue, and sized in pixels."""
    chart.savefig(svg := io.StringIO(), format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return f'<svg role="img" aria-label="{escape(label)}"' + svg.getvalue().partition("<svg")[2].replace('pt"', '"', 2)


def _is_part(column: str, title: str) -> bool:
    if title != LOSS:
        return title == _REWARD and column.startswith("rewards/")
    # train_loss is the Trainer's mean over the whole run, logged once at the end.
    return column.endswith("_loss") and column != "train_loss" and not column.startswith("eval_")


def _finite(cell: str | None) -> float | None:
    try:
        value = float(cell or "")
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _thinned(points: list[Point]) -> list[Point]:
    size = math.ceil(len(points) / MAX_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(step for step, _ in group), fmean(loss for _, loss in group)) for group in groups]
