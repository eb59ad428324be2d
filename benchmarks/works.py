"""The works of the speed benchmark, as recipes. A work whose public data set is absent makes its own rows."""

import json
import random
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from tuneyard.doctor.made_rows import answered, made, preferred, system_prompt, text
from tuneyard.models.devices import current_device

Values = dict[str, Any]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def steps(on_cpu: int, on_gpu: int = 40) -> int:
    """On a GPU, a few steps would be mostly warm-up."""
    return on_cpu if current_device().type == "cpu" else on_gpu


def _pairs(folder: Path, prompt: tuple[int, int], answer: tuple[int, int], count: int = 700) -> str:
    return made(folder, count, answered(prompt, answer))


def labels(public: Path, folder: Path) -> Values:
    if (public / "banking77_train.csv").is_file():
        names = json.loads((public / "banking77_categories.json").read_bytes())
        data = {"train": str(public / "banking77_train.csv"), "columns": {"prompt": "text", "completion": "category"}}
    else:
        names = [text(random.Random(number), 2, 4).replace(" ", "_") for number in range(77)]
        data = {"train": _pairs(folder, (5, 25), (3, 7))}
    data["system_prompt"] = f"Classify the customer's message. Answer with one of these labels: {', '.join(names)}"
    return {"data": data | {"max_rows": 2000}, "train": {"batch_size": 16, "max_steps": steps(2)}}


def dialogues(public: Path, folder: Path) -> Values:
    def turns(rng: random.Random) -> list[Values]:
        roles = ["user", "assistant"] * rng.randint(6, 10)
        said = [{"role": role, "content": text(rng, 8, 25)} for role in roles]
        return [{"prompt": said[:at], "completion": said[at]["content"]} for at in range(1, len(said), 2)]

    train = {"batch_size": 16, "max_steps": steps(2), "shuffle_by": "group"}
    return {"data": {"train": made(folder, 100, turns)}, "train": train}


def tools(public: Path, folder: Path) -> Values:
    data = {"train": str(public / "drone_training.jsonl"), "chat_template": "chatml"}
    if not Path(data["train"]).is_file():
        data = {"train": _pairs(folder, (5, 20), (15, 30)), "system_prompt": system_prompt(1000)}
    return {"data": data, "train": {"batch_size": 8, "max_steps": steps(2, 12)}}


def unshared(public: Path, folder: Path) -> Values:
    file = public / "gsm8k_train.jsonl"
    rows = str(file) if file.is_file() else _pairs(folder, (30, 90), (50, 170))
    return {"data": {"train": rows}, "train": {"batch_size": 8, "max_steps": steps(4)}}


def long_rows(public: Path, folder: Path) -> Values:
    rows = made(folder, 40, lambda rng: [{"text": text(rng, 5000, 5000)}])
    return {"data": {"train": rows, "max_length": 4096}, "train": {"batch_size": 1, "max_steps": steps(2)}}


def dpo(public: Path, folder: Path) -> Values:
    file, pairs = public / "dpo_en_demo.json", preferred((20, 200), (50, 300))
    data = {"train": str(file) if file.is_file() else made(folder, 200, pairs), "max_length": 1024}
    return {"method": "dpo", "data": data, "train": {"batch_size": 4, "max_steps": steps(2), "learning_rate": 1e-4}}


def mlm(public: Path, folder: Path) -> Values:
    file = public / "tox21.csv"
    rows = file if file.is_file() else files("tuneyard.examples") / "mlm" / "molecules.csv"
    train = {"batch_size": 32, "max_steps": 200 if file.is_file() else 90}
    return {"method": "mlm", "model": {"name": "from-scratch"}, "data": {"train": str(rows)}, "train": train}


WORKS: dict[str, Callable[[Path, Path], Values]] = {
    work.__name__: work for work in (labels, dialogues, tools, unshared, long_rows, dpo, mlm)
}
