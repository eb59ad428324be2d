"""Draws the chart of docs/performance.md: `python benchmarks/chart.py FILE`, on what `speed.py --out FILE` wrote."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    ratios = {}
    for name, result in json.loads(Path(sys.argv[1]).read_bytes()).items():
        key = "seconds" if "same_answers" in result else "train_seconds"
        ratios[name] = result["best"][key] / result["tuneyard"][key]
    names = sorted(ratios, key=ratios.__getitem__)
    figure = Figure(figsize=(7, 0.8 + 0.32 * len(names)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(names, [ratios[name] for name in names], color="#2f6f9f")
    axes.bar_label(bars, fmt="{:.1f}×", padding=3)
    axes.axvline(1, color="#555555", linewidth=1, linestyle=":")
    axes.set_xlabel("The stock script's best time over Tuneyard's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).parents[1] / "docs" / "performance.png", dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main()
