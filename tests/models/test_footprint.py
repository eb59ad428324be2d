import runpy
from pathlib import Path

import pytest
import torch
from transformers import BitsAndBytesConfig

from support.tiny import make_model
from tuneyard.models.adapters import train_on_text
from tuneyard.models.footprint import LIBRARIES, footprint
from tuneyard.models.hardware import Hardware
from tuneyard.models.memory import shortage, with_strategy

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "memory.py"))
LORA = ("lora.r=16", "lora.alpha=32")
SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 8}


@pytest.mark.parametrize(
    ("name", "lora", "checkpointing", "layers"),
    [
        ("Llama-3.1-8B", True, False, 8),
        ("Llama-3.1-8B", False, True, 4),
        ("Gemma-2-9B", True, True, 4),
        ("Qwen3-30B-A3B", True, False, 4),
    ],
)
def test_the_forecast_is_near_a_step_on_fake_tensors(name, lora, checkpointing, layers):
    forecast, measured = BENCHMARK["peaks"](name, lora, checkpointing, layers)
    assert forecast == pytest.approx(measured, rel=0.15)


def shapes(recipe, family="llama", **config):
    with torch.device("meta"):
        return train_on_text(make_model(family, **(SIZES | config)), recipe, [])


def gpus(processes=1, **more):
    return Hardware("cuda", 80 * 10**9, torch.bfloat16, processes, **more)


def test_experts_are_counted_in_16_bits_under_4_bit_quantisation(sft_recipe):
    recipe = sft_recipe(*LORA, "model.quantization=4bit")
    model = shapes(recipe, "qwen3_moe", num_experts=64, moe_intermediate_size=512)
    experts = 8 * 64 * 3 * 1024 * 512
    assert footprint(model, recipe, gpus()).fixed - LIBRARIES == pytest.approx(2 * experts, rel=0.03)


def test_ddp_holds_one_more_float32_copy_of_the_gradients_and_sgd_no_moments(sft_recipe):
    recipe = sft_recipe("lora.enabled=false")
    model = shapes(recipe)
    alone, count = footprint(model, recipe, gpus()).fixed, model.num_parameters()
    assert footprint(model, recipe, gpus(2)).fixed - alone == 4 * count
    assert alone - footprint(model, sft_recipe("lora.enabled=false", "train.optim=sgd"), gpus()).fixed == 8 * count


def test_a_model_that_only_all_gpus_together_can_hold_is_not_refused(sft_recipe):
    recipe = sft_recipe(*LORA)
    # 68B parameters, which take 137 GB.
    model = shapes(recipe, hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64)
    hardware = gpus(8, sharded=True)
    assert shortage(footprint(model, recipe, hardware), recipe, 512, hardware) is None


@pytest.mark.parametrize(
    "stored",
    [BitsAndBytesConfig(load_in_4bit=True), {"load_in_4bit": True}, {"quant_method": "gptq", "bits": 4}],
    ids=["loaded", "from config.json", "gptq"],
)
def test_files_that_are_quantised_already_are_counted_so_and_not_sharded(sft_recipe, stored):
    recipe = sft_recipe(*LORA)
    model, small = shapes(recipe), Hardware("cuda", 10**9, torch.bfloat16, 2)
    expected = footprint(model, sft_recipe(*LORA, "model.quantization=4bit"), small).fixed
    assert footprint(model, recipe, small).fixed > expected and with_strategy(model, recipe, small, False).sharded
    model.config.quantization_config = stored
    assert footprint(model, recipe, small).fixed == expected and not with_strategy(model, recipe, small, False).sharded


@pytest.mark.parametrize(
    ("setting", "sharded", "refused"),
    [
        ("train.optim=sgd", True, True),
        ("train.optim=adafactor", False, True),
        ("train.optim=paged_adamw_32bit", False, False),
        ("train.extra.activation_offloading=true", True, False),
    ],
)
def test_auto_shards_only_where_fsdp_works_and_refuses_only_what_it_can_count(sft_recipe, setting, sharded, refused):
    recipe = sft_recipe("lora.enabled=false", setting)
    model, small = shapes(recipe), Hardware("cuda", 10**9, torch.bfloat16, 2)
    assert with_strategy(model, recipe, small, False).sharded == sharded
    assert bool(shortage(footprint(model, recipe, small), recipe, 64, small)) == refused
