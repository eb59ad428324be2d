"""What grpo.py and distill.py share: the prompts, both sides' settings, and the timing of whole steps."""

import csv
import json
import time
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig

from tuneyard.data.inputs import data_files, inputs_key
from tuneyard.methods import load_method, row_format
from tuneyard.models.devices import compute_dtype, current_device
from tuneyard.models.sources import fill_defaults, resolve_start
from tuneyard.recipes import Recipe
from tuneyard.recipes.methods import recipe_class
from tuneyard.store.runs import Run
from tuneyard.worker import prepare
from tuneyard.worker.jobs import PrepareJob, SilentChannel, TrainJob
from tuneyard.worker.train import training_setup

Dialogue = list[dict[str, str]]
Figures = dict[str, Any]
_LOGGED = {"answer_tokens": "completions/mean_length", "equal_groups": "frac_reward_zero_std"}


def banking77(folder: Path, count: int) -> list[Dialogue]:
    names = ", ".join(json.loads((folder / "banking77_categories.json").read_bytes()))
    system = {"role": "system", "content": f"Classify the customer's message. Answer with one of these labels: {names}"}
    with (folder / "banking77_train.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [[system, {"role": "user", "content": row["text"]}] for row in rows[:: len(rows) // count][:count]]


def recipe_for(method: str, settings: Figures, model: str, prompts: list[Dialogue], steps: int, folder: Path) -> Any:
    """Every step has all the prompts. One more step warms up."""
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": turns}) + "\n" for turns in prompts))
    return recipe_class(method).model_validate(
        {
            "output_dir": str(folder),
            "model": {"name": model},
            "data": {"train": str(folder / "rows.jsonl"), "test_fraction": 0, "validation_fraction": 0},
            method: settings,
            "train": {"batch_size": len(prompts), "max_steps": steps + 1},
        }
    )


def stock_settings(recipe: Recipe, steps: int, rows: int, answers: int) -> Figures:
    """For TRL's config. A step has so many `answers`, and a forward pass has `rows` of them."""
    dtype = compute_dtype(recipe.model, current_device())
    return {
        "output_dir": recipe.output_dir,
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": answers // rows,
        "max_steps": steps,
        "learning_rate": recipe.learning_rate,
        "model_init_kwargs": {"dtype": dtype},
        "bf16": dtype == torch.bfloat16,
        "use_cpu": current_device().type == "cpu",
        "activation_checkpointing": False,
        **{"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True},
    }


def theirs(trainer: type, model: str, signal: Any, config: Any, prompts: list[Dialogue]) -> Figures:
    """`signal` is what the model learns from: a reward function, or a teacher."""
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return _timed(trainer(model, signal, config, Dataset.from_dict({"prompt": prompts}), peft_config=lora))


def ours_against(stock: Figures | None, recipe: Recipe) -> Figures:
    """Stock TRL has run first, since Tuneyard changes some settings of the whole process."""
    files, start = data_files(recipe), resolve_start(recipe)
    recipe = fill_defaults(recipe, start)
    key = inputs_key(recipe, start, files, row_format(recipe.method))
    data = prepare.run(PrepareJob(recipe=recipe, start=start, files=files, inputs_key=key), SilentChannel())
    job = TrainJob(recipe=recipe, start=start, data=data, run=Run(Path(recipe.output_dir)))
    # The first step only warms up, as the search does for stock TRL.
    ours = _timed(load_method(recipe.method).trainer(training_setup(job, SilentChannel())), skipped=1)
    if stock is None:
        return {"tuneyard": ours}
    return {"stock": stock, "tuneyard": ours, "speed_up": round(stock["step_seconds"] / ours["step_seconds"], 2)}


def _timed(trainer: Any, skipped: int = 0) -> Figures:
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(watch := _Stopwatch())
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if _LOGGED["answer_tokens"] in entry][skipped:]
    means = {ours: round(mean(step[name] for step in steps), 2) for ours, name in _LOGGED.items() if name in steps[0]}
    return {"step_seconds": round(mean(watch.seconds[skipped:]), 3)} | means


class _Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.monotonic()

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        if args.device.type != "cpu":
            torch.accelerator.synchronize()
        self.seconds.append(time.monotonic() - self._began)
