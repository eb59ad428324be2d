"""Times whole distillation steps, with their generation: Tuneyard against stock TRL at its best settings.

    python benchmarks/distill.py DATA_FOLDER [--steps 2] [--prompts 16]

Both sides get the same banking77 messages in every step, with the labels in the student's and the teacher's prompt.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from step_race import Dialogue, banking77, ours_against, recipe_for, stock_settings, theirs
from trl import DistillationConfig, DistillationTrainer

from tuneyard.models.devices import current_device
from tuneyard.recipes import DistillRecipe


def stock(recipe: DistillRecipe, prompts: list[Dialogue], steps: int, rows: int) -> dict[str, float]:
    """`rows` is the answers in one forward pass. All of a step's answers are generated at once."""
    settings = stock_settings(recipe, steps, rows, len(prompts))
    config = DistillationConfig(
        **settings,
        max_completion_length=recipe.distill.max_new_tokens,
        teacher_model_init_kwargs={"dtype": str(settings["model_init_kwargs"]["dtype"]).removeprefix("torch.")},
    )
    return theirs(DistillationTrainer, recipe.model.name, recipe.teacher, config, prompts)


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
    prompts, distill = (
        banking77(arguments.data, arguments.prompts),
        {"teacher": arguments.teacher, "max_new_tokens": 16},
    )
    with tempfile.TemporaryDirectory() as folder:
        recipe, best = recipe_for("distill", distill, arguments.model, prompts, arguments.steps, Path(folder)), None
        if not arguments.ours_only:
            rows = best_rows(recipe, prompts)
            best = stock(recipe, prompts, arguments.steps, rows) | {"rows": rows}
        print(json.dumps({"prompts": arguments.prompts} | ours_against(best, recipe)))


if __name__ == "__main__":
    main()
