"""Draws the validation scores of a sweep's trials against one setting, as SVG."""

import json
from typing import Any

from ..recipes.search_space import Range
from ..store.files import value_hash
from ..store.sweeps import Search
from .charts import INK, TRAINING, VALIDATION, as_svg, new_figure
from .wording import clip

_STAGES = {0.25: "at a quarter", 0.5: "at half", 1.0: "at the end"}
_COLOURS = {0.25: INK, 0.5: TRAINING, 1.0: VALIDATION}
_DIVERGED = "#d9534f"


def stage_name(share: float) -> str:
    return _STAGES[share]


def setting_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def setting_chart(search: Search, key: str, values: Range | list[Any], width: int, height: int) -> str:
    """Each stage has its own colour, since scores compare only within one."""
    given = [trial.settings[key] for trial in search.trials]
    tried = [value for value in values if value in given] if isinstance(values, list) else []
    places = [tried.index(value) for value in given] if tried else given
    name = value_hash(key, width)
    with new_figure(name, width, height) as chart:
        axes = chart.add_subplot(xlabel=key, ylabel=f"validation {search.metric}", frame_on=False)
        for stage, share in enumerate(search.stages):
            points = [(at, trial.scores[stage]) for at, trial in zip(places, search.trials, strict=True)]
            if points := [point for point in points if point[1] is not None]:
                look = {"color": _COLOURS[share], "label": stage_name(share), "gid": f"stage-{name}-{stage}"}
                axes.plot(*zip(*points, strict=True), "o", markersize=7, **look)
        winner = places[search.winner - 1], search.trials[search.winner - 1].score
        axes.plot(*winner, "o", markersize=15, fillstyle="none", color=VALIDATION, label="winner", gid=f"won-{name}")
        if diverged := [at for at, trial in zip(places, search.trials, strict=True) if trial.status == "diverged"]:
            worst = [1.0 if search.lower_is_better else 0.0] * len(diverged)
            edge = {"transform": axes.get_xaxis_transform(), "clip_on": False, "gid": f"diverged-{name}"}
            axes.plot(diverged, worst, "x", markersize=8, markeredgewidth=2, color=_DIVERGED, label="diverged", **edge)
        if isinstance(values, list):
            labels = [clip(setting_text(value).rpartition("/")[2], width // (8 * len(tried)) + 4) for value in tried]
            axes.set_xticks(range(len(tried)), labels)
            axes.set_xlim(-0.5, len(tried) - 0.5)
        elif values.log:
            _log_axis(axes, values)
        axes.margins(y=0.1)
        chart.legend(loc="outside upper left", ncols=width // 140, frameon=False, handlelength=1)
        return as_svg(chart, f"{search.metric} by {key}")


def _log_axis(axes: Any, values: Range) -> None:
    """With plain numbers: matplotlib's own are written as mathematics, which is turned off."""
    from matplotlib import ticker

    axes.set_xscale("log")
    steps = (1.0,) if values.high / values.low > 300 else (1.0, 3.0)
    axes.xaxis.set(major_locator=ticker.LogLocator(subs=steps), major_formatter="{x:g}")
    axes.xaxis.set_minor_locator(ticker.NullLocator())
