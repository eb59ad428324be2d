"""Each rank's peak memory under FSDP on two CPU processes, beside one process's: `python sharded_memory.py`.

A random model of TinyLlama's shape (1.1B parameters, stored in float32) goes through `tuneyard run` with LoRA: it is
loaded, trained, validated, saved and scored. The peak is the most resident memory that Linux saw, libraries included.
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

SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 4, "initializer_range": 0.02}
SETTINGS = ["train.max_steps=2", "train.batch_size=2", "data.validation_fraction=0.1", "evaluate.max_rows=2"]
SETTINGS += ["evaluate.max_new_tokens=2", "train.learning_rate=1e-4"]


def save_model(folder: Path) -> None:
    make_model("llama", 32000, **SHAPE).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def peaks(recipe: Path, *settings: str) -> list[float]:
    """In GB, for each process that held the model."""
    command = [sys.executable, "-c", "from tuneyard.cli.main import main; main()", "run", str(recipe), "--json"]
    env, found = os.environ | {"ACCELERATE_USE_CPU": "true"}, dict[str, float]()
    with subprocess.Popen([*command, *SETTINGS, *settings], env=env, stdout=sys.stderr) as run:
        while run.poll() is None:
            for child in psutil.Process(run.pid).children(recursive=True):
                with suppress(psutil.Error, OSError):
                    mark = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
                    if mark and "tuneyard.worker" in child.cmdline():
                        rank = child.environ().get("RANK", "0")
                        found[rank] = max(found.get(rank, 0), int(mark[1]) * 1024 / 1e9)
            time.sleep(0.2)

    if run.returncode:
        sys.exit(run.returncode)
    return [round(found[rank], 2) for rank in sorted(found)]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        with get_context("spawn").Pool(1) as pool:
            pool.apply(save_model, (model,))
        recipe = write_colours(Path(scratch), model, colour_rows(20))
        sharded = peaks(recipe, "name=sharded", "compute.strategy=fsdp", "compute.processes=2")
        (alone,) = peaks(recipe, "name=alone", "compute.processes=1")
    print(json.dumps({"one_process_gb": alone, "ranks_gb": sharded, "share": round(max(sharded) / alone, 3)}))


if __name__ == "__main__":
    main()
