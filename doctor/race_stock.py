"""Stock TRL's side of the race. It runs in a process that has loaded none of our trainers."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from . import stock
from .results import Finding

Values = dict[str, Any]
_SEARCH_SECONDS, _CPU_SEARCH_SECONDS = 40, 15
_LOSS_ERROR = {"float32": 1e-3, "bfloat16": 5e-2, "float16": 5e-2}


def job_file(scratch: Path, name: str) -> Path:
    return scratch / f"race-{name}.json"


def speed(job: Values, flops: float, warm_seconds: float) -> Values:
    """Over the steps after the first. A token counts once for each row that holds it, and padding never."""
    tokens = [_tokens(row) for row in job["rows"]]
    timed = sum(tokens[job["batch_size"] :])
    return {
        "seconds": warm_seconds,
        "tokens_per_second": timed / warm_seconds,
        "matrix_share": flops * timed / sum(tokens) / warm_seconds / job["matrix_flops"],
    }


def _tokens(row: Values) -> int:
    if "input_ids" in row:
        return len(row["input_ids"])
    return 2 * len(row["prompt_ids"]) + len(row["chosen_ids"]) + len(row["rejected_ids"])


def describe(side: Values) -> str:
    return (
        f"{side['tokens_per_second']:,.0f} tokens a second, {side['matrix_share']:.0%} of the matrix rate, "
        f"{side['peak_memory_bytes'] / 2**30:.1f} GiB"
    )


def run(scratch: Path, name: str) -> Finding:
    if not job_file(scratch, name).exists():
        return Finding("skipped", "Stock TRL has nothing to race.")
    job = json.loads(job_file(scratch, name).read_bytes())
    seconds = _CPU_SEARCH_SECONDS if job["device"] == "cpu" else _SEARCH_SECONDS
    search = stock.search(job | {"search_rows": 2 * job["batch_size"]}, "warm_seconds", seconds)
    result = _fastest_that_fits(job, search)
    theirs = speed(job, job["stock_flops"], result["warm_seconds"])
    theirs |= {key: result[key] for key in ("peak_memory_bytes", "loss", "variant")}
    ours = job["figures"]["tuneyard"]
    speedup = ours["tokens_per_second"] / theirs["tokens_per_second"]
    figures = {"stock": theirs | {"tried": search["tried"], "search_complete": search["complete"]}, "speedup": speedup}
    cut = "" if search["complete"] else " before time ran out"
    detail = (
        f"Stock TRL, best of {len(search['tried'])} tried{cut}: {describe(theirs)}. "
        f"Tuneyard is {speedup:.2f} times as fast."
    )
    if not abs(ours["loss"] - theirs["loss"]) <= _LOSS_ERROR[job["dtype"]] * theirs["loss"]:
        differing = f"The last losses differ, {ours['loss']:.4f} against TRL's {theirs['loss']:.4f}."
        return Finding("failed", f"{detail} {differing}", figures=figures)
    return Finding("ok", detail, figures=figures)


def _fastest_that_fits(job: Values, search: Values) -> Values:
    """The search saw only some of the rows, and a longer one may not fit."""
    *faster, slowest = (variant for _, variant in sorted(search["tried"], key=lambda entry: entry[0]))
    for variant in faster:
        with suppress(torch.OutOfMemoryError):
            return stock.train(job, job["rows"], job["batch_size"], variant)
    return stock.train(job, job["rows"], job["batch_size"], slowest)
