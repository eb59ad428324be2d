"""Does the default sweep match or beat the default settings on BANKING77, and in how many steps?

    python benchmarks/sweep.py DATA_FOLDER [--output-dir FOLDER] [key=value ...]

The recipe is small enough for a CPU: short prompts without the list of labels, and few steps and held-out rows.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml


def recipe(data: Path, model_name: str) -> dict[str, Any]:
    """It has no `sweep` section, and the default learning rate."""
    return {
        "output_dir": ".",
        "model": {"name": model_name},
        "data": {
            "train": str(data / "banking77_train.csv"),
            "test": str(data / "banking77_test.csv"),
            "columns": {"prompt": "text", "completion": "category"},
            "system_prompt": "Name the intent.",
            "validation_fraction": 0.005,
        },
        "train": {"batch_size": 8, "max_steps": 32, "eval_steps": 32},
        "evaluate": {"max_rows": 50, "max_new_tokens": 12},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="the folder with the banking77 files")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output-dir", type=Path, help="keep the runs and the report here")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        file = (arguments.output_dir or Path(scratch)) / "banking77.yaml"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(yaml.safe_dump(recipe(arguments.data.absolute(), arguments.model)), encoding="utf-8")
        command = [sys.executable, "-m", "tuneyard.cli.main", "sweep", file, *arguments.overrides, "--json"]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    sweep = json.loads(done.stdout) if done.stdout else sys.exit(done.returncode)
    sides = {name: sweep["trials"][sweep[name] - 1] for name in ("baseline", "winner") if sweep[name]}
    found = {name: trial["settings"] | {sweep["metric"]: trial["score"]} for name, trial in sides.items()}
    found |= {name: sweep[name] for name in ("rows", "steps", "unpruned_steps")}
    print(json.dumps(found | {"test": sweep["result"]["metrics"]["after"]}, indent=2))


if __name__ == "__main__":
    main()
