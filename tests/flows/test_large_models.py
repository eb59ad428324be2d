"""Models that are too large for one device are planned from their config. No test has their weights."""

import inspect
from pathlib import Path

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig

from support.steps import Channel, prepare
from support.tiny import make_tokenizer
from tuneyard.errors import UserError
from tuneyard.flows import sft_flow
from tuneyard.models import hardware
from tuneyard.tasks.resolve_model import resolve_model
from tuneyard.worker import fit
from tuneyard.worker.jobs import Fit

RECIPE_70B = Path(__file__).parents[2] / "examples" / "sft" / "gpu" / "llama-70b.yaml"
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}


def without_weights(folder, sizes, family="llama"):
    config = AutoConfig.for_model(
        family, vocab_size=128256, num_key_value_heads=8, max_position_embeddings=8192, **sizes
    )
    config.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def test_the_70b_recipe_fits_the_gpus_that_it_names_and_not_one_of_them(tuneyard, tmp_path):
    arguments = [
        RECIPE_70B,
        f"model.name={without_weights(tmp_path / 'model', LLAMA_70B)}",
        "output_dir=runs",
        "--json",
    ]
    plan = tuneyard("check", *arguments, "compute.strategy=auto", "--gpu", "8xH100").json
    assert (plan["device"], plan["processes"], plan["strategy"]) == ("cuda", 8, "fsdp")
    assert round(plan["total_parameters"] / 1e9) == 71
    # An eighth of 141 GB of weights, at least.
    assert 17.6e9 < plan["peak_memory_bytes"] < 0.8 * plan["available_memory_bytes"] == 64e9
    assert not any("GB" in warning for warning in plan["warnings"])
    alone = tuneyard("check", *arguments, "--gpu", "H100").json
    assert "on one GPU, which has 80.0 GB. Set model.quantization: 4bit, or use more GPUs" in alone["warnings"][-1]


def test_check_gives_only_advice_that_would_help_a_model_of_experts(tuneyard, sft_recipe, tmp_path):
    sft_recipe()
    arguments = ["colours.yaml", f"model.name={without_weights(tmp_path / 'model', LLAMA_1B, 'mixtral')}", "--json"]
    # Its weights take 14.3 GB, of which the experts have 12.9.
    plan = tuneyard("check", *arguments, "--gpu", "15GB").json
    assert plan["warnings"][-1] == "It is unlikely to fit. Use more GPUs or larger ones."
    packed = tuneyard("check", *arguments, "model.quantization=4bit", "--gpu", "H100").json
    assert "model.quantization saves little" in packed["warnings"][-1]


def test_check_warns_when_the_devices_would_mostly_repeat_a_shared_prompt(tuneyard, sft_recipe):
    sft_recipe()
    arguments = ["colours.yaml", "data.system_prompt=" + "You name colours. " * 20, "--gpu", "8xH100", "--json"]
    plan = tuneyard("check", *arguments).json
    assert plan["strategy"] == "ddp" and plan["parallel_efficiency"] < 0.4
    assert "train.batch_size is 8, which is too small for 8 devices" in plan["warnings"][-1]
    unshared = tuneyard("check", *arguments, "compute.share_prefixes=false").json
    assert unshared["parallel_efficiency"] > 0.9 and not any("too small" in text for text in unshared["warnings"])


def test_check_plans_no_sharding_for_a_model_that_a_run_would_not_shard(tuneyard, sft_recipe):
    sft_recipe()
    assert tuneyard("check", "colours.yaml", "--gpu", "2x1GB", "--json").json["strategy"] == "ddp"


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_fetched(
    hub, inline_jobs, sft_recipe, tmp_path, monkeypatch
):
    monkeypatch.setattr(hardware, "memory_bytes", lambda device: 4 * 10**9)
    (without_weights(tmp_path / "model", LLAMA_1B) / "model.safetensors").write_bytes(b"large")
    hub.seed("maker/large", tmp_path / "model")
    with pytest.raises(UserError, match=r"needs about \d+\.\d GB on one process, which has 4\.0 GB"):
        sft_flow(sft_recipe("model.name=maker/large"))
    assert inline_jobs == ["fit"]
    assert try_to_load_from_cache("maker/large", "config.json")
    assert not try_to_load_from_cache("maker/large", "model.safetensors")


@pytest.mark.parametrize(
    ("gigabytes", "asked", "strategy"), [(256, "auto", "auto"), (64, "auto", "fsdp"), (64, "ddp", "ddp")]
)
def test_auto_shards_only_what_does_not_fit(inline_jobs, sft_recipe, tmp_path, monkeypatch, gigabytes, asked, strategy):
    # The weights take 6 GB in float32, and each of eight processes has an eighth of the memory.
    monkeypatch.setattr(hardware, "memory_bytes", lambda device: gigabytes * 10**9)
    model = without_weights(tmp_path / "model", LLAMA_1B)
    recipe, _ = resolve_model(sft_recipe(f"model.name={model}", "compute.processes=8", f"compute.strategy={asked}"))
    assert recipe.compute.strategy == strategy


def test_the_fit_is_checked_once_for_the_same_recipe_and_machine(inline_jobs, sft_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "memory_bytes", lambda device: 64 * 10**9)
    recipe = sft_recipe(f"model.name={without_weights(tmp_path / 'model', LLAMA_1B)}", "compute.processes=8")
    assert [resolve_model(recipe)[0].compute.strategy for _ in range(2)] == ["fsdp", "fsdp"]
    assert inline_jobs == ["fit"]
    monkeypatch.setattr(hardware, "memory_bytes", lambda device: 256 * 10**9)
    monkeypatch.setattr("tuneyard.tasks.resolve_model.usable_memory", lambda: 256 * 10**9)
    assert resolve_model(recipe)[0].compute.strategy == "auto"


def test_only_a_trained_run_of_the_same_size_excuses_a_model_that_does_not_fit(sft_recipe, monkeypatch):
    prepare(sft_recipe("train.max_steps=1", "lora.r=2")).train()
    too_large = Fit(shortage="It needs 99 GB.", sharded=False, on_gpu=False)
    monkeypatch.setattr("tuneyard.tasks.resolve_model.has_large_model", lambda start: True)
    monkeypatch.setattr("tuneyard.tasks.resolve_model._check_fit", lambda *_: too_large)
    assert inspect.unwrap(resolve_model)(sft_recipe("lora.r=2"))[0].lora.r == 2
    for larger in (["lora.r=64"], ["lora.r=2", "lora.enabled=false"], ["lora.r=2", "train.optim=adafactor"]):
        with pytest.raises(UserError, match="99 GB"):
            inspect.unwrap(resolve_model)(sft_recipe(*larger))


def test_a_fit_is_not_remembered_while_torch_cannot_use_the_gpus(sft_recipe, tmp_path, monkeypatch):
    ran, gpus = [], {"0": "GPU-0"}
    monkeypatch.setattr("tuneyard.tasks.resolve_model.run_jobs", lambda jobs, *_: ran.append(fit.run(*jobs, Channel())))
    monkeypatch.setattr("tuneyard.launch.topology.visible_gpus", lambda env: gpus)
    monkeypatch.setattr(hardware, "current_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(hardware, "memory_bytes", lambda device: 64 * 10**9)
    recipe = sft_recipe(f"model.name={without_weights(tmp_path / 'model', LLAMA_1B)}")
    for _ in range(2):
        inspect.unwrap(resolve_model)(recipe)
    assert len(ran) == 2
    gpus.clear()
    for _ in range(2):
        inspect.unwrap(resolve_model)(recipe)
    assert len(ran) == 3
