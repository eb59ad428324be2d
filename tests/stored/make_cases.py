"""Stores a finished run of each method but SFT, a sweep, and each verdict: `python tests/stored/make_cases.py`.

It writes `VERSION-cases/`, with a folder for each case. Never change a released version's folder.
"""

import base64
import json
import os
import shutil
import subprocess
import sys
from contextlib import chdir
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import yaml

HERE = Path(__file__).resolve().parent
# Runs record absolute paths, so they are made in a place that says nothing about the machine.
NEUTRAL = Path("/tmp/stored")
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}


def tuneyard(*arguments):
    command = [str(Path(sys.executable).with_name("tuneyard")), *arguments, "--json"]
    printed = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return printed["result"] if arguments[0] == "sweep" else printed


def write_recipe(method, model, data, **sections):
    data = {"train": "rows.jsonl", "validation_fraction": 0.1, "test_fraction": 0.35} | data
    train = {"batch_size": 8, "max_steps": 6, "learning_rate": 0.01, "logging_steps": 3, "save_total_limit": 1}
    values = {"method": method, "output_dir": "runs", "model": model, "data": data, "train": train} | sections
    Path("case.yaml").write_text(yaml.safe_dump(values))


def save_base():
    from support.tiny import make_tokenizer, save_model

    tokenizer = make_tokenizer(eos_token="<|im_end|>")
    save_model(Path("base"), tokenizer=tokenizer, tie_word_embeddings=True, initializer_range=0.3, **SIZES)


def embedded(name, kind):
    """A run on files is identified by their paths, so only one on embedded media can be reused elsewhere."""
    uri = f"data:{kind};base64,{base64.b64encode(Path(name).read_bytes()).decode()}"
    Path(name).unlink()
    return uri


def chat_case(method, reshape, data=None, **sections):
    """`reshape` makes the method's rows from a prompt and its answer."""
    from support.tiny import colour_rows, write_rows

    save_base()
    write_rows(Path("rows.jsonl"), [one for row in colour_rows(48) for one in reshape(**row)])
    defaults = {"lora": {"r": 2}, "evaluate": {"max_new_tokens": 4}}
    write_recipe(method, {"name": "base"}, data or {}, **(defaults | sections))
    return [["run", "case.yaml"]]


def answered(prompt, completion):
    return [{"prompt": prompt, "completion": completion}]


def paired(prompt, completion):
    return [{"prompt": prompt, "chosen": completion, "rejected": "No."}]


def voted(prompt, completion):
    return [{"prompt": prompt, "completion": text, "label": text != "No."} for text in (completion, "No.")]


def dpo():
    return chat_case("dpo", paired)


def kto():
    return chat_case("kto", voted, lora={"r": 2, "variant": "rslora"})


def reward():
    return chat_case("reward", paired, evaluate={})


def grpo():
    return chat_case("grpo", answered, grpo={"rewards": ["chrf"], "num_generations": 2, "max_new_tokens": 4})


def distill():
    from support.tiny import make_tokenizer, save_model

    save_model(Path("teacher"), tokenizer=make_tokenizer(eos_token="<|im_end|>"), tie_word_embeddings=True, **SIZES)
    # A random teacher has nothing to teach, and the case needs a release.
    lenient = {"metric": "loss", "tolerance": 9, "safeguards": False}
    return chat_case("distill", answered, distill={"teacher": "teacher", "max_new_tokens": 4}, gate=lenient)


def sweep():
    """Of DoRA, on a mixture with long documents. One of its three trials is pruned."""
    from support.tiny import write_rows

    write_rows(
        Path("documents.jsonl"), [{"text": f"Page {number}. " + "The sky is blue. " * 30} for number in range(9)]
    )
    data = {"train": ["rows.jsonl", {"path": "documents.jsonl", "weight": 0.2}], "long_text": "split", "max_length": 96}
    space = {"train.learning_rate": [0.01, 0.001, 0.0001]}
    chat_case("sft", answered, data, lora={"r": 2, "variant": "dora"}, sweep={"space": space})
    return [["sweep", "case.yaml"]]


def vlm():
    from support import tiny_vlm
    from support.tiny import write_rows

    tiny_vlm._TEXT |= SIZES
    tiny_vlm.tiny_vlm("smol", Path()).rename("base")
    rows = tiny_vlm.picture_rows(Path(), 40)
    write_rows(Path("rows.jsonl"), [row | {"image": embedded(row["image"], "image/png")} for row in rows])
    write_recipe("vlm", {"name": "base"}, {"max_pixels": 64 * 64}, lora={"r": 2}, evaluate={"max_new_tokens": 4})
    return [["run", "case.yaml"]]


