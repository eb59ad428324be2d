"""Times whole GRPO steps, with their generation: Tuneyard against stock TRL at its best settings.

    python benchmarks/grpo.py DATA_FOLDER [banking77] [gsm8k] [--steps 2] [--prompts N]

Both sides get the same prompts in every step, and the same reward. That reward differs between nearly any two answers,
so Tuneyard skips no group.
"""

import argparse
import csv
import json
import tempfile
import time
import zlib
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from tuneyard.data.inputs import data_files, inputs_key
from tuneyard.methods import load_method, row_format
from tuneyard.models.devices import compute_dtype, current_device
from tuneyard.models.sources import fill_defaults, resolve_start
from tuneyard.recipes import GRPORecipe
from tuneyard.store.runs import Run
from tuneyard.worker import prepare
from tuneyard.worker.jobs import PrepareJob, TrainJob
from tuneyard.worker.train import training_setup

Dialogue = list[dict[str, str]]
ANSWERS = 8


def banking77_system_prompt(folder: Path) -> str:
    names = json.loads((folder / "banking77_categories.json").read_bytes())
    return f"Classify the customer's message. Answer with one of these labels: {', '.join(names)}"


def banking77(folder: Path, count: int) -> list[Dialogue]:
    system = {"role": "system", "content": banking77_system_prompt(folder)}
    with (folder / "banking77_train.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [[system, {"role": "user", "content": row["text"]}] for row in rows[:: len(rows) // count][:count]]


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


class Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.monotonic()

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        if args.device.type != "cpu":
            torch.accelerator.synchronize()
        self.seconds.append(time.monotonic() - self._began)


class Silence:
    def progress(self, progress: Any) -> None:
        pass

    def stop_requested(self) -> bool:
        return False


def timed(trainer: Any, skipped: int = 0) -> dict[str, float]:
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(watch := Stopwatch())
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "reward" in entry][skipped:]
    logged = {"answer_tokens": "completions/mean_length", "equal_groups": "frac_reward_zero_std"}
    means = {ours: round(mean(step[name] for step in steps), 2) for ours, name in logged.items()}
    return {"step_seconds": round(mean(watch.seconds[skipped:]), 2)} | means


def ours(recipe: GRPORecipe) -> dict[str, float]:
    """The first step only warms up, as the search does for stock TRL."""
    files, start = data_files(recipe), resolve_start(recipe)
    recipe = fill_defaults(recipe, start)
    key = inputs_key(recipe, start, files, row_format("grpo"))
    data = prepare.run(PrepareJob(recipe=recipe, start=start, files=files, inputs_key=key), Silence())
    setup = training_setup(TrainJob(recipe=recipe, start=start, data=data, run=Run(Path(recipe.output_dir))), Silence())
    return timed(load_method("grpo").trainer(setup), skipped=1)


def stock(recipe: GRPORecipe, prompts: list[Dialogue], steps: int, limit: int, rows: int, **more: Any) -> Any:
    """`rows` is the answers in one forward pass."""
    dtype = compute_dtype(recipe.model, current_device())
    config = GRPOConfig(
        recipe.output_dir,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=len(prompts) * ANSWERS // rows,
        num_generations=ANSWERS,
        max_completion_length=limit,
        max_steps=steps,
        learning_rate=recipe.learning_rate,
        model_init_kwargs={"dtype": dtype},
        bf16=dtype == torch.bfloat16,
        use_cpu=current_device().type == "cpu",
        activation_checkpointing=False,
        **{"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True} | more,
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    dataset = Dataset.from_dict({"prompt": prompts})
    return timed(GRPOTrainer(recipe.model.name, checksum, config, dataset, peft_config=lora))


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
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": turns}) + "\n" for turns in prompts))
    recipe = GRPORecipe.model_validate(
        {
            "output_dir": str(folder),
            "model": {"name": arguments.model},
            "data": {"train": str(folder / "rows.jsonl"), "test_fraction": 0, "validation_fraction": 0},
            "grpo": {"rewards": f"{Path(__file__).absolute()}:checksum", "max_new_tokens": limit},
            "train": {"batch_size": len(prompts), "max_steps": arguments.steps + 1},
        }
    )
    result: dict[str, Any] = {"workload": name, "prompts": len(prompts), "max_new_tokens": limit}
    if not arguments.ours_only:
        # First, since Tuneyard changes some settings of the whole process.
        settings = best_settings(recipe, prompts, limit)
        result["stock"] = stock(recipe, prompts, arguments.steps, limit, **settings) | settings
    result["tuneyard"] = ours(recipe)
    if "stock" in result:
        result["speed_up"] = round(result["stock"]["step_seconds"] / result["tuneyard"]["step_seconds"], 2)
    return result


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
