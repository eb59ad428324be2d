"""DoRA and rsLoRA, held to stock TRL and PEFT."""

import copy
import json
import math

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

from support.benchmarks import benchmark
from support.steps import prepare, relative_error, weights_in
from support.tiny import colour_rows, make_model
from tuneyard.errors import Interrupted, UserError
from tuneyard.methods.loading import saved_model
from tuneyard.models import dora
from tuneyard.models.adapters import train_on_text
from tuneyard.models.cpu.layers import speed_up_layers
from tuneyard.models.loading import Loading, load_pretrained
from tuneyard.models.sampling import Sampling, sample
from tuneyard.patches import keep_trainable_layout
from tuneyard.worker.export import export

VARIANTS = ["dora", "rslora"]
NO_SPLITS = ("data.test_fraction=0", "data.validation_fraction=0")
LORA = ("lora.r=4", "lora.alpha=8")
IDS = torch.randint(0, 300, (2, 12), generator=torch.Generator().manual_seed(0))


def stock_adapter(model, **options):
    """One that changes the model. DoRA's lengths are no longer those of its rows, and no bias is zero."""
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM", **options)
    model = get_peft_model(model, config)
    for name, weights in model.named_parameters():
        if "magnitude" in name or name.endswith("base_layer.bias"):
            weights.data += 0.2 * torch.rand_like(weights)
    return model


def by_layer(folder):
    return {name.removesuffix(".weight"): values for name, values in weights_in(folder).items()}


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


@pytest.mark.parametrize("variant", VARIANTS)
def test_steps_with_shared_prefixes_end_at_stock_trls_weights(sft_recipe, tiny_llama, tmp_path, variant):
    settings = ("train.num_train_epochs=2", "train.learning_rate=1e-3", "compute.micro_batch_tokens=90")
    ours = prepare(sft_recipe(*NO_SPLITS, *settings, f"lora.variant={variant}", rows=colour_rows(21)))
    trainer = ours.trainer()
    start = {name: weights.clone() for name, weights in trainer.model.state_dict().items() if "magnitude" in name}
    rows = [trainer.collate(trainer.items_of(record)) for record in trainer.train_dataset]
    examples = Dataset.from_list([{key: row[key][0].tolist() for key in ("input_ids", "labels")} for row in rows])
    training = ours.train()

    same = {"per_device_train_batch_size": 8, "num_train_epochs": 2, "learning_rate": 1e-3}
    args = SFTConfig(str(tmp_path / "trl"), **same, bf16=False, use_cpu=True, save_strategy="no", report_to="none")
    adapter = LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM", **{f"use_{variant}": True}
    )
    stock = SFTTrainer(str(tiny_llama), args, train_dataset=examples, peft_config=adapter)
    stock.train()
    stock.save_model(str(tmp_path / "trl"))

    assert training.computed_tokens < 0.7 * training.tokens
    # DoRA's lengths start near 1, where they would hide the error of all that is learned.
    start = {name.removesuffix(".default.weight"): lengths for name, lengths in start.items()}
    assert len(start) == 14 * (variant == "dora")
    found, expected = (
        {name: values - start.get(name, 0) for name, values in by_layer(folder).items()}
        for folder in (ours.run.model, tmp_path / "trl")
    )
    assert relative_error(found, expected) < 2e-5


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_stopped_run_ends_with_the_same_bits_and_is_served_and_merged_as_trained(sft_recipe, tmp_path, variant):
    settings = (*NO_SPLITS, f"lora.variant={variant}", "lora.dropout=0.1", "train.max_steps=4")
    straight, stopped = (prepare(sft_recipe(*settings, f"name={name}", rows=colour_rows(20))) for name in "ab")
    straight.train()
    with pytest.raises(Interrupted):
        stopped.train(stop_after=2)
    assert stopped.train().resumed_from_step == 2
    assert relative_error(stopped.weights(), straight.weights()) == 0

    ours = saved_model(stopped.recipe, stopped.start.base, stopped.run.model)[0]
    speed_up_layers(ours)
    export(stopped.recipe, stopped.start.base, stopped.run.model, tmp_path / "merged")
    for folder in (stopped.run.model, tmp_path / "merged"):
        stock = AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(logits(stock), logits(ours), atol=1e-4, rtol=1e-4)

    checkpoint = f"train.resume_from_checkpoint={stopped.run.checkpoints / 'checkpoint-4'}"
    with pytest.raises(UserError, match=f"is plain, but train.resume_from_checkpoint was made with {variant}"):
        prepare(sft_recipe(checkpoint))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "dropout", "bits"),
    [("qwen2", 0, "none"), ("qwen2", 0.3, "none"), ("gpt2", 0, "none"), ("llama", 0, "4bit"), ("llama", 0, "8bit")],
)
def test_doras_gradients_are_pefts(family, dropout, bits, tmp_path):
    make_model(family).save_pretrained(tmp_path)

    def gradients(change):
        model = load_pretrained(AutoModelForCausalLM, Loading(tmp_path, torch.device("cpu"), torch.float32, bits))
        change(model := stock_adapter(model, use_dora=True, lora_dropout=dropout).train())
        model(IDS, labels=IDS).loss.backward()
        return {name: weights.grad for name, weights in model.named_parameters() if weights.requires_grad}

    assert 0 < relative_error(gradients(speed_up_layers), gradients(lambda model: None)) < 1e-4