def mlm():
    from support.tiny import write_rows

    molecules = (files("tuneyard.examples") / "mlm" / "molecules.csv").read_text(encoding="utf-8").split()[1:61]
    write_rows(Path("rows.jsonl"), [{"text": molecule} for molecule in molecules])
    write_recipe("mlm", {"name": "from-scratch", "config": SIZES}, {})
    return [["run", "case.yaml"]]


def speech():
    import numpy as np
    import soundfile

    from support.speech import FRAME, prepared_row
    from support.tiny import write_rows

    rows = [prepared_row(Path(), number, frames=7) for number in range(12)]
    for number, row in enumerate(rows):
        # A constant level, which FLAC stores in a few bytes.
        Path(row["user_audio_path"]).unlink()
        soundfile.write("row.flac", np.full(7 * FRAME, 0.1 + number / 50), 24000)
        row["user_audio_path"] = embedded("row.flac", "audio/flac")
    write_rows(Path("rows.jsonl"), rows)
    config = SIZES | {"hidden_size": 8, "num_attention_heads": 2}
    write_recipe("speech", {"name": "from-scratch", "config": config}, {"codec": None, "codebook_size": 16})
    return [["run", "case.yaml"]]


def verdicts():
    """A release, a better one that continues from it and is rolled back, a refused run and a waiting one."""
    from support.tiny import COLOURS, colour_rows, write_rows

    save_base()
    write_rows(Path("rows.jsonl"), colour_rows(40))
    write_rows(Path("more.jsonl"), colour_rows(60))
    write_rows(Path("wrong.jsonl"), colour_rows(40, answers=dict.fromkeys(COLOURS, "Hello there you")))
    write_rows(Path("test.jsonl"), colour_rows(14, first=1000))
    write_recipe("sft", {"name": "base"}, {"test": "test.jsonl"}, lora={"r": 2}, evaluate={"max_new_tokens": 4})
    return [
        ["retrain", "case.yaml"],
        ["retrain", "case.yaml", "data.train=more.jsonl", "--start-from", "release"],
        ["rollback", "case"],
        ["retrain", "case.yaml", "data.train=wrong.jsonl"],
        ["retrain", "case.yaml", "train.max_steps=12", "gate.approval=manual"],
    ]


def store(case):
    results = [(command, tuneyard(*command)) for command in case()]
    statuses = {run["run_id"]: run["status"] for run in tuneyard("runs")["runs"]}
    expected = [
        {
            "command": command,
            "run_id": result["run_id"],
            "status": statuses[result["run_id"]],
            "gate": result["gate"],
            "metrics": result["metrics"],
        }
        for command, result in results
        if command[0] != "rollback"
    ]
    Path("expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    sys.path.insert(0, str(HERE.parent))
    from support.servers import prefect_server_at, unused_port

    target = HERE / f"{version('tuneyard')}-cases"
    if target.exists():
        sys.exit(f"{target} exists. Delete it only if that version has not been released.")
    url = f"http://127.0.0.1:{unused_port()}/api"
    os.environ.update(PREFECT_HOME=str(NEUTRAL / ".prefect"), PREFECT_API_URL=url)
    (NEUTRAL / ".prefect").mkdir(parents=True)
    try:
        with prefect_server_at(url, NEUTRAL / ".prefect"):
            for case in (dpo, kto, reward, grpo, distill, vlm, mlm, speech, sweep, verdicts):
                (NEUTRAL / case.__name__).mkdir()
                with chdir(NEUTRAL / case.__name__):
                    store(case)
        # Its optimizer state alone takes 3 MB. Retraining prunes checkpoints in the same way.
        shutil.rmtree(next(NEUTRAL.glob("speech/runs/*/*/checkpoints")))
        left_out = shutil.ignore_patterns(".prefect", ".cache", "*.lock")
        shutil.copytree(NEUTRAL, target, symlinks=True, ignore=left_out)
        # One case keeps its prepared data, as an upgrade in place does.
        shutil.copytree(NEUTRAL / "dpo/runs/.cache/data", target / "dpo/runs/.cache/data", ignore=left_out)
    finally:
        shutil.rmtree(NEUTRAL)
