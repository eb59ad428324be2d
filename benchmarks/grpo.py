"""Times whole GRPO steps, with their generation: Tuneyard against stock TRL at its best settings.

    python benchmarks/grpo.py DATA_FOLDER [banking77] [gsm8k] [--steps 2] [--prompts N]

Both sides get the same prompts in every step, and the same reward. That reward differs between nearly any two answers,
so Tuneyard skips no group.
"""

import argparse
import json
import tempfile
import zlib
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from step_race import Dialogue, banking77, ours_against, recipe_for, stock_settings, theirs
from trl import GRPOConfig, GRPOTrainer

from tuneyard.models.devices import current_device
from tuneyard.recipes import GRPORecipe

ANSWERS = 8


def gsm8k(folder: Path, count: int) -> list[Dialogue]:
    with (folder / "gsm8k_train.jsonl").open(encoding="utf-8") as file:
        return [[{"role": "user", "content": json.loads(line)["question"]}] for line in islice(file, count)]


# Each has its prompts, their number in a step, and the longest answer.
WORKLOADS: dict[str, tuple[Callable[[Path, int], list[Dialogue]], int, int]] = {
    "banking77": (banking77, 8, 16),
    "gsm8k": (gsm8k, 4, 256),
}


def checksum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]


def stock(recipe: GRPORecipe, prompts: list[Dialogue], steps: int, limit: int, rows: int, **more: Any) -> Any:
    """`rows` is the answers in one forward pass."""
    settings = stock_settings(recipe, steps, rows, len(prompts) * ANSWERS)
    config = GRPOConfig(**settings, num_generations=ANSWERS, max_completion_length=limit, **more)
    return theirs(GRPOTrainer, recipe.model.name, checksum, config, prompts)


def continuous_batching() -> dict[str, Any]:
    """Left alone on a CPU, its cache would take half of the machine's memory."""
    cache = {"page_size": 32, "num_blocks": 1024, "max_batch_tokens": 512} if current_device().type == "cpu" else None
    return {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": cache}


def best_settings(recipe: GRPORecipe, prompts: list[Dialogue], limit: int) -> dict[str, Any]:
    """The size of a forward pass, then the way of generating, each by one short step."""
    on_cpu = current_device().type == "cpu"
    trial = prompts[:1] if on_cpu else prompts

    def seconds(settings: dict[str, Any]) -> float:
        try:
            return stock(recipe, trial, 1, min(limit, 64), **settings)["step_seconds"]
        except Exception as error:  # a setting may not fit in memory, or may not run on this device
            print(f"Stock TRL with {settings} failed: {error}", flush=True)
            return float("inf")

    sizes = [size for size in ((2, 4, 8) if on_cpu else (8, 16, 32, 64)) if len(trial) * ANSWERS % size == 0]
    stock(recipe, trial, 1, 2, sizes[0])  # warms up
    times = {size: seconds({"rows": size}) for size in sizes}
    plain = {"rows": min(times, key=times.__getitem__)}
    batching = plain | continuous_batching()
    return batching if seconds(batching) < min(times.values()) else plain


def race(name: str, arguments: argparse.Namespace, folder: Path) -> dict[str, Any]:
    read, count, limit = WORKLOADS[name]
    prompts = read(arguments.data, arguments.prompts or count)
    grpo = {"rewards": f"{Path(__file__).absolute()}:checksum", "max_new_tokens": limit}
    recipe, best = recipe_for("grpo", grpo, arguments.model, prompts, arguments.steps, folder), None
    if not arguments.ours_only:
        settings = best_settings(recipe, prompts, limit)
        best = stock(recipe, prompts, arguments.steps, limit, **settings) | settings
    return {"workload": name, "prompts": len(prompts), "max_new_tokens": limit} | ours_against(best, recipe)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="the folder with the banking77 and gsm8k files")
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=2, help="timed steps on each side")
    parser.add_argument("--prompts", type=int, help="prompts in a step")
    parser.add_argument("--ours-only", action="store_true", help="leave stock TRL out")
    arguments = parser.parse_args()
    for name in arguments.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(race(name, arguments, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
