"""Each rank's peak memory under FSDP on two CPU processes, beside one process's: `python sharded_memory.py`.

A random model of TinyLlama's shape (1.1B parameters, in bfloat16 files) goes through `tuneyard run` with LoRA in
float32: it is loaded, trained, validated, saved and scored. Both figures include the libraries. `peak` is the most
resident memory that Linux saw. `unmapped` leaves out the pages of files, and is sampled five times a second.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.tiny import colour_rows, make_model, make_tokenizer, write_colours

SHAPE: dict[str, float] = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 4, "initializer_range": 0.02}
SETTINGS = ["train.max_steps=1", "train.batch_size=2", "data.validation_fraction=0.1", "evaluate.max_rows=2"]
SETTINGS += ["evaluate.max_new_tokens=1", "train.learning_rate=1e-4", "compute.share_prefixes=false"]
FIELDS = {"peak": "VmHWM", "unmapped": "RssAnon"}


def save_model(folder: Path) -> None:
    make_model("llama", 32000, **SHAPE).bfloat16().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def peaks(recipe: Path, *settings: str) -> dict[str, float]:
    """In GB, for the process that needed most."""
    command = [sys.executable, "-c", "from tuneyard.cli.main import main; main()", "run", str(recipe), "--json"]
    env, found = os.environ | {"ACCELERATE_USE_CPU": "true"}, dict.fromkeys(FIELDS, 0.0)
    with subprocess.Popen([*command, *SETTINGS, *settings], env=env, stdout=sys.stderr) as run:
        while run.poll() is None:
            for child in psutil.Process(run.pid).children(recursive=True):
                with suppress(psutil.Error, OSError):
                    status = Path(f"/proc/{child.pid}/status").read_text()
                    for name, field in FIELDS.items():
                        if size := re.search(rf"{field}:\s*(\d+)", status):
                            found[name] = max(found[name], round(int(size[1]) * 1024 / 1e9, 2))
            time.sleep(0.2)

    if run.returncode:
        sys.exit(run.returncode)
    print(settings, found, file=sys.stderr)
    return found


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        with get_context("spawn").Pool(1) as pool:
            pool.apply(save_model, (model,))
        recipe = write_colours(Path(scratch), model, colour_rows(20))
        sharded = peaks(recipe, "name=sharded", "compute.strategy=fsdp", "compute.processes=2")
        alone = peaks(recipe, "name=alone", "compute.processes=1")
    shares = {name: round(sharded[name] / alone[name], 2) for name in FIELDS}
    print(json.dumps({"one_process_gb": alone, "largest_rank_gb": sharded, "share": shares}))


if __name__ == "__main__":
    main()
