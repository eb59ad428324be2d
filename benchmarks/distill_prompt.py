"""Does a student without banking77's label list learn from a teacher that has it? Prints their exact match.

    python benchmarks/distill_prompt.py DATA_FOLDER [--output-dir FOLDER] [key=value ...]

The teacher is the same small model after a short SFT with the list in its prompt. The student gets messages without
their labels, and learns on its own samples. The scores are on the official test rows. The overrides go to the student.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

from grpo_after_sft import recipes, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="the folder with the banking77 files")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--output-dir", type=Path, help="keep the runs here, so that the teacher is reused")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_intermixed_args()
    data = arguments.data.absolute()
    sft, scored = recipes(data, arguments.model)["sft"], {"max_rows": 200, "max_new_tokens": 16}
    test = str(data / "banking77_test.csv")
    with tempfile.TemporaryDirectory() as scratch, (data / "banking77_train.csv").open(encoding="utf-8") as file:
        folder = arguments.output_dir or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        lines = (json.dumps({"text": row["text"], "category": ""}) + "\n" for row in csv.DictReader(file))
        (folder / "messages.jsonl").write_text("".join(lines), encoding="utf-8")
        teacher = run("sft", sft | {"data": sft["data"] | {"test": test}, "evaluate": scored}, folder)
        short = "Classify the customer's message."
        values = {
            "seed": 1,  # other messages than those of the teacher's steps
            "model": sft["model"],
            "data": sft["data"] | {"train": "messages.jsonl", "test": test, "system_prompt": short},
            "distill": {"teacher": teacher["run_dir"], "system_prompt": sft["data"]["system_prompt"]}
            | {"max_new_tokens": 16, "beta": 0},
            "train": {"batch_size": 16, "max_steps": 40, "learning_rate": 2e-3},
            "evaluate": scored,
        }
        student = run("distill", values, folder, *arguments.overrides)
    names = ("exact_match", "teacher_match", "teacher_loss")
    result = {side: {name: student["metrics"][side][name] for name in names} for side in ("before", "after")}
    print(
        json.dumps({"teacher's exact_match": teacher["metrics"]["after"]["exact_match"], "student": result}, indent=2)
    )


if __name__ == "__main__":
    main()
