"""The commands that crashes.py kills, and the tiny models, rows and recipes that they run on."""

import sys
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

Values = dict[str, Any]
NAME = "tiny"
RUN = ("run", "recipe.yaml")
_PASSING = "gate.tolerance=99", "gate.safeguards=false"
_RELEASES = tuple((*RUN, f"seed={seed}", *_PASSING) for seed in (1, 2, 3))
_WAITING = (*RUN, "seed=4", *_PASSING, "gate.approval=manual")
_GGUF = "export.format=gguf", "evaluate.max_rows=2"


@dataclass(frozen=True)
class Scenario:
    share: int  # of a thousand kills
    kills: int  # that are planned for one command
    command: tuple[str, ...] = RUN  # {run} stands for the last run of `before`, and {line} for the folder of the runs
    before: tuple[tuple[str, ...], ...] = ()  # commands that run undisturbed first
    method: str = "sft"
    on_s3: bool = False
    with_prefect: bool = False
    programs: tuple[str, ...] = ()


SCENARIOS = {
    **{
        method: Scenario(60, 15, method=method)
        for method in ("sft", "vlm", "dpo", "mlm", "speech", "grpo", "distill", "kto", "reward")
    },
    "two-ranks": Scenario(20, 10, (*RUN, "compute.processes=2")),
    "sweep": Scenario(80, 20, ("sweep", "recipe.yaml", "sweep.space.train.learning_rate=[0.01,1e-5,3e-3,1e30]")),
    "retrain": Scenario(60, 15, ("retrain", "recipe.yaml", *_PASSING, "--start-from", "release"), _RELEASES[:2]),
    "promote": Scenario(40, 3, ("promote", "{run}"), (_RELEASES[0], _WAITING)),
    "rollback": Scenario(40, 3, ("rollback", "{line}"), _RELEASES),
    "export": Scenario(30, 3, ("export", "{line}"), _RELEASES[:1]),
    "gguf": Scenario(
        20, 10, (*RUN, *_GGUF), ((*RUN, _GGUF[1]),), programs=("llama-server", "llama-quantize", "ollama")
    ),
    "s3-run": Scenario(70, 14, (*RUN, *_PASSING), _RELEASES[:1], on_s3=True),
    "s3-promote": Scenario(20, 4, ("promote", "{run}"), (_RELEASES[0], _WAITING), on_s3=True),
    "s3-rollback": Scenario(20, 4, ("rollback", "{line}"), _RELEASES, on_s3=True),
    "prefect": Scenario(60, 15, (*RUN, *_PASSING, "hub.merge=true"), _RELEASES[:1], with_prefect=True),
}


def write_recipe(method: str, output_dir: str) -> None:
    """Each has dropout or masking, several epochs and a short last step, so that a wrong resume shows."""
    from support import tiny

    folder = Path.cwd()
    recipe: Values = {
        "method": method,
        "name": NAME,
        "output_dir": output_dir,
        "data": {"train": "rows.jsonl", "validation": "validation.jsonl", "test": "test.jsonl"},
        "train": {"batch_size": 4, "max_steps": 8, "learning_rate": 1e-3, "save_steps": 2, "logging_steps": 1},
        "hub": {"repo_id": NAME},
    }
    if method == "mlm":
        recipe["model"] = {"name": "from-scratch", "config": {"hidden_size": 32, "dropout": 0.1}}
    else:
        recipe |= {"model": {"name": str(_model(method, folder))}, "lora": {"dropout": 0.1}}
    if method in ("sft", "vlm", "dpo", "kto"):
        recipe["evaluate"] = {"max_new_tokens": 3}
    if method == "grpo":
        recipe["grpo"] = {"rewards": "chrf", "num_generations": 2, "max_new_tokens": 4, "beta": 0.1}
    if method == "distill":
        recipe["distill"] = {"teacher": str(tiny.save_model(folder / "teacher", seed=1)), "max_new_tokens": 4}
    if method == "speech":
        recipe["data"] |= {"codec": None, "codebook_size": 16}
    rows = _rows(method, folder, 24)
    for name, part in {"rows": rows[:10], "validation": rows[10:12], "test": rows[12:]}.items():
        tiny.write_rows(folder / f"{name}.jsonl", part)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe), encoding="utf-8")


def _model(method: str, folder: Path) -> Path:
    from support import tiny, tiny_vlm

    return tiny_vlm.tiny_vlm("qwen", folder) if method == "vlm" else tiny.save_model(folder / "base")


def _rows(method: str, folder: Path, count: int) -> list[Values]:
    from support import speech, tiny, tiny_vlm

    if method == "mlm":
        molecules = (files("tuneyard.examples") / "mlm" / "molecules.csv").read_text(encoding="utf-8").split()
        return [{"text": molecule} for molecule in molecules[1 : count + 1]]
    if method == "vlm":
        return tiny_vlm.picture_rows(folder, count)
    if method == "speech":
        return [speech.prepared_row(folder, number) for number in range(count)]
    rows = tiny.colour_rows(count)
    if method in ("dpo", "reward"):
        return [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "It is red."} for row in rows]
    if method == "kto":
        wrong = {"completion": "It is red.", "label": False}
        return [row | (wrong if number % 2 else {"label": True}) for number, row in enumerate(rows)]
    return rows


if __name__ == "__main__":
    write_recipe(*sys.argv[1:])