@pytest.mark.parametrize("variant", VARIANTS)
def test_decoding_on_packed_weights_gives_pefts_tokens_and_measures_each_weight_once(variant, monkeypatch):
    model, measured = stock_adapter(make_model("qwen2"), **{f"use_{variant}": True}).eval(), []
    expected = model.generate(input_ids=IDS[:1], max_new_tokens=40)[0, 12:].tolist()
    row_lengths = dora.row_lengths
    monkeypatch.setattr(dora, "row_lengths", lambda *given: measured.append(1) or row_lengths(*given))
    speed_up_layers(model)
    assert sample(model, IDS[:1].tolist(), [0], 40, Sampling(0, stop_tokens=[]), 2048)[0].tokens == expected
    assert len(measured) == 14 * (variant == "dora")


def test_the_lengths_are_measured_again_once_the_adapter_has_changed():
    stock = stock_adapter(make_model(), use_dora=True).eval()
    ours = copy.deepcopy(stock)
    speed_up_layers(ours)
    sample(ours, IDS[:1].tolist(), [0], 2, Sampling(0, stop_tokens=[]), 2048)
    for model in (stock, ours):
        for name, weights in model.named_parameters():
            weights.data *= 2 if "lora_B" in name else 1
    torch.testing.assert_close(logits(ours), logits(stock), atol=1e-4, rtol=1e-4)


def test_in_16_bits_a_new_dora_adapter_leaves_the_model_as_it_is(sft_recipe):
    base = make_model().bfloat16()
    model = train_on_text(copy.deepcopy(base), sft_recipe(*LORA, "lora.variant=dora"), [])
    speed_up_layers(base), speed_up_layers(model)
    assert torch.equal(logits(model), logits(base))


def test_dora_on_8_bits_takes_more_than_one_step(sft_recipe):
    settings = ("lora.variant=dora", "model.quantization=8bit", "train.max_steps=2")
    assert prepare(sft_recipe(*NO_SPLITS, *settings, rows=colour_rows(16))).train().steps == 2


def test_dora_on_4_bits_trains_and_merges_into_rows_of_the_trained_lengths(sft_recipe, tiny_llama, tmp_path):
    prepared = prepare(sft_recipe(*NO_SPLITS, "lora.variant=dora", "model.quantization=4bit", "train.max_steps=2"))
    prepared.train()
    packed = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    base = AutoModelForCausalLM.from_pretrained(
        tiny_llama, quantization_config=BitsAndBytesConfig(**packed), device_map="cpu"
    )
    keep_trainable_layout(base)
    ours = saved_model(prepared.recipe, prepared.start.base, prepared.run.model)[0]
    speed_up_layers(ours)
    stock = PeftModel.from_pretrained(base, prepared.run.model)
    torch.testing.assert_close(logits(ours), logits(stock), atol=1e-3, rtol=1e-3)
    export(prepared.recipe, prepared.start.base, prepared.run.model, tmp_path / "merged")
    name = "model.layers.0.self_attn.q_proj"
    lengths = weights_in(tmp_path / "merged")[f"{name}.weight"].norm(dim=1)
    torch.testing.assert_close(lengths, by_layer(prepared.run.model)[f"base_model.model.{name}.lora_magnitude_vector"])


