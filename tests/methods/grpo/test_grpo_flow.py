import csv
import json
import runpy
from importlib.resources import files
from pathlib import Path

import pytest
from prefect.blocks.system import Secret

from support.chat_server import chat_server
from support.killer import without_drawing
from support.steps import prepare
from support.tiny import colour_rows, write_rows

NO_VOWELS = """
def vowels(prediction, reference):
    return sum(letter in "aeiou" for letter in prediction)

def plain(prediction, reference):
    return -vowels(prediction, reference)
"""


def test_a_model_is_trained_judged_by_its_reward_released_and_retrained(
    grpo_recipe, stopping_llama, tuneyard, inline_jobs, tmp_path, monkeypatch
):
    rows = [row if number % 2 else {"prompt": row["prompt"]} for number, row in enumerate(colour_rows(50))]
    grpo_recipe(rows=rows, code=NO_VOWELS)
    write_rows(tmp_path / "general.jsonl", colour_rows(12, first=100))
    settings = "method=grpo grpo.rewards=[own:plain,exact_match] grpo.max_new_tokens=8 train.max_steps=6"
    general = "evaluate.sets.general={data: general.jsonl, tolerance: 9}"
    command = [
        "colours.yaml",
        *settings.split(),
        "data.test_fraction=0.4",
        "evaluate.metrics=own:vowels",
        general,
        "--json",
    ]
    result = tuneyard("run", *command).json
    before, after = result["metrics"]["before"], result["metrics"]["after"]
    assert (result["gate"]["metric"], result["gate"]["judged"], result["released"]) == ("reward", True, True)
    assert before["reward"] == before["plain"] < after["reward"] and "loss" not in after
    assert any(check["metric"] == "loss" for check in result["gate"]["checks"])
    run = Path(result["run_dir"])
    report = (run / "report.html").read_text(encoding="utf-8")
    assert "What colour is the" in report and "Loss by step" not in report
    assert [report.count(f'"{title} by step"') for title in ("Reward", "Answer length", "Entropy")] == [2, 2, 2]
    (exploited,) = (warning for warning in result["warnings"] if "exploiting the reward" in warning)
    assert "vowels got worse" in exploited and exploited in report

    without_drawing(monkeypatch.setattr)
    inline_jobs.clear()
    assert tuneyard("run", *command, "grpo.timeout=9").json["cached"] and not inline_jobs
    compared = tuneyard("eval", run, stopping_llama, "--json").json["models"]
    assert [model["metrics"]["reward"] for model in compared] == [after["reward"], before["reward"]]
    assert tuneyard("export", "colours", "merged").code == 0
    answers = [tuneyard("predict", model, "Hello", "--max-new-tokens", 8).out for model in ("colours", "merged")]
    assert answers[0] == answers[1] != ""

    with (tmp_path / "own.py").open("a") as file:
        file.write("\n# edited\n")
    edited = tuneyard("retrain", *command).json
    assert not edited["cached"] and edited["run_dir"] != result["run_dir"] and edited["gate"]["judged"]


def test_a_judge_at_an_endpoint_rewards_training_and_the_test_rows(grpo_recipe, tuneyard, inline_jobs, tmp_path):
    def grade(body):
        answer = body["messages"][-1]["content"].partition("<answer>\n")[2].partition("\n</answer>")[0]
        return json.dumps({"reason": "Its length.", "grade": len(answer) % 5 + 1})

    Secret(value="grpo-judge-key").save("grpo-judge", overwrite=True)
    grpo_recipe(rows=colour_rows(12))
    with chat_server(grade, key="grpo-judge-key") as server:
        settings = "method=grpo grpo.rewards=[judge,own:letters] grpo.reward_weights=[3,1] grpo.max_new_tokens=4"
        settings += " grpo.num_generations=2 train.max_steps=1 train.batch_size=3 data.test_fraction=0.4 --json"
        judge = f"evaluate.judge={{model: m, base_url: '{server.url}', rubric: Long., key_block: grpo-judge}}"
        result = tuneyard("run", "colours.yaml", judge, *settings.split()).json
    with Path(result["run_dir"], "metrics.csv").open() as file:
        step = {name.removeprefix("rewards/"): float(value or 0) for name, value in next(csv.DictReader(file)).items()}
    for values in (step, result["metrics"]["after"]):
        assert values["judge"] > 0 and values["reward"] == pytest.approx(3 * values["judge"] + values["letters"])


def test_a_local_judge_rewards_training(grpo_recipe, tiny_llama, monkeypatch):
    from tuneyard.methods.chat import local_judge
    from tuneyard.models.generation import Answer

    # A random model gives no grade.
    monkeypatch.setattr(
        local_judge, "generate", lambda model, _, prompts, *rest: [Answer(" 4}", True, 2)] * len(prompts)
    )
    monkeypatch.setattr(local_judge, "token_ids", lambda tokenizer, text: [1])
    judge = f"evaluate.judge={{model: {tiny_llama}, rubric: Kind.}}"
    ours = prepare(grpo_recipe("grpo.rewards=judge", judge, "train.max_steps=1"))
    ours.train()
    assert next(csv.DictReader(ours.run.metrics.read_text().splitlines()))["reward"] == "0.75"


def test_init_writes_a_recipe_that_check_reads(tuneyard, tiny_llama, tmp_path):
    (tmp_path / "asks.csv").write_text("text,category\nMy card is lost.,cards\nWhere is my money?,transfers\n")
    assert tuneyard("init", "grpo", "--data", "asks.csv").code == 0
    command = ["check", "grpo.yaml", f"model.name={tiny_llama}", "grpo.max_new_tokens=4", "--show", 1, "--json"]
    checked = tuneyard(*command).json
    assert checked["rows_kept"] == 2 and checked["shared_fraction"] > 0.6
    assert checked["samples"][0]["text"].endswith("My card is lost.<|im_end|>\n<|im_start|>assistant\n")
    assert checked["rewards"] == {"references": 1, "empty answers": 0, "junk": 0, "copies of the question": 0}
    assert not any("rewards" in warning for warning in checked["warnings"])
    (tmp_path / "own.py").write_text("def long(prediction, reference):\n    return len(prediction) > 3")
    warned = tuneyard(*command[:-1], "grpo.rewards=own:long").out
    assert "scores junk and copies of the question at least as well as the references" in warned
    refused = tuneyard(*command, "grpo.rewards=missing:score")
    assert (refused.code, "grpo.rewards: importing missing failed" in refused.err) == (2, True)


def test_the_examples_rows_are_what_its_generator_writes():
    folder = files("tuneyard.examples") / "grpo"
    rows = [json.loads(line) for line in (folder / "messages.jsonl").read_text(encoding="utf-8").splitlines()]
    assert runpy.run_path(str(folder / "make_messages.py"))["make_messages"]() == rows
