"""Times whole distillation steps, with their generation: Tuneyard against stock TRL at its best settings.

    python benchmarks/distill.py DATA_FOLDER [--steps 2] [--prompts 16]

Both sides get the same banking77 messages in every step, with the labels in the student's and the teacher's prompt.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import transformers
from datasets import Dataset
from grpo import Dialogue, Silence, Stopwatch, banking77
from peft import LoraConfig
from trl import DistillationConfig, DistillationTrainer

from tuneyard.data.inputs import data_files, inputs_key
from tuneyard.methods import load_method, row_format
from tuneyard.models.devices import compute_dtype, current_device
from tuneyard.models.sources import fill_defaults, resolve_start
from tuneyard.recipes import DistillRecipe
from tuneyard.store.runs import Run
from tuneyard.worker import prepare
from tuneyard.worker.jobs import PrepareJob, TrainJob
from tuneyard.worker.train import training_setup


def timed(trainer: Any, skipped: int = 0) -> dict[str, float]:
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(watch := Stopwatch())
    trainer.train()
    lengths = [entry[name] for entry in trainer.state.log_history if (name := "completions/mean_length") in entry]
    return {"step_seconds": round(mean(watch.seconds[skipped:]), 2), "answer_tokens": round(mean(lengths[skipped:]), 2)}


def ours(recipe: DistillRecipe) -> dict[str, float]:
    """The first step only warms up, as the search does for stock TRL."""
    files, start = data_files(recipe), resolve_start(recipe)
    recipe = fill_defaults(recipe, start)
    key = inputs_key(recipe, start, files, row_format("distill"))
    data = prepare.run(PrepareJob(recipe=recipe, start=start, files=files, inputs_key=key), Silence())
    setup = training_setup(TrainJob(recipe=recipe, start=start, data=data, run=Run(Path(recipe.output_dir))), Silence())
    return timed(load_method("distill").trainer(setup), skipped=1)


def stock(recipe: DistillRecipe, prompts: list[Dialogue], steps: int, rows: int) -> dict[str, float]:
    """`rows` is the answers in one forward pass. All of a step's answers are generated at once."""
    dtype = compute_dtype(recipe.model, current_device())
    config = DistillationConfig(
        recipe.output_dir,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=len(prompts) // rows,
        max_completion_length=recipe.distill.max_new_tokens,
        max_steps=steps,
        learning_rate=recipe.learning_rate,
        model_init_kwargs={"dtype": dtype},
        teacher_model_init_kwargs={"dtype": str(dtype).removeprefix("torch.")},
        bf16=dtype == torch.bfloat16,
        use_cpu=current_device().type == "cpu",
        activation_checkpointing=False,
        **{"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True},
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    dataset = Dataset.from_dict({"prompt": prompts})
    return timed(DistillationTrainer(recipe.model.name, recipe.distill.teacher, config, dataset, peft_config=lora))


def best_rows(recipe: DistillRecipe, prompts: list[Dialogue]) -> int:
    """The fastest size of a forward pass, by one short step each."""
    on_cpu = current_device().type == "cpu"
    trial = prompts[:4] if on_cpu else prompts

    def seconds(rows: int) -> float:
        try:
            return stock(recipe, trial, 1, rows)["step_seconds"]
        except torch.OutOfMemoryError:
            return float("inf")

    stock(recipe, trial[:1], 1, 1)  # warms up
    return min((rows for rows in ((1, 2, 4) if on_cpu else (1, 4, 8, 16, 32)) if len(trial) % rows == 0), key=seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="the folder with the banking77 files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--steps", type=int, default=2, help="timed steps on each side")
    parser.add_argument("--prompts", type=int, default=16, help="prompts in a step; a multiple of 4")
    parser.add_argument("--ours-only", action="store_true", help="leave stock TRL out")
    arguments = parser.parse_args()
    prompts, result = banking77(arguments.data, arguments.prompts), {"prompts": arguments.prompts}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.jsonl").write_text("".join(json.dumps({"prompt": turns}) + "\n" for turns in prompts))
        recipe = DistillRecipe.model_validate(
            {
                "output_dir": folder,
                "model": {"name": arguments.model},
                "data": {"train": f"{folder}/rows.jsonl", "test_fraction": 0, "validation_fraction": 0},
                "distill": {"teacher": arguments.teacher, "max_new_tokens": 16},
                "train": {"batch_size": len(prompts), "max_steps": arguments.steps + 1},
            }
        )
        if not arguments.ours_only:
            # First, since Tuneyard changes some settings of the whole process.
            rows = best_rows(recipe, prompts)
            result["stock"] = stock(recipe, prompts, arguments.steps, rows) | {"rows": rows}
        result["tuneyard"] = ours(recipe)
    if "stock" in result:
        result["speed_up"] = round(result["stock"]["step_seconds"] / result["tuneyard"]["step_seconds"], 2)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
