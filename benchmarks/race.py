"""Runs one recipe through Tuneyard and through the stock script, on the same tokens in the same order."""

import csv
import json
import os
import subprocess
import sys
import time
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch

from tuneyard.doctor.device import product_rate
from tuneyard.doctor.stock_job import stock_job
from tuneyard.models.devices import current_device
from tuneyard.store.runs import Run

Values = dict[str, Any]
TUNEYARD = [sys.executable, "-c", "from tuneyard.cli.main import main; main()"]
STOCK = [sys.executable, "-P", str(files("tuneyard.doctor") / "stock.py")]


def timed(*command: object, may_fail: bool = False) -> Values:
    """What a command prints as JSON, and its `command_seconds`."""
    began = time.monotonic()
    # One GPU, since the stock script would otherwise wrap the model in DataParallel.
    env = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, env=env)
    if done.returncode and may_fail:
        return {}
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return json.loads(done.stdout[done.stdout.index("{") :]) | {"command_seconds": time.monotonic() - began}


def say(progress: str) -> None:
    print(time.strftime("%H:%M:%S"), progress, file=sys.stderr, flush=True)


def race(recipe_file: Path, with_defaults: bool = True) -> Values:
    say("Tuneyard is running.")
    ours = timed(*TUNEYARD, "run", recipe_file, "--json")
    run = Run(Path(ours["run_dir"]))
    job, file = stock_job(run), recipe_file.with_name("job.json")
    file.write_text(json.dumps(job), encoding="utf-8")
    one_row = job["batch_size"] == 1 and current_device().type == "cpu"
    say("Looking for the stock script's best settings.")
    search = {"variant": {"activation_checkpointing": False}} if one_row else timed(*STOCK, file, "search")
    training = run.finished_training()
    with run.metrics.open(encoding="utf-8") as metrics:
        loss = float(list(csv.DictReader(metrics))[-1]["loss"])
    say("The stock script is running.")
    searched = timed(*STOCK, file, json.dumps(search["variant"]))
    default = timed(*STOCK, file, "default", may_fail=True) if with_defaults else {}  # it may not fit in memory
    return {
        "hardware": training.hardware,
        "steps": training.steps,
        "batch_size": job["batch_size"],
        "tokens": training.tokens,
        "computed_tokens": training.computed_tokens,
        "product_share": job["flops"] / ours["train_seconds"] / product_rate(getattr(torch, job["dtype"])),
        "tuneyard": {name: ours[name] for name in ("train_seconds", "command_seconds")}
        | {"peak_memory_bytes": training.peak_memory_bytes, "loss": loss},
        "search": search.get("tried", []),
        "searched": searched,
        # The search sees only a sample of the rows, so the defaults can still beat what it chose.
        "best": min(filter(None, (searched, default)), key=lambda side: side["train_seconds"]),
        "default": default,
    }
