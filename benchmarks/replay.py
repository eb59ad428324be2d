"""Does replaying general chat reduce what a model forgets while it learns banking77? Prints the scores of three models.

    python benchmarks/replay.py DATA_FOLDER [key=value ...]

They are the starting model, one that is tuned on banking77 alone, and one that is tuned on a mixture. Both see the same
banking77 rows. The pipeline's steps run in this process, so that the starting model is scored once.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from tuneyard.data.inputs import data_files, inputs_key
from tuneyard.data.sets import SetSource, beside_training
from tuneyard.evaluation.grading import apply_metrics
from tuneyard.methods import encoding, row_format
from tuneyard.methods.loading import saved_model, starting_model
from tuneyard.models.cpu.layers import speed_up_layers
from tuneyard.models.sources import fill_defaults, resolve_start
from tuneyard.recipes import Recipe, SFTRecipe
from tuneyard.recipes.loading import build_recipe
from tuneyard.store.identity import open_run
from tuneyard.store.prepared import PreparedRows
from tuneyard.store.records import Progress, Scores
from tuneyard.store.samples import read_sample
from tuneyard.worker import evaluate, prepare, train
from tuneyard.worker.jobs import PrepareJob, TrainJob

HELD_APART = 40  # of the Self-Instruct tasks
OTHER_CHATS = 30


class Silence:
    def progress(self, progress: Progress) -> None:
        pass

    def stop_requested(self) -> bool:
        return False


def write_chats(public: Path, folder: Path) -> None:
    """The rows to replay, a set of their kind, and a set from another source."""
    tasks = (public / "self_instruct_seed_tasks.jsonl").read_text(encoding="utf-8").splitlines(keepends=True)
    random.Random(0).shuffle(tasks)
    (folder / "general.jsonl").write_text("".join(tasks[:HELD_APART]), encoding="utf-8")
    (folder / "chat.jsonl").write_text("".join(tasks[HELD_APART:]), encoding="utf-8")
    pairs = json.loads((public / "dpo_en_demo.json").read_bytes())
    chats = [json.dumps({"conversations": [*pair["conversations"], pair["chosen"]]}) + "\n" for pair in pairs]
    short = [chat for chat in chats if len(chat) < 900]
    (folder / "other.jsonl").write_text("".join(short[:OTHER_CHATS]), encoding="utf-8")


def recipe_of(public: Path, folder: Path, model: str, replay: bool, overrides: list[str]) -> Recipe:
    task = {"path": str(public / "banking77_train.csv"), "max_rows": 640}
    chat = {"path": str(folder / "chat.jsonl"), "weight": 0.1, "columns": {}}
    values = {
        "output_dir": str(folder),
        "model": {"name": model},
        "data": {
            "train": [task, chat] if replay else [task],
            "test": str(public / "banking77_test.csv"),
            "columns": {"prompt": "text", "completion": "category"},
            "validation_fraction": 0,
            "max_length": 256,
        },
        "train": {"learning_rate": 2e-3},
        "evaluate": {
            "max_rows": 300,
            "max_new_tokens": 16,
            "sets": {name: {"data": str(folder / f"{name}.jsonl")} for name in ("general", "other")},
        },
    }
    return build_recipe(SFTRecipe, values, overrides)


def trained(recipe: Recipe) -> TrainJob:
    files, start = data_files(recipe), resolve_start(recipe)
    recipe = fill_defaults(recipe, start)
    key = inputs_key(recipe, start, files, row_format("sft"))
    data = prepare.run(PrepareJob(recipe=recipe, start=start, files=files, inputs_key=key), Silence())
    job = TrainJob(recipe=recipe, start=start, data=data, run=open_run(recipe, start, data))
    if not job.run.training():
        train.run(job, Silence())
    return job


def scored(job: TrainJob, model: Any, tokenizer: Any, with_task: bool = True) -> dict[str, Scores]:
    recipe, encoder = job.recipe, encoding("sft").encoder(job.recipe, tokenizer)
    parts: dict[str, PreparedRows] = {"banking77": job.data} if with_task else {}
    for name in recipe.evaluate.sets:
        source = SetSource.of(recipe, name, row_format("sft"))
        files = source.files(None)
        parts[name] = own = source.prepare(files, source.key(files, job.data.processor), lambda: encoder)
        if beside_training(own, job.data).trained_rows:
            raise SystemExit(f"The set {name} has rows that were trained on.")
    speed_up_layers(model)
    scores = {}
    for name, part in parts.items():
        rows, metrics = read_sample(part, recipe.evaluate.max_rows), ["exact_match"] * (part is job.data)
        raw = evaluate.score_model(recipe, job.start, model, tokenizer, rows, answers="all" if metrics else "none")
        scores[name] = apply_metrics(recipe, raw, rows, metrics)
    return scores


def figure(scores: Scores) -> tuple[str, float]:
    metric = "exact_match" if "exact_match" in scores.metrics else "loss"
    return metric, scores.metrics[metric]


def change(before: Scores, after: Scores) -> str:
    """With its 95% interval, by a paired bootstrap over the rows."""
    metric = figure(after)[0]
    rows = [
        (new.values[metric] - old.values[metric], new.weights.get(metric, 1))
        for old, new in zip(before.rows, after.rows, strict=True)
    ]
    draws = (random.Random(seed).choices(rows, k=len(rows)) for seed in range(2000))
    ends = statistics.quantiles((statistics.fmean(*zip(*draw, strict=True)) for draw in draws), n=40)
    return f"{figure(after)[1] - figure(before)[1]:+.3f} ({ends[0]:+.3f} to {ends[-1]:+.3f}) on {len(rows)} rows"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="the folder with the banking77, Self-Instruct and dpo_en_demo files")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output-dir", type=Path, help="keep the runs here, so that they are reused")
    arguments = parser.parse_intermixed_args()
    public, results = arguments.data.absolute(), {}

    def show(name: str, scores: dict[str, Scores], **more: object) -> None:
        results[name], figures = scores, {part: figure(one) for part, one in scores.items()}
        print(json.dumps({"model": name, **figures, **more, "cpu_seconds": round(time.process_time())}), flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.output_dir or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        write_chats(public, folder)
        for name, replay in (("alone", False), ("mixture", True)):
            job = trained(recipe_of(public, folder, arguments.model, replay, arguments.overrides))
            scores = scored(job, *saved_model(job.recipe, job.start.base, job.run.model))
            sources = [source.model_dump() for source in job.data.summary.sources]
            show(name, scores, steps=job.run.finished_training().steps, sources=sources)
        # It does not know the labels, so it is not asked for them.
        tokenizer = encoding("sft").load_processor(job.data.processor, job.recipe)
        show("start", scored(job, starting_model(job.recipe, job.start, tokenizer), tokenizer, with_task=False))
    for before, after in (("start", "alone"), ("start", "mixture"), ("alone", "mixture")):
        changes = {part: change(scores, results[after][part]) for part, scores in results[before].items()}
        print(json.dumps({"from": before, "to": after, **changes}))


if __name__ == "__main__":
    main()
