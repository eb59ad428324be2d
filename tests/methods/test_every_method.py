"""What must hold for each of the five methods."""

import json
import os
import shutil
from dataclasses import replace

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, BertConfig, BertForMaskedLM

from support.speech import speech_recipe
from support.steps import Channel, prepare, relative_error, weights_in
from support.tiny import colour_rows, make_tokenizer, save_model, write_colours, write_rows
from support.tiny_vlm import FAMILIES, picture_rows, vlm_recipe
from tuneyard.methods import load_method
from tuneyard.methods.loading import saved_model
from tuneyard.recipes import load_recipe
from tuneyard.recipes.loading import dump_recipe
from tuneyard.worker import evaluate
from tuneyard.worker.export import export

METHODS = ("sft", "dpo", "vlm", "mlm", "speech")
SHORT = ("train.max_steps=2", "evaluate.max_rows=4")


def recipe_of(method, folder, *overrides, **config):
    overrides = (*SHORT, *overrides)
    if method == "vlm":
        rows = picture_rows(folder, 12)
        return vlm_recipe(folder, next(iter(FAMILIES)), rows, "data.test_fraction=0.4", *overrides)
    base = folder / "base"
    if method == "mlm":
        tokenizer = make_tokenizer(None, mask_token="<mask>", pad_token="<pad>")
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        bert = BertForMaskedLM(BertConfig(vocab_size=len(tokenizer), **sizes))
        torch.nn.init.normal_(bert.get_output_embeddings().bias)
        bert.save_pretrained(base)
        tokenizer.save_pretrained(base)
        write_rows(folder / "rows.jsonl", [{"text": row["prompt"]} for row in colour_rows(40)])
        values = {"method": "mlm", "output_dir": "runs", "model": {"name": "base"}, "lora": {"enabled": True}}
        (folder / "mlm.yaml").write_text(
            yaml.safe_dump(values | {"data": {"train": "rows.jsonl", "test_fraction": 0.3}})
        )
        return load_recipe(folder / "mlm.yaml", overrides)
    save_model(base, **config)
    if method == "speech":
        return speech_recipe(folder, base, *overrides)
    rows = colour_rows(40)
    if method == "dpo":
        rows = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "Hello"} for row in rows]
    return load_recipe(write_colours(folder, base, rows), [f"method={method}", *overrides])


@pytest.fixture(scope="module", params=METHODS)
def trained(request, tmp_path_factory):
    """An adapter with a metric of the user's, and its export, made under a umask that lets the group read."""
    folder = tmp_path_factory.mktemp(request.param)
    (folder / "own.py").write_text("def nothing(prediction, reference):\n    return None\n")
    before = os.umask(0o027)
    try:
        prepared = prepare(recipe_of(request.param, folder, f"evaluate.metrics={folder}/own.py:nothing"))
        prepared.train()
        export(prepared.recipe, prepared.start.base, prepared.run.model, prepared.run.merged_model)
    finally:
        os.umask(before)
    return prepared


def test_the_umask_decides_who_reads_models_checkpoints_and_exports(trained):
    for folder in (trained.run.model, trained.run.checkpoints, trained.run.merged_model):
        modes = {file.name: file.stat().st_mode & 0o777 for file in folder.rglob("*") if file.is_file()}
        assert any(name.endswith(".safetensors") for name in modes)
        assert modes == dict.fromkeys(modes, 0o640)


def test_an_adapter_outside_its_run_is_exported_as_its_own_class(trained, tuneyard, tmp_path):
    shutil.copytree(trained.run.model, tmp_path / "adapter")
    outcome = tuneyard("export", "adapter", "merged")
    assert outcome.code == 0, outcome.err
    ours, runs = (
        json.loads((at / "config.json").read_text()) for at in (tmp_path / "merged", trained.run.merged_model)
    )
    assert ours["architectures"] == runs["architectures"]
    assert relative_error(weights_in(tmp_path / "merged"), weights_in(trained.run.merged_model)) < 1e-6


def test_a_metric_that_gives_no_number_is_named_and_each_of_its_calls_is_a_sign_of_life(trained, monkeypatch):
    from tuneyard.evaluation import heartbeat

    beats = []
    monkeypatch.setattr(heartbeat, "listeners", [lambda: beats.append(1)])
    before, after = trained.evaluate()
    assert any("nothing returned None" in warning for warning in after.warnings)
    assert len(beats) >= len(before.rows) + len(after.rows) > 0


@pytest.mark.parametrize("method", METHODS)
def test_both_sides_of_a_tied_embedding_are_trained_whole_scored_and_merged(method, tmp_path):
    saved = "word_embeddings,decoder" if method == "mlm" else "embed_tokens,lm_head"
    tied = ["model.config.tie_word_embeddings=true"] if method == "vlm" else []
    recipe = recipe_of(method, tmp_path, f"lora.modules_to_save=[{saved}]", *tied, tie_word_embeddings=True)
    prepared = prepare(recipe)
    prepared.train()
    before, after = prepared.evaluate()
    assert after.metrics["loss"] != before.metrics["loss"]
    export(prepared.recipe, prepared.start.base, prepared.run.model, tmp_path / "merged")
    folders, ids = (tmp_path / "merged", prepared.run.model), torch.arange(9)[None]
    merged, ours = (saved_model(prepared.recipe, prepared.start.base, folder)[0] for folder in folders)
    if method == "speech":
        merged, ours = merged.language_model, ours.language_model
    torch.testing.assert_close(merged(ids).logits, ours(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("method", "lora"), [("sft", False), ("sft", True), ("dpo", False), ("speech", False)])
def test_generation_settings_that_have_no_effect_do_not_stop_a_save(method, lora, tmp_path):
    recipe = recipe_of(method, tmp_path, f"lora.enabled={lora}")
    file = tmp_path / "base" / "generation_config.json"
    settings = {"temperature": 0.6, "top_p": 0.9, "length_penalty": 2.0, "repetition_penalty": 1.1}
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    prepared = prepare(recipe)
    assert prepared.train().steps == 2
    export(prepared.recipe, prepared.start.base, prepared.run.model, tmp_path / "merged")
    if method != "speech":
        served = AutoModelForCausalLM.from_pretrained(tmp_path / "merged").generation_config
        assert (bool(served.do_sample), served.repetition_penalty) == (False, 1.1)


def test_the_commonest_token_is_that_of_all_rows_however_they_are_shared_out(tmp_path, monkeypatch):
    recipe = recipe_of("mlm", tmp_path, f"data.test={tmp_path}/test.jsonl")
    write_rows(tmp_path / "test.jsonl", [{"text": " sky" * 60}, {"text": " snow" * 30}])
    prepared, method, seen = prepare(recipe), load_method("mlm"), []

    def score(scoring):
        seen.extend(method.score(replace(scoring, rows=[row]))[0] for row in scoring.rows)
        return method.score(scoring)

    monkeypatch.setattr(evaluate, "load_method", lambda name: replace(method, score=score))
    job = prepared.scoring_job()
    evaluate._score_parts(job, "starting model", job.plan.parts, Channel())
    assert [row.values["commonest_token_accuracy"] for row in seen] == [1, 0]


@pytest.mark.parametrize("method", METHODS)
def test_check_forecasts_the_time_of_training(method, tuneyard, tmp_path):
    (tmp_path / "timed.yaml").write_text(dump_recipe(recipe_of(method, tmp_path, "train.max_steps=4")))
    assert tuneyard("check", "timed.yaml", "--time", "--json").json["train_seconds"] is not None