@pytest.mark.parametrize("variants", [[], ["dora"], ["rslora"], ["dora", "rslora"]], ids=str)
def test_a_stock_adapter_is_continued_as_what_it_is(sft_recipe, tiny_llama, tmp_path, variants):
    stock = stock_adapter(AutoModelForCausalLM.from_pretrained(tiny_llama), **{f"use_{one}": True for one in variants})
    stock.save_pretrained(tmp_path / "adapter")
    named = f"model.adapter={tmp_path / 'adapter'}"
    prepared = prepare(sft_recipe(named))
    assert prepared.recipe.lora.variant == [*variants, "plain"][0]
    model = prepared.trainer().model.eval()
    torch.testing.assert_close(logits(model), logits(stock.eval()), atol=1e-4, rtol=1e-4)
    assert all(weights.requires_grad == ("lora_" in name) for name, weights in model.named_parameters())
    for variant in ("plain", *VARIANTS):
        if variant in (variants or ["plain"]):
            assert prepare(sft_recipe(named, f"lora.variant={variant}")).run.id == prepared.run.id
        else:
            with pytest.raises(UserError, match=f"lora.variant is {variant}, but model.adapter was made with"):
                prepare(sft_recipe(named, f"lora.variant={variant}"))


def test_dpo_from_a_dora_adapter_measures_against_that_adapter(sft_recipe, tiny_llama, tmp_path):
    stock_adapter(AutoModelForCausalLM.from_pretrained(tiny_llama), use_dora=True).save_pretrained(tmp_path / "adapter")
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "No."} for row in colour_rows(8)]
    settings = ("method=dpo", f"model.adapter={tmp_path / 'adapter'}", "train.max_steps=2")
    prepared = prepare(sft_recipe(*NO_SPLITS, *settings, rows=pairs))
    prepared.train()
    state = json.loads((prepared.run.checkpoints / "checkpoint-2" / "trainer_state.json").read_text())
    first, second = (entry["loss"] for entry in state["log_history"])
    assert second < first == pytest.approx(math.log(2), abs=1e-5)


def test_each_variant_is_a_run_of_its_own_and_plain_is_the_default(sft_recipe):
    runs = [prepare(sft_recipe(f"lora.variant={variant}")).run for variant in ("null", "plain", *VARIANTS)]
    assert runs[0].id == runs[1].id and len({run.id for run in runs}) == 3
    assert runs[1].info().identity["lora"] == {"r": 16, "alpha": 32}


def test_dora_is_refused_on_routed_experts_and_on_a_row_of_zeros(sft_recipe):
    recipe = sft_recipe(*LORA, "lora.variant=dora", "lora.target_modules=[all-linear,experts]")
    with pytest.raises(UserError, match="routed experts take no DoRA"):
        train_on_text(make_model("qwen3_moe", num_experts=4, moe_intermediate_size=8), recipe, [])
    pruned = make_model()
    pruned.model.layers[1].mlp.up_proj.weight.data[5] = 0
    with pytest.raises(UserError, match=r"model\.layers\.1\.mlp\.up_proj has a row of zeros"):
        train_on_text(pruned, sft_recipe(*LORA, "lora.variant=dora"), [])


def test_doras_memory_forecast_is_near_a_step_on_fake_tensors():
    forecast, measured = benchmark("memory").peaks("Llama-3.1-8B", True, False, 8, variant="dora")
    assert forecast == pytest.approx(measured, rel=0.1)
