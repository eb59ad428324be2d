import re
from pathlib import Path

import pytest

from support.tiny import write_rows

SYSTEM = "You name colours."


def test_a_reward_model_is_trained_released_asked_and_exported(
    reward_recipe, pairs, stock_scores, tiny_llama, tuneyard, inline_jobs, hub, tmp_path
):
    reward_recipe(rows=pairs)
    command = ["run", "quality.yaml", "data.test_fraction=0.3", "data.validation_fraction=0.1", "train.batch_size=8"]
    result = tuneyard(*command, f"data.system_prompt={SYSTEM}", "hub.repo_id=tester/quality", "--json").json
    run, before, after = Path(result["run_dir"]), result["metrics"]["before"], result["metrics"]["after"]
    assert result["gate"]["metric"] == "preference_accuracy" and result["gate"]["judged"] and result["released"]
    assert before["preference_accuracy"] == 0.5 and after["preference_accuracy"] > 0.7
    assert "What colour is the" in (run / "report.html").read_text(encoding="utf-8")

    assert tuneyard("export", "quality", "merged").code == 0
    exchanges = [(pairs[1]["prompt"], pairs[1][side]) for side in ("chosen", "rejected")]
    chosen, rejected = (pytest.approx(one, abs=1e-4) for one in stock_scores(tmp_path / "merged", exchanges, SYSTEM))
    asked = (exchanges[0][0], "--answer", exchanges[0][1])
    assert float(tuneyard("predict", "quality", *asked).out) == chosen
    assert tuneyard("predict", "merged", *asked, "--system", SYSTEM, "--json").json["score"] == chosen
    rows = [
        pairs[1],
        {"prompt": exchanges[1][0], "completion": exchanges[1][1]},
        pairs[1] | {"chosen": exchanges[1][1]},
    ]
    pair, answer, same = tuneyard("predict", "quality", "--file", write_rows(tmp_path / "ask.jsonl", rows)).lines
    assert [pair["chosen_score"], pair["rejected_score"], answer["score"]] == [chosen, rejected, rejected]
    assert (pair["prediction"], same["prediction"]) == ("chosen", "tie")

    card, loaded = hub.repos["tester/quality"].files()["README.md"].decode(), {}
    code = re.search(r"(?s)```python\n(.*?)```", card)[1]
    exec(code.replace("tester/quality", str(run / "model")).replace(tiny_llama.name, str(tiny_llama)), loaded)
    assert stock_scores(run / "model", exchanges, SYSTEM, loaded["model"]) == [chosen, rejected]
    assert "pipeline_tag: text-classification" in card

    for arguments, message in [
        (("predict", "quality", "Sky?"), "Give a PROMPT with --answer"),
        (("predict", tiny_llama, *asked), "--answer is for a reward model"),
        (("export", "quality", "--format", "gguf"), "the method reward cannot be converted"),
        (("check", "quality.yaml", "export.format=gguf"), "the method reward cannot be converted"),
        (("serve", "quality"), "does not chat"),
    ]:
        refused = tuneyard(*arguments)
        assert refused.code and message in refused.err and "Traceback" not in refused.err


def test_init_writes_a_recipe_that_check_reads(tuneyard, tiny_llama, tmp_path):
    (tmp_path / "votes.csv").write_text("task,better,worse\nSky?,Blue.,Red.\nSnow?,White.,White.\n")
    assert tuneyard("init", "reward", "--data", "votes.csv").code == 0
    checked = tuneyard("check", "reward.yaml", f"model.name={tiny_llama}", "--show", 1, "--json").json
    assert (checked["rows_kept"], checked["dropped"]) == (1, {"identical answers": 1})
    assert checked["samples"][0]["trained"] == ["Blue.<|im_end|>\n", "Red.<|im_end|>\n"]
    chosen, rejected = checked["samples"][0]["text"].split("(rejected)")
    assert chosen.startswith("(chosen)") and "Blue." in chosen and "Red." in rejected
    assert checked["shared_fraction"] > 0.3
