"""Does GRPO raise banking77's exact match after a short SFT? Prints it before and after, on the official test rows.

    python benchmarks/grpo_after_sft.py DATA_FOLDER [--output-dir FOLDER] [key=value ...]

The overrides go to the GRPO run.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

TUNEYARD = [sys.executable, "-c", "from tuneyard.cli.main import main; main()"]
SFT_STEPS = 24


def recipes(data: Path, model_name: str) -> dict[str, dict[str, Any]]:
    names = json.loads((data / "banking77_categories.json").read_bytes())
    rows = {
        "train": str(data / "banking77_train.csv"),
        "columns": {"prompt": "text", "completion": "category"},
        "system_prompt": f"Classify the customer's message. Answer with one of these labels: {', '.join(names)}",
        "validation_fraction": 0,
    }
    model = {"name": model_name}
    return {
        # Without test rows it is not scored. The GRPO run scores it as its starting model.
        "sft": {
            "model": model,
            "data": rows | {"test_fraction": 0},
            "train": {"batch_size": 16, "max_steps": SFT_STEPS, "learning_rate": 1e-3},
        },
        "grpo": {
            "seed": 1,  # other prompts than those of the SFT steps
            "model": model,
            "data": rows | {"test": str(data / "banking77_test.csv")},
            "grpo": {"rewards": ["exact_match"], "max_new_tokens": 16},
            "train": {"batch_size": 16, "max_steps": 24, "learning_rate": 2e-4},
            "evaluate": {"max_rows": 500},
        },
    }


def run(method: str, values: dict[str, Any], folder: Path, *overrides: str) -> dict[str, Any]:
    file = folder / f"banking77-{method}.yaml"
    file.write_text(yaml.safe_dump({"method": method, "output_dir": "."} | values), encoding="utf-8")
    done = subprocess.run([*TUNEYARD, "run", file, *overrides, "--json"], stdout=subprocess.PIPE, check=False)
    return json.loads(done.stdout) if done.stdout else sys.exit(done.returncode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="the folder with the banking77 files")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output-dir", type=Path, help="keep the runs here, so that the SFT run is reused")
    arguments = parser.parse_intermixed_args()
    values = recipes(arguments.data.absolute(), arguments.model)
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.output_dir or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        sft = run("sft", values["sft"], folder)
        grpo = run("grpo", values["grpo"], folder, f"model.adapter={sft['run_dir']}", *arguments.overrides)
    exact_match = {side: grpo["metrics"][side]["exact_match"] for side in ("before", "after")}
    print(json.dumps({"exact_match": exact_match, "gate": grpo["gate"]["reason"]}, indent=2))


if __name__ == "__main__":
    main()
