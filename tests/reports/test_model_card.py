import os
import subprocess
import sys

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from support.hub_server import HubServer
from support.summaries import COMMIT, MODEL, make_result, make_summary, make_verdict
from tuneyard.recipes import SFTRecipe
from tuneyard.recipes.base import Recipe
from tuneyard.reports.model_card import model_card
from tuneyard.store.records import Metrics, ModelSource, StartingModel

BASICS = {"name": "triage", "model": {"name": MODEL}, "data": {"train": "t.csv"}, "hub": {"repo_id": "tester/triage"}}


def recipe(**changes):
    return SFTRecipe(**BASICS | changes)


def block(card, language):
    (text,) = [token.content for token in MarkdownIt().parse(ModelCard(card).text) if token.info == language]
    return text


@pytest.mark.parametrize(
    ("lora", "merged", "library"), [(True, False, "peft"), (True, True, "transformers"), (False, False, "transformers")]
)
def test_front_matter_and_loading_code_fit_what_is_published(tmp_path, lora, merged, library):
    card = model_card(make_summary(tmp_path, recipe=recipe(lora={"enabled": lora})), merged)
    data = ModelCard(card).data
    assert (data.base_model, data.library_name, data.pipeline_tag) == (MODEL, library, "text-generation")
    assert ("PeftModel" in block(card, "python")) == (library == "peft")


@pytest.mark.parametrize(
    ("method", "tag"),
    [("dpo", "text-generation"), ("vlm", "image-text-to-text"), ("mlm", "fill-mask"), ("speech", "audio-to-audio")],
)
def test_pipeline_tag_follows_the_method(tmp_path, method, tag):
    card = model_card(make_summary(tmp_path, recipe=Recipe(method=method, **BASICS)), merged=False)
    assert ModelCard(card).data.pipeline_tag == tag
    compile(block(card, "python"), "card", "exec")


def test_card_states_the_results_and_the_training(tmp_path):
    card = model_card(make_summary(tmp_path), merged=False)
    for fact in ("| Before | After |", "0.0412", "**passed**", "506 for training", "4,884,480", f"commit {COMMIT}"):
        assert fact in card


def test_run_without_test_rows_is_marked_as_not_judged(tmp_path):
    result = make_result(tmp_path, metrics=Metrics(), gate=make_verdict(judged=False, reason="No rows to compare."))
    card = model_card(make_summary(tmp_path, result=result, before=None, after=None), merged=False)
    assert "not judged" in card and "Before" not in card


def test_card_holds_no_row_of_the_data(tmp_path):
    summary = make_summary(tmp_path)
    for record in (summary.result, summary.data, summary.training, summary.before, summary.after):
        record.warnings.append("A row reads: I was charged twice")
    card = model_card(summary, merged=False)
    assert "charged" not in card and "48200" not in card and "billing" not in card


def test_card_holds_no_local_path_private_url_or_block_name(tmp_path):
    metric = "/secret/my code/score.py:f1"
    local = ModelSource(path="/secret/models/base", commit="abc123")
    summary = make_summary(
        tmp_path,
        start=StartingModel(base=local, adapter=local, tokenizer=local),
        result=make_result(
            tmp_path,
            metrics=Metrics(before={"f1": 0.1}, after={"f1": 0.9}),
            gate=make_verdict(metric="f1", reason="The f1 rose."),
        ),
        recipe=recipe(
            output_dir="/srv/secret",
            model={"name": "/secret/models/base", "adapter": "/secret/old adapter"},
            data={
                "train": ["/secret/my data/*.csv", "s3://secret/a/b.csv?secret=1", "https://secret.example"],
                "system_prompt": "/no_think See https://secret.example/wiki/rules and /secret/docs/faq.md first.",
            },
            train={"extra": {"logging_dir": "C:\\secret\\logs"}},
            evaluate={"metrics": [metric]},
            gate={"metric": "f1"},
            hub={"repo_id": "triage", "token_block": "secret"},
            wandb={"key_block": "secret"},
            compute={"env": {"PROXY": "secret"}},
        ),
    )
    card = model_card(summary, merged=False)
    shown = yaml.safe_load(block(card, "yaml"))
    assert "secret" not in card and str(tmp_path) not in card
    assert ModelCard(card).data.base_model is None
    assert shown["data"]["train"] == ["*.csv", "b.csv", "URL"]
    assert shown["data"]["system_prompt"] == "/no_think See rules and faq.md first."
    assert shown["evaluate"]["metrics"] == ["score.py:f1"]


def test_users_text_stays_text(tmp_path):
    prompt = "Answer in a block:\n```\n<script>alert(1)</script>\n````\n---\n# and/or <b>so</b> 🙂"
    settings = recipe(name="[a](b) _c_", data={"train": "t.csv", "system_prompt": prompt})
    card = model_card(make_summary(tmp_path, recipe=settings), merged=False)
    html = MarkdownIt().render(ModelCard(card).text)
    assert SFTRecipe(**yaml.safe_load(block(card, "yaml"))).data.system_prompt == prompt
    assert "<script>" not in html and "<h1>[a](b) _c_</h1>" in html


PUBLISH = """
import pathlib
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast
from tuneyard.recipes.base import HubSettings
from tuneyard.integrations.hub import push_model

trained = LlamaForCausalLM.from_pretrained("owner/base")
trained.resize_token_embeddings(3)
trained = get_peft_model(trained, LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")).eval()
trained.save_pretrained("model", save_embedding_layers=True)
words = Tokenizer(models.WordLevel({"a": 0, "b": 1, "<new>": 2}, unk_token="a"))
PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("model")
push_model(pathlib.Path("model"), "card", HubSettings(repo_id="triage"), "run1")
"""
COMPARE = """
ids = tokenizer("<new>", return_tensors="pt").input_ids
assert ids.tolist() == [[2]] and model(ids).logits.equal(trained(ids).logits)
"""


def test_loading_code_gives_back_the_published_adapter(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=2, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    settings = recipe(model={"name": "owner/base", "tokenizer": {"special_tokens": ["<new>"]}}, hub={})
    with HubServer() as server:
        commit = server.seed("owner/base", tmp_path / "base").branches["main"][-1].sha
        base = ModelSource(hub_id="owner/base", commit=commit)
        summary = make_summary(tmp_path, recipe=settings, start=StartingModel(base=base, tokenizer=base))
        code = PUBLISH + block(model_card(summary, merged=False, repo_id="tester/triage"), "python") + COMPARE
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | server.env, check=True)


def test_a_model_with_a_tower_that_was_trained_on_text_is_loaded_under_its_own_class(tmp_path):
    summary = make_summary(tmp_path, recipe=recipe())
    assert "base = AutoModelForCausalLM." in block(model_card(summary, merged=False), "python")
    summary.training.reads_images = True
    assert "base = AutoModelForImageTextToText." in block(model_card(summary, merged=False), "python")
