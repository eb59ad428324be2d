import itertools
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from support.steps import prepare, tuneyard_process
from support.tiny import colour_rows, write_rows

HEAVY = {"prefect", "torch", "transformers", "datasets"}


def imported_by(code, cwd):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    done = subprocess.run(
        [sys.executable, "-c", f"{report}; {code}"], cwd=cwd, capture_output=True, text=True, check=True
    )
    return set(done.stderr.split())


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["rows", "rows.jsonl"], ["init", "sft"]])
def test_the_quick_commands_import_no_heavy_library(arguments, tmp_path):
    write_rows(tmp_path / "rows.jsonl", colour_rows(2))
    assert not imported_by(f"from tuneyard.cli.main import main; main({arguments})", tmp_path) & HEAVY


def test_the_flows_import_no_model_library(tmp_path):
    assert imported_by("import tuneyard.flows", tmp_path) & HEAVY == {"prefect"}


def test_an_emoji_survives_a_console_that_is_not_utf8(tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [{"text": "ok 🙂"}])
    done = tuneyard_process("rows", file, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert json.loads(done.stdout) == {"text": "ok 🙂"}


def test_init_guesses_the_columns_and_its_recipe_passes_check(tuneyard, tmp_path, tiny_llama):
    (tmp_path / "my: tickets.csv").write_text(
        "id,text,category\n" + "".join(f"{n},Ticket {n},card\n" for n in range(30))
    )
    assert tuneyard("init", "sft", "--data", "my: tickets.csv").code == 0
    checked = tuneyard("check", "sft.yaml", f"model.name={tiny_llama}", "--json", "--show", 1).json
    text = "<|im_start|>user\nTicket 0<|im_end|>\n<|im_start|>assistant\ncard<|im_end|>"
    assert checked["samples"] == [{"text": text, "trained": ["card<|im_end|>"]}]
    assert tuneyard("init", "sft").code == 2


def test_check_says_why_the_splits_hold_more_rows_than_were_kept(tuneyard, sft_recipe):
    sft_recipe(rows=[{"text": f"Picture {number}. " + "It is blue. " * 20} for number in range(8)])
    plain = ("check", "colours.yaml", "data.max_length=32", "data.system_prompt=null")
    assert "each window" not in tuneyard(*plain).out
    assert "test (each window or repeat of a row counts)" in tuneyard(*plain, "data.long_text=split").out


def test_check_counts_the_rows_and_foretells_the_run(tuneyard, sft_recipe):
    rows = colour_rows(40)
    rows[0]["completion"] = ""
    prepared = prepare(sft_recipe(rows=rows))
    checked = tuneyard("check", "colours.yaml", "--show", 30, "--json").json
    assert (checked["rows_read"], checked["rows_kept"], checked["dropped"]) == (40, 39, {"empty value": 1})
    assert "rows.jsonl, line 1" in checked["warnings"][0]
    assert [sample["trained"] for sample in checked["samples"]] == [
        [f"{row['completion']}<|im_end|>"] for row in rows[1:31]
    ]
    training = prepared.train()
    assert (checked["steps"], checked["trainable_parameters"]) == (training.steps, training.trainable_parameters)
    assert checked["shared_fraction"] == pytest.approx(1 - training.computed_tokens / training.tokens, abs=0.03)
    assert f"[[{rows[1]['completion']}<|im_end|>]]" in tuneyard("check", "colours.yaml").out


def test_check_warns_when_the_gate_would_have_too_few_test_rows(tuneyard, sft_recipe, tmp_path):
    def warning(rows, *overrides):
        write_rows(tmp_path / "held.jsonl", rows)
        checked = tuneyard("check", "colours.yaml", "data.test=held.jsonl", *overrides, "--json").json
        return "".join(one for one in checked["warnings"] if one.startswith("The gate needs 10 distinct test rows"))

    sft_recipe(rows=colour_rows(8))
    ten = colour_rows(10, first=100)
    assert warning(ten) == ""
    assert warning(ten, "evaluate.max_rows=4").endswith("Raise evaluate.max_rows.")
    repeated = warning([*ten[:9], ten[0] | {"completion": "No."}])
    assert "would have 9. Rows of one group" in repeated and repeated.endswith("Add rows to data.test.")


def test_run_then_predict_then_export(tuneyard, sft_recipe, inline_jobs, tmp_path):
    sft_recipe()
    result = tuneyard("run", "colours.yaml", "train.num_train_epochs=5", "--json", "train.learning_rate=5e-3").json
    assert result["metrics"]["after"]["exact_match"] > 0.8
    again = tuneyard("run", "colours.yaml", "train.num_train_epochs=5", "train.learning_rate=5e-3")
    assert f"Nothing changed. The current release is {result['run_id']}." in again.out

    rows = colour_rows(3)
    answers = [row["completion"] for row in rows]
    assert tuneyard("predict", result["run_dir"], rows[0]["prompt"]).out == f"{answers[0]}\n"
    assert tuneyard("predict", "colours", stdin="\n".join(row["prompt"] for row in rows)).out.splitlines() == answers
    asked = write_rows(tmp_path / "asked.jsonl", [{"question": row["prompt"], "id": 7} for row in rows])
    predicted = tuneyard("predict", result["run_id"], "--file", asked).lines
    assert [(row["id"], row["prediction"]) for row in predicted] == [(7, answer) for answer in answers]
    write_rows(asked, [rows[0], {"title": "x"}])
    assert "asked.jsonl, line 2" in tuneyard("predict", "colours", "--file", asked).err

    checkpoint = next((tmp_path / result["run_dir"] / "checkpoints").iterdir())
    for source in ("colours", checkpoint):
        merged = tmp_path / tuneyard("export", source, "--json").json["model_dir"]
        assert {"model.safetensors", "chat_template.jinja"} <= {path.name for path in merged.iterdir()}
    assert tuneyard("export", "colours", tmp_path).code == 2


def test_export_merges_an_adapter_that_was_trained_elsewhere(tuneyard, tiny_llama, tmp_path):
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_llama), LoraConfig(init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "theirs")
    assert tuneyard("export", "theirs", "merged").code == 0
    ids = torch.arange(8)[None]
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(ids).logits, adapted(ids).logits, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.yaml"], "absent.yaml: No such file"),
        (["check", "colours.yaml", "data.train=absent.csv"], "absent.csv does not exist"),
        (["check", "colours.yaml", "model.name=./absent"], "there is no folder"),
        (["check", "colours.yaml", "data.chat_template=absent.jinja"], "there is no file"),
        (["check", "colours.yaml", "batch_size"], "Write key=value"),
        (["predict", "absent"], "absent is not a run"),
        (["predict", "colours"], "Train it with `tuneyard run colours.yaml`. If its runs are not in runs/colours"),
        (["rollback", "colours.yaml"], "colours.yaml has no runs. Train it with `tuneyard run colours.yaml`.\n"),
        (["check", "colours"], "Did you mean colours.yaml?"),
        (["run", "rows.jsonl"], "not a recipe. `tuneyard init sft --data rows.jsonl` writes"),
        (["init", "sfft"], "Did you mean sft?"),
    ],
)
def test_a_mistake_exits_with_2_and_one_plain_message(tuneyard, sft_recipe, arguments, message):
    sft_recipe()
    outcome = tuneyard(*arguments)
    assert (outcome.code, outcome.out, message in outcome.err) == (2, "", True), outcome.err


def test_check_scales_the_timed_steps_to_the_whole_run_and_keeps_nothing(tuneyard, sft_recipe, monkeypatch, tmp_path):
    from tuneyard.worker import trial

    # A clock by which every step takes a second, on rows of one length.
    monkeypatch.setattr(trial, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    sft_recipe(rows=[{"prompt": f"{number} z", "completion": "yes"} for number in range(700, 780)])
    settings = ("data.test_fraction=0", "data.validation_fraction=0", "compute.share_prefixes=false")
    checked = tuneyard("check", "colours.yaml", *settings, "train.num_train_epochs=30", "--time", "--json").json
    assert (checked["steps"], checked["train_seconds"]) == (300, pytest.approx(300, rel=0.02))
    assert not list(tmp_path.glob("runs/colours/*"))


def test_the_advice_after_ctrl_c_does_not_repeat_fresh(tuneyard, monkeypatch):
    def interrupt(arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("tuneyard.cli.run.command", interrupt)
    assert tuneyard("run", "a.yaml").err == "Stopped. The same command goes on from here.\n"
    assert tuneyard("run", "a.yaml", "--fresh").err == "Stopped. The same command without --fresh goes on from here.\n"
