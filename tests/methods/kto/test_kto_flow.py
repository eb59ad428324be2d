from pathlib import Path

from transformers import pipeline

from support.hub_server import HubServer
from support.steps import prepare
from support.tiny import colour_rows, write_rows


def test_a_feed_of_votes_continues_from_sft_and_is_released_until_its_votes_are_swapped(
    sft_recipe, kto_recipe, votes, tuneyard, inline_jobs, tmp_path, monkeypatch
):
    sft = prepare(sft_recipe("train.max_steps=1", "data.system_prompt=", rows=colour_rows(8)))
    sft.train()
    kto_recipe(rows=votes(90))
    settings = ["votes.yaml", f"model.adapter={sft.run.folder}", "data.test_fraction=0.5", "train.batch_size=8"]
    with HubServer() as hub:
        hub.connect(monkeypatch)
        result = tuneyard("retrain", *settings, "hub.repo_id=tester/votes", "--json").json
    run, gate = Path(result["run_dir"]), result["gate"]
    assert (gate["metric"], gate["judged"], result["released"]) == ("preference_accuracy", True, True)
    before, after = result["metrics"]["before"], result["metrics"]["after"]
    assert (before["loss"], before["reward_margin"]) == (0.5, 0) and after["loss"] < 0.4
    report = (run / "report.html").read_text(encoding="utf-8").replace("<wbr>", "")
    assert "preference_accuracy" in report and "What colour is the" in report and ">None<" not in report
    assert b"preference_accuracy" in hub.repos["tester/votes"].files()["README.md"]

    question = [{"role": "user", "content": "What colour is the sky?"}]
    write_rows(tmp_path / "ask.jsonl", [{"prompt": question[0]["content"], "completion": "No.", "label": False}])
    (answer,) = tuneyard("predict", "votes", "--file", "ask.jsonl", "--max-new-tokens", 6).lines
    assert tuneyard("export", "votes", "merged").code == 0
    (output,) = pipeline("text-generation", str(tmp_path / "merged"))(question, max_new_tokens=6, do_sample=False)
    assert output["generated_text"][-1]["content"] == answer["prediction"]

    # Training and test rows agree with each other, so only the comparison of the feeds can tell.
    kto_recipe(rows=[row | {"label": not row["label"]} for row in votes(90)])
    swapped = tuneyard("retrain", *settings, "train.max_steps=2", "--json")
    assert "swapped thumbs up and down on 90 of 90 answers" in swapped.out + swapped.err
    assert '"released": false' in swapped.out
