"""What all-linear stands for on models with experts, towers and state-space layers."""

import warnings

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from support.families import family_recipe, make_family, save_family, stock_class
from support.steps import prepare
from tuneyard.errors import UserError
from tuneyard.models.adapters import count_parameters, train_on_text
from tuneyard.recipes import SFTRecipe
from tuneyard.worker.export import export


def adapted(model, *targets):
    lora = {"r": 16, "alpha": 32} | ({"target_modules": targets} if targets else {})
    return train_on_text(model, SFTRecipe(model={"name": "any"}, data={"train": "none"}, lora=lora), [])


def layers_with_adapters(model):
    return {name.partition(".lora_")[0] for name, weights in model.named_parameters() if weights.requires_grad}


def test_the_default_adapter_of_qwen3_30b_a3b_is_on_attention_alone():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen3MoeConfig(num_hidden_layers=48, head_dim=128))
    trainable, total = count_parameters(adapted(model))
    assert round(total.total() / 1e9, 1) == 30.5
    # Queries and the output are 2048 x 4096, keys and values 2048 x 512.
    assert trainable.total() == 48 * 16 * 2 * ((2048 + 4096) + (2048 + 512))


@pytest.mark.parametrize(
    ("family", "left_out", "kept"),
    [
        ("llama4", ("router", "vision_model"), "shared_expert.down_proj"),
        ("qwen3_5_moe", ("mlp.gate", "shared_expert_gate", ".experts", "visual"), "shared_expert.down_proj"),
        ("granitemoehybrid", ("router", "mamba.out_proj"), "mamba.in_proj"),
        ("gemma3n_text", (".altup.",), "laurel.linear_left"),
    ],
)
def test_all_linear_leaves_out_routers_towers_and_layers_that_are_never_called(family, left_out, kept):
    names = " ".join(layers_with_adapters(adapted(make_family(family))))
    assert kept in names
    assert [part for part in left_out if part in names] == []


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_next"])
def test_stock_peft_does_not_take_a_shared_experts_adapter_for_the_routed_ones(family, tmp_path):
    """With 20 layers or more to name, PEFT shortens their names, and reads a bare down_proj as the routed experts'."""
    deep = {"num_hidden_layers": 6} | ({"layer_types": None} if family == "qwen3_next" else {})
    ours = adapted(make_family(family, **deep))
    ours.save_pretrained(tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found (missing|unexpected) adapter keys")
        stock = PeftModel.from_pretrained(make_family(family, **deep), tmp_path, is_trainable=True)
    assert layers_with_adapters(stock) == layers_with_adapters(ours)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4"])
def test_naming_the_experts_trains_them_and_the_export_holds_that(family, tmp_path):
    base = save_family(tmp_path / "base", family)
    settings = ("lora.target_modules=[all-linear,experts]", "train.max_steps=2", "train.learning_rate=0.02")
    prepared = prepare(family_recipe(tmp_path, base, "sft", *settings))
    prepared.train()
    export(prepared.recipe, prepared.start.base, prepared.run.model, tmp_path / "merged")
    merged, stock = (stock_class(family).from_pretrained(folder) for folder in (tmp_path / "merged", base))
    moved = {name for name, old in stock.named_parameters() if not torch.equal(old, merged.get_parameter(name))}
    assert {name.rpartition(".")[2] for name in moved if ".experts." in name} == {"gate_up_proj", "down_proj"}
    assert any("q_proj" in name for name in moved)
    assert not any("router" in name or "mlp.gate." in name for name in moved)
    ids, adapter = torch.arange(10, 30)[None], PeftModel.from_pretrained(stock, prepared.run.model)
    torch.testing.assert_close(merged(ids).logits, adapter(input_ids=ids).logits, atol=1e-4, rtol=1e-4)


def test_a_router_that_peft_cannot_wrap_is_refused_by_name():
    with pytest.raises(UserError, match=r"lora\.target_modules: this model's router"):
        adapted(make_family("llama4"), "q_proj", "router")
