"""What a run costs beside its optimizer steps.

    python benchmarks/overheads.py [runs] [preparation] [forecasts] [batches]     # by default, all of them

runs: a tiny run against the plain TRL script, and a fully cached run. Each with a Prefect server running and with none,
  and the tiny run also as the first on a machine, which makes Prefect's database. Medians of three rounds.
preparation: the time and memory to prepare 100,000 and 1,000,000 rows.
forecasts: `tuneyard check --time` against the run that follows it.
batches: the time and memory of steps of one and of four long rows.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from race import STOCK, TUNEYARD, stock_job, timed
from speed import PUBLIC_DATA, write_recipe
from works import MODEL, WORKS

from tuneyard.cli.terminal import quiet_libraries
from tuneyard.store.records import Training
from tuneyard.store.runs import Run

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import tiny
from support.servers import prefect_server_at, unused_port

Values = dict[str, Any]

_ROUNDS = 3
_ROW_COUNTS = (10, 100_000, 1_000_000)
_FORECAST_STEPS = {"labels": 8, "unshared": 8, "dpo": 6, "mlm": 300}


def runs(folder: Path) -> Iterator[Values]:
    rows, model = tiny.write_rows(folder / "rows.jsonl", tiny.colour_rows(200)), tiny.save_model(folder / "model")
    values = {"model": {"name": str(model)}, "data": {"train": str(rows)}, "train": {"batch_size": 8, "max_steps": 10}}
    recipe = write_recipe(values, ["data.validation_fraction=0.05", "data.test_fraction=0.1"], folder)
    rounds = [_time_runs(recipe, folder / f"round-{number}") for number in range(_ROUNDS)]
    seconds = {name: median(one[name] for one in rounds) for name in rounds[0]}
    yield {name: round(value, 1) for name, value in seconds.items()}
    yield {
        f"{name}_over_trl": round(seconds[name] - seconds["trl"], 1)
        for name in ("with_server", "no_server", "no_server_first_time")
    }


def _time_runs(recipe: Path, folder: Path) -> dict[str, float]:
    def run(output: str) -> Values:
        return timed(*TUNEYARD, "run", recipe, f"output_dir={folder / output}", "--json")

    folder.mkdir()
    os.environ["PREFECT_HOME"] = str(folder)
    os.environ.pop("PREFECT_API_URL", None)
    found = {"no_server_first_time": run("first"), "no_server": run("alone"), "no_server_cached": run("alone")}
    os.environ["PREFECT_API_URL"] = url = f"http://127.0.0.1:{unused_port()}/api"
    with prefect_server_at(url, folder):
        found |= {"with_server": run("served"), "with_server_cached": run("served")}
    del os.environ["PREFECT_API_URL"]
    job = folder / "job.json"
    job.write_text(json.dumps(stock_job(Run(Path(found["with_server"]["run_dir"])))), encoding="utf-8")
    found["trl"] = timed(*STOCK, job, "default")
    return {name: one["command_seconds"] for name, one in found.items()}


def preparation(folder: Path) -> Iterator[Values]:
    """The least that `check` takes, on ten rows, is its imports."""
    for count in _ROW_COUNTS:
        with (folder / "rows.jsonl").open("w", encoding="utf-8") as file:
            for number in range(count):
                row = {"prompt": f"Where is my parcel, order {number}?", "completion": "It is on its way to you."}
                file.write(json.dumps(row) + "\n")
        (folder / "recipe.yaml").write_text(f"model: {{name: {MODEL}}}\ndata: {{train: rows.jsonl}}\noutput_dir: runs")
        began, peak = time.monotonic(), 0
        check = psutil.Popen([*TUNEYARD, "check", str(folder / "recipe.yaml")], stdout=subprocess.DEVNULL)
        while check.poll() is None:
            with suppress(psutil.Error):
                # Each process counts its share of the pages that it has in common with others.
                peak = max(peak, sum(one.memory_full_info().pss for one in (check, *check.children())))
                cpu = sum(check.cpu_times()[:4])
            time.sleep(0.5)
        if check.returncode:
            sys.exit("tuneyard check failed.")
        seconds = time.monotonic() - began
        yield {"rows": count, "seconds": round(seconds), "cores": round(cpu / seconds, 1), "gb": round(peak / 1e9, 2)}


def forecasts(folder: Path) -> Iterator[Values]:
    for name, steps in _FORECAST_STEPS.items():
        (own := folder / name).mkdir()
        recipe = write_recipe(WORKS[name](PUBLIC_DATA, own), [f"train.max_steps={steps}"], own)
        check = timed(*TUNEYARD, "check", recipe, "--time", "--json")
        training, keys = _trained(recipe), ("train_seconds", "peak_memory_bytes")
        yield {"work": name} | {key: {"predicted": check[key], "measured": getattr(training, key)} for key in keys}


def batches(folder: Path) -> Iterator[Values]:
    for size in (1, 4):
        training = _trained(write_recipe(WORKS["long_rows"](PUBLIC_DATA, folder), [f"train.batch_size={size}"], folder))
        yield {"batch_size": size, "seconds": training.train_seconds, "gb": round(training.peak_memory_bytes / 1e9, 2)}


def _trained(recipe: Path) -> Training:
    return Run(Path(timed(*TUNEYARD, "run", recipe, "--json")["run_dir"])).finished_training()


def main() -> None:
    parts = {part.__name__: part for part in (runs, preparation, forecasts, batches)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    chosen = parser.parse_args().parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {unknown.pop()}. Choose from {', '.join(parts)}")
    quiet_libraries()
    for name in chosen or parts:
        with tempfile.TemporaryDirectory() as scratch:
            for figures in parts[name](Path(scratch)):
                print(name, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
