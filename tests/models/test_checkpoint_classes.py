"""Checkpoints that hold more than a language model, or hold it packed, and what was trained on them earlier."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from support.families import family_recipe, save_family
from support.steps import prepare, relative_error
from support.tiny import CHATML
from support.tiny_vlm import tiny_vlm
from tuneyard.errors import Interrupted, UserError
from tuneyard.methods.loading import starting_model
from tuneyard.models import adapters, causal_lm
from tuneyard.models.tokenizers import load_tokenizer
from tuneyard.worker.export import export

IDS = torch.arange(10, 34)[None]


def assert_same_logits(model, expected):
    with torch.no_grad():
        found, wanted = (one.eval()(input_ids=IDS).logits for one in (model, expected))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "made_with"),
    [
        ("qwen3_5", AutoModelForImageTextToText),
        ("qwen3_5", AutoModelForCausalLM),
        ("qwen3_5_moe", AutoModelForCausalLM),
        ("llama4", AutoModelForCausalLM),
    ],
)
def test_a_stock_adapter_of_either_class_is_the_same_model_here(family, made_with, tmp_path):
    base = save_family(tmp_path / "base", family, tie_word_embeddings=False)
    stock = made_with.from_pretrained(base)
    embedding, head = (
        next(name for name, module in stock.named_modules() if module is layer)
        for layer in (stock.get_input_embeddings(), stock.get_output_embeddings())
    )
    # Llama 4's tower has a q_proj too.
    lora = {"target_modules": ["q_proj", "o_proj"], "trainable_token_indices": {embedding: [12], head: [13]}}
    stock = get_peft_model(stock, LoraConfig(task_type="CAUSAL_LM", **lora))
    for weights in stock.parameters():
        if weights.requires_grad:
            torch.nn.init.normal_(weights, std=0.1)
    stock.save_pretrained(tmp_path / "adapter")
    prepared = prepare(family_recipe(tmp_path, base, "sft", f"model.adapter={tmp_path}/adapter"))
    ours = starting_model(prepared.recipe, prepared.start, load_tokenizer(base, prepared.recipe))
    assert type(ours.get_base_model()).__name__.endswith("ForConditionalGeneration")
    assert_same_logits(ours, stock)


def as_the_first_releases_trained(patch):
    patch.setattr(causal_lm, "takes_images", lambda config: False)
    patch.setattr(adapters, "lora_targets", lambda *args: {"target_modules": "all-linear"})


@pytest.mark.parametrize(("family", "lora"), [("qwen3_5", True), ("qwen3_5", False), ("qwen3_moe", True)])
def test_a_run_begun_on_the_text_class_or_with_every_expert_resumes_as_it_began(family, lora, tmp_path, monkeypatch):
    base = save_family(tmp_path / "base", family)
    recipe = family_recipe(tmp_path, base, "sft", f"lora.enabled={lora}", "train.max_steps=2")
    whole, stopped = prepare(recipe), prepare(recipe, fresh=True)
    with monkeypatch.context() as patch:
        as_the_first_releases_trained(patch)
        whole.train()
        with pytest.raises(Interrupted):
            stopped.train(stop_after=1)
    assert stopped.train().resumed_from_step == 1
    assert relative_error(stopped.weights(), whole.weights()) == 0
    if lora:
        export(recipe, stopped.start.base, stopped.run.model, tmp_path / "merged")
        trained = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), stopped.run.model)
        assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), trained)


@pytest.mark.parametrize("lora", [True, False])
def test_a_model_trained_on_text_is_released_with_its_image_processor_and_its_class(tmp_path, lora):
    base = tiny_vlm("mistral3", tmp_path.parent)
    prepared = prepare(family_recipe(tmp_path, base, "sft", f"lora.enabled={lora}", "train.max_steps=1"))
    assert prepared.train().reads_images
    export(prepared.recipe, prepared.start.base, prepared.run.model, tmp_path / "merged")
    for folder in [tmp_path / "merged"] + [prepared.run.model] * (not lora):
        ours, theirs = AutoProcessor.from_pretrained(folder), AutoProcessor.from_pretrained(base)
        assert ours.image_processor.to_dict() == theirs.image_processor.to_dict()
        assert ours.tokenizer.eos_token == "<|im_end|>"


def test_a_template_that_only_the_processor_has_is_the_tokenizers(tmp_path):
    base = save_family(tmp_path / "base", "mistral3")
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": "Note. " + CHATML}))
    assert load_tokenizer(base, family_recipe(tmp_path, base, "sft")).chat_template == "Note. " + CHATML


@pytest.fixture
def mxfp4(tmp_path):
    """gpt-oss as it is published, with 4-bit experts, and the same weights unpacked."""
    packed, unpacked = (save_family(tmp_path / name, "gpt_oss") for name in ("packed", "unpacked"))
    weights, plain = (load_file(packed / "model.safetensors") for _ in range(2))
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=torch.Generator().manual_seed(0))
        weights[f"{name}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        weights[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 4, dtype=torch.uint8)
        plain[name] = (torch.cat([magnitudes, -magnitudes])[codes] / 2**4).flatten(2).mT.contiguous()
    for folder, values in ((packed, weights), (unpacked, plain)):
        save_file(values, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_bytes())
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    (packed / "config.json").write_text(json.dumps(config))
    return packed, unpacked


@pytest.mark.parametrize("lora", [True, False])
def test_mxfp4_trains_and_exports_as_its_unpacked_weights_do(tmp_path, mxfp4, lora):
    exports = []
    for base in mxfp4:
        settings = (f"name={base.name}", f"lora.enabled={lora}", "train.max_steps=2", "train.learning_rate=0.01")
        prepared = prepare(family_recipe(tmp_path, base, "sft", *settings))
        prepared.train()
        export(prepared.recipe, prepared.start.base, prepared.run.model, tmp_path / f"{base.name}-merged")
        exports.append(AutoModelForCausalLM.from_pretrained(tmp_path / f"{base.name}-merged"))
    assert not hasattr(exports[0].config, "quantization_config")
    assert relative_error(*(model.state_dict() for model in exports)) == 0


def test_mxfp4_cannot_be_quantised_again(tmp_path, mxfp4):
    with pytest.raises(UserError, match=r"model\.quantization: the model is stored in MXFP4"):
        prepare(family_recipe(tmp_path, mxfp4[0], "sft", "model.quantization=4bit")).train()


def test_gemma_3n_trains_on_4_bit_weights(tmp_path):
    base = save_family(tmp_path / "base", "gemma3n_text")
    prepared = prepare(family_recipe(tmp_path, base, "sft", "model.quantization=4bit", "train.max_steps=1"))
    prepared.train()
    assert all(weights.any() for weights in prepared.weights().values())
