"""Says where a warm training step's time goes, with PyTorch's profiler. It measures a CPU.

python benchmarks/profile_step.py WORK [key=value ...]     # see works.py
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from speed import PUBLIC_DATA, write_recipe
from torch.profiler import ProfilerActivity, profile, schedule
from transformers import TrainerCallback
from works import WORKS

from tuneyard.cli.terminal import print_table, quiet_libraries
from tuneyard.recipes import load_recipe

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.steps import prepare

_PRODUCTS = ("mm", "addmm", "addmm_", "_linear_pointwise", "_mkl_linear")


def kind(event: Any, rank: int | None) -> str:
    name = event.key.rpartition("::")[2]
    if "attention" in name or name in ("bmm", "baddbmm"):
        return "attention"
    if name in _PRODUCTS:
        is_narrow = any(rank in shape for shape in event.input_shapes)
        return "LoRA's narrow products" if is_narrow else "products with the weights and the output head"
    return "other operations" if "::" in event.key and not event.key.startswith("autograd") else "Python and autograd"


def seconds_by_kind(recipe_file: Path) -> Counter[str]:
    """Of the second step, with its collation and its optimizer."""
    prepared = prepare(load_recipe(recipe_file, ["train.max_steps=3"]))
    recipe, trainer = prepared.recipe, prepared.trainer()
    second_step = schedule(wait=0, warmup=1, active=1, repeat=1)

    class NextStep(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            profiler.step()
            control.should_training_stop, control.should_save = state.global_step == 2, False

    trainer.add_callback(NextStep())
    with profile(activities=[ProfilerActivity.CPU], schedule=second_step, record_shapes=True) as profiler:
        trainer.train()
    seconds = Counter[str]()
    for event in profiler.key_averages(group_by_input_shape=True):
        seconds[kind(event, recipe.lora.r if recipe.lora.enabled else None)] += event.self_cpu_time_total / 1e6
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=WORKS)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    quiet_libraries()
    with tempfile.TemporaryDirectory() as scratch:
        values = WORKS[arguments.work](PUBLIC_DATA, Path(scratch))
        seconds = seconds_by_kind(write_recipe(values, arguments.overrides, Path(scratch)))
    rows = [[name, f"{spent:.2f} s", f"{spent / seconds.total():.0%}"] for name, spent in seconds.most_common()]
    print_table(["spent on", "time", "share"], rows)


if __name__ == "__main__":
    main()
