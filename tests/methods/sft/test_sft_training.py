import csv
import json
import shutil

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, pipeline
from trl import SFTConfig, SFTTrainer

from support.ranks import train_on_ranks
from support.steps import prepare, relative_error, weights_in
from support.tiny import COLOURS, colour_rows, make_model, make_tokenizer, save_model, write_rows
from tuneyard.errors import Interrupted, TuneyardError, UserError
from tuneyard.methods.loading import saved_model
from tuneyard.worker.export import export

NO_SPLITS = ("data.test_fraction=0", "data.validation_fraction=0")
SYSTEM = {"role": "system", "content": "You name colours."}
UNEVEN = [
    {"prompt": f"Row {number}", "completion": "z" * (length - 1)} for number, length in enumerate([2, 5, 40, 90, 7])
]


def history(prepared, column):
    with prepared.run.metrics.open() as file:
        return {int(row["step"]): float(row[column]) for row in csv.DictReader(file) if row[column]}


@pytest.mark.parametrize("lora", [True, False])
def test_several_steps_end_at_stock_trls_weights(sft_recipe, tiny_llama, tmp_path, lora):
    rows = colour_rows(21)
    settings = (
        "train.num_train_epochs=2",
        "train.learning_rate=1e-3",
        "train.weight_decay=0.1",
        "train.warmup_steps=2",
    )
    ours = prepare(
        sft_recipe(*NO_SPLITS, *settings, f"lora.enabled={lora}", "compute.micro_batch_tokens=90", rows=rows)
    )
    training = ours.train()

    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    examples = []
    for row in rows:
        messages = [SYSTEM, {"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(row["completion"] + "<|im_end|>")
        examples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    args = SFTConfig(
        str(tmp_path / "trl"),
        per_device_train_batch_size=8,
        num_train_epochs=2,
        learning_rate=1e-3,
        weight_decay=0.1,
        warmup_steps=2,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None
    stock = SFTTrainer(str(tiny_llama), args, train_dataset=Dataset.from_list(examples), peft_config=adapter)
    stock.train()
    stock.save_model(str(tmp_path / "trl"))

    assert training.steps == 6
    assert training.computed_tokens < 0.7 * training.tokens
    for column in ("loss", "mean_token_accuracy"):
        theirs = [entry[column] for entry in stock.state.log_history if "loss" in entry]
        assert list(history(ours, column).values()) == pytest.approx(theirs, rel=1e-5)
    assert relative_error(ours.weights(), weights_in(tmp_path / "trl")) < 1e-5


def test_uneven_answers_give_one_result_however_a_step_is_cut_and_on_two_processes(sft_recipe, warm_python):
    # Plain SGD without clipping, since Adam would hide a wrongly scaled gradient. The last step has one row.
    settings = (*NO_SPLITS, "train.batch_size=4", "train.optim=sgd", "train.max_grad_norm=0", "train.learning_rate=0.5")

    def run(name, *overrides):
        return prepare(sft_recipe(*settings, "train.max_steps=4", f"name={name}", *overrides, rows=UNEVEN))

    whole = run("whole", "compute.share_prefixes=false")
    whole.train()
    single = run("single", "compute.micro_batch_tokens=1", "compute.activation_checkpointing=true")
    single.train()
    two = run("two", "compute.processes=2")
    assert "2 ×" in train_on_ranks(warm_python, two).hardware
    for other in (single, two):
        assert history(other, "grad_norm") == pytest.approx(history(whole, "grad_norm"), rel=1e-5)
        assert history(other, "loss") == pytest.approx(history(whole, "loss"), rel=1e-5)
        assert relative_error(other.weights(), whole.weights()) < 1e-5


def test_the_end_token_carries_loss_when_it_is_also_the_pad_token(sft_recipe, tmp_path):
    tokenizer = make_tokenizer(eos_token="<|im_end|>", pad_token="<|im_end|>")
    prepared = prepare(
        sft_recipe(f"model.name={save_model(tmp_path / 'm', tokenizer=tokenizer)}", *NO_SPLITS, rows=UNEVEN)
    )
    trainer = prepared.trainer()
    labels = trainer.collate([item for row in trainer.train_dataset for item in trainer.batch_items(row, 0)])["labels"]
    assert (labels != -100).sum(dim=1).tolist() == [2, 5, 40, 90, 7]
    assert (labels == tokenizer.pad_token_id).sum(dim=1).tolist() == [1] * 5


@pytest.mark.parametrize("lora", [True, False])
def test_a_run_stopped_in_its_second_epoch_ends_with_the_same_bits(sft_recipe, lora):
    settings = ("train.num_train_epochs=3", "lora.dropout=0.1", f"lora.enabled={lora}", "train.eval_steps=4")
    straight, stopped = (prepare(sft_recipe(*settings, f"name={name}", rows=colour_rows(50))) for name in "ab")
    straight.train()
    for step in (6, 7):
        with pytest.raises(Interrupted, match=f"step {step}"):
            stopped.train(stop_after=step)
    # The newest checkpoint is cut short, as by a kill during a copy.
    (stopped.run.checkpoints / "checkpoint-7" / "optimizer.pt").write_bytes(b"cut")
    assert stopped.train().resumed_from_step == 6
    assert relative_error(stopped.weights(), straight.weights()) == 0
    assert history(stopped, "loss") == history(straight, "loss")


def test_early_stopping_keeps_the_best_checkpoint_and_a_finished_run_takes_no_further_step(sft_recipe, tmp_path):
    wrong = write_rows(tmp_path / "wrong.jsonl", colour_rows(12, 500, dict.fromkeys(COLOURS, "Hello there you")))
    settings = (f"data.validation={wrong}", "train.max_steps=60", "train.eval_steps=2", "train.save_total_limit=1")
    prepared = prepare(sft_recipe(*settings, "train.early_stopping_patience=3"))
    training = prepared.train()
    losses = history(prepared, "eval_loss")
    best = min(losses, key=losses.get)
    assert (training.kept_step, training.steps, training.stopped_early) == (best, best + 6, True)
    assert {path.name for path in prepared.run.checkpoints.iterdir()} == {f"checkpoint-{n}" for n in (best, best + 6)}
    assert relative_error(prepared.weights(), weights_in(prepared.run.checkpoints / f"checkpoint-{best}")) == 0
    shutil.rmtree(prepared.run.model)
    assert prepared.train().model_hash == training.model_hash
    assert (
        prepare(sft_recipe(*settings, "train.early_stopping_patience=3", "train.keep=last")).train().kept_step
        == best + 6
    )


def test_the_validation_loss_is_the_mean_over_the_validation_tokens(sft_recipe, tmp_path):
    held_out = write_rows(tmp_path / "held.jsonl", UNEVEN)
    prepared = prepare(
        sft_recipe(f"data.validation={held_out}", f"data.test={held_out}", "train.max_steps=2", "evaluate.metrics=[]")
    )
    prepared.train()
    model = AutoPeftModelForCausalLM.from_pretrained(prepared.run.model)
    trainer = prepared.trainer()
    batch = trainer.collate([item for row in trainer.eval_dataset for item in trainer.batch_items(row, None)])
    expected = model(**batch).loss.item()
    assert history(prepared, "eval_loss")[2] == pytest.approx(expected, rel=1e-5)
    assert prepared.evaluate()[1].metrics["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_loss_that_is_not_a_number_stops_the_run_at_its_step(sft_recipe):
    prepared = prepare(sft_recipe("train.learning_rate=1e30", "train.optim=sgd", "train.max_grad_norm=0"))
    with pytest.raises(TuneyardError, match=r"NaN or infinite at step [23]\b"):
        prepared.train()
    assert not prepared.run.model.exists()


@pytest.mark.parametrize("lora", [True, False])
def test_a_stock_pipeline_on_the_saved_folder_answers_as_our_evaluation_did(sft_recipe, lora):
    prepared = prepare(sft_recipe("train.num_train_epochs=5", f"lora.enabled={lora}", "train.learning_rate=5e-3"))
    prepared.train()
    before, after = prepared.evaluate()
    assert (before.metrics["exact_match"], after.metrics["stop_rate"]) == (0, 1)
    assert after.metrics["exact_match"] > 0.8
    generator = pipeline("text-generation", str(prepared.run.model), device="cpu")
    for row in after.rows[:4]:
        chat = generator([SYSTEM, {"role": "user", "content": row.prompt}], do_sample=False, max_new_tokens=20)
        assert chat[0]["generated_text"][-1]["content"] == row.answer


@pytest.mark.parametrize("tied", [True, False])
def test_a_base_model_learns_added_turn_tokens_and_the_adapter_reloads_with_them(sft_recipe, tmp_path, tied):
    base = save_model(tmp_path / "base", tokenizer=make_tokenizer(None, markers=()), tie_word_embeddings=tied)
    prepared = prepare(
        sft_recipe(f"model.name={base}", "model.tokenizer.special_tokens=[<|x|>]", "train.num_train_epochs=4")
    )
    prepared.train()
    before, after = prepared.evaluate()
    assert (before.metrics["stop_rate"], after.metrics["stop_rate"]) == (0, 1)
    ours, tokenizer = saved_model(prepared.recipe, prepared.start.base, prepared.run.model)
    export(prepared.recipe, prepared.start.base, prepared.run.model, tmp_path / "merged")
    ids = torch.tensor([tokenizer.encode("<|im_start|>user\n<|x|> sky<|im_end|>")])
    assert ids.max() >= json.loads((base / "config.json").read_text())["vocab_size"]
    adapted = AutoPeftModelForCausalLM.from_pretrained(prepared.run.model)
    for stock in (adapted, *map(AutoModelForCausalLM.from_pretrained, (prepared.run.model, tmp_path / "merged"))):
        torch.testing.assert_close(stock(ids).logits, ours(ids).logits, atol=1e-4, rtol=1e-4)


def test_turn_tokens_that_pre_training_left_blank_are_trained_and_learned_ones_are_not(sft_recipe, tmp_path):
    tokenizer = make_tokenizer()
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    model = make_model(vocab_size=len(tokenizer))
    model.get_input_embeddings().weight.data[end] = model.lm_head.weight.data[end] = 0
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "blank")
    config = prepare(sft_recipe(f"model.name={tmp_path / 'blank'}")).trainer().model.peft_config["default"]
    assert config.trainable_token_indices == {"model.embed_tokens": [end], "lm_head": [end]}
    assert prepare(sft_recipe()).trainer().model.peft_config["default"].trainable_token_indices is None


@pytest.mark.parametrize(("bits", "layer"), [("4bit", "Linear4bit"), ("8bit", "Linear8bitLt")])
def test_a_quantised_model_trains_and_reloads_quantised_and_merges_unquantised(
    sft_recipe, tiny_llama, tmp_path, bits, layer
):
    prepared = prepare(
        sft_recipe(f"model.quantization={bits}", "train.max_steps=6", "train.eval_steps=2", "evaluate.metrics=[]")
    )
    prepared.train()
    losses = history(prepared, "eval_loss")
    assert losses[6] < losses[4] < losses[2]
    for model in (prepared.trainer().model, saved_model(prepared.recipe, prepared.start.base, prepared.run.model)[0]):
        projection = model.get_base_model().model.layers[0].self_attn.q_proj.base_layer
        assert type(projection).__name__ == layer
        if bits == "4bit":
            assert (projection.weight.quant_state.quant_type, projection.weight.quant_state.nested) == ("nf4", True)
    before, after = prepared.evaluate()
    assert after.metrics["loss"] < before.metrics["loss"]
    export(prepared.recipe, prepared.start.base, prepared.run.model, tmp_path / "merged")
    name, adapter = "model.layers.0.self_attn.q_proj", prepared.weights()
    update = 2 * adapter[f"base_model.model.{name}.lora_B.weight"] @ adapter[f"base_model.model.{name}.lora_A.weight"]
    torch.testing.assert_close(
        weights_in(tmp_path / "merged")[f"{name}.weight"], weights_in(tiny_llama)[f"{name}.weight"] + update
    )


def test_an_earlier_adapter_goes_on_training_and_a_mismatch_is_named(sft_recipe, tmp_path):
    first = prepare(sft_recipe("lora.r=4", "train.max_steps=4", "evaluate.metrics=[]"))
    first.train()
    adapter = f"model.adapter={first.run.folder}"
    second = prepare(sft_recipe(adapter, "train.max_steps=4", "evaluate.metrics=[]"))
    second.train()
    before, after = second.evaluate()
    assert second.recipe.lora.r == 4
    assert before.metrics["loss"] == pytest.approx(first.evaluate()[1].metrics["loss"])
    assert after.metrics["loss"] < before.metrics["loss"]
    with pytest.raises(UserError, match=r"lora\.r is 8, but model\.adapter was made with 4"):
        prepare(sft_recipe(adapter, "lora.r=8"))
    with pytest.raises(UserError, match=r"trained on .*tiny-llama, but model\.name is .*other"):
        prepare(sft_recipe(adapter, f"model.name={save_model(tmp_path / 'other', seed=1)}"))


def test_a_checkpoint_from_elsewhere_is_continued(sft_recipe):
    settings = ("train.max_steps=6", "train.save_steps=3", "train.keep=last")
    first = prepare(sft_recipe(*settings))
    first.train()
    (first.run.checkpoints / "checkpoint-3" / "tuneyard.json").unlink()
    second = prepare(sft_recipe(*settings, f"train.resume_from_checkpoint={first.run.checkpoints / 'checkpoint-3'}"))
    assert second.train().resumed_from_step == 3
    assert relative_error(second.weights(), first.weights()) == 0


def test_the_optimizer_and_attention_are_the_ones_that_the_recipe_names(sft_recipe):
    trainer = prepare(sft_recipe("train.optim_args={betas: [0.8, 0.9]}", "model.attention=eager")).trainer()
    assert list(trainer.create_optimizer().defaults["betas"]) == [0.8, 0.9]
    assert trainer.model.config._attn_implementation.endswith("eager")
    trainer = prepare(sft_recipe("train.optim=torch.optim:RMSprop", "train.optim_args.momentum=0.5")).trainer()
    assert (type(trainer.create_optimizer()), trainer.optimizer.defaults["momentum"]) == (torch.optim.RMSprop, 0.5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.optim=adamw_troch", "Did you mean adamw_torch"),
        ("train.optim_args.beta=1", "Did you mean betas"),
        ("train.lr_scheduler_type=cosin", "Did you mean cosine"),
        ("train.extra.gradient_accumulation_steps=4", "Here that is train.batch_size"),
        ("train.extra.neftune_alpha=4", "Did you mean neftune_noise_alpha"),
        ("lora.target_modules=[q_proj,query]", 'no "query". It has .*q_proj'),
        ("lora.target_modules=[q_proj,lm_head]", "lora.modules_to_save"),
        ("model.config.hiden_size=4", "no setting hiden_size"),
        ("model.attention=quick", "model.attention"),
        ("model.dtype=float16", "only on CUDA"),
        ("evaluate.metrics=[nowhere:metric]", "importing nowhere failed"),
    ],
)
def test_a_mistaken_setting_is_named_before_any_step(sft_recipe, override, message):
    with pytest.raises(UserError, match=message):
        prepare(sft_recipe(override)).trainer()


@pytest.mark.parametrize("tied", [True, False])
def test_modules_to_save_are_trained_whole_and_survive_a_merge(sft_recipe, tmp_path, tied):
    base = save_model(tmp_path / "base", tie_word_embeddings=tied)
    prepared = prepare(sft_recipe(f"model.name={base}", "lora.modules_to_save=[lm_head]", "train.max_steps=2"))
    prepared.train()
    export(prepared.recipe, prepared.start.base, prepared.run.model, tmp_path / "merged")
    merged, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), torch.arange(9)[None]
    assert not torch.equal(merged.lm_head.weight, AutoModelForCausalLM.from_pretrained(base).lm_head.weight)
    ours = saved_model(prepared.recipe, prepared.start.base, prepared.run.model)[0]
    torch.testing.assert_close(merged(ids).logits, ours(ids).logits, atol=1e-4, rtol=1e-4)


def test_an_adapter_on_a_base_that_is_stored_quantised_merges_into_whole_weights(sft_recipe, tiny_llama, tmp_path):
    quantised = AutoModelForCausalLM.from_pretrained(
        tiny_llama, quantization_config=BitsAndBytesConfig(load_in_4bit=True), device_map="cpu"
    )
    for part in (quantised, AutoTokenizer.from_pretrained(tiny_llama)):
        part.save_pretrained(tmp_path / "base")
    prepared = prepare(sft_recipe(f"model.name={tmp_path / 'base'}", "train.max_steps=2"))
    prepared.train()
    export(prepared.recipe, prepared.start.base, prepared.run.model, tmp_path / "merged")
    merged, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), torch.arange(9)[None]
    assert {weights.dtype for weights in merged.parameters()} == {torch.float32}
    ours = saved_model(prepared.recipe, prepared.start.base, prepared.run.model)[0]
    torch.testing.assert_close(merged(ids).logits, ours(ids).logits, atol=1e-3, rtol=1e-3)


def test_a_changed_config_is_served_with_the_adapter_and_a_changed_base_is_refused(sft_recipe, tmp_path):
    base = save_model(tmp_path / "base", tokenizer=make_tokenizer(eos_token="<|im_end|>"))
    prepared = prepare(sft_recipe(f"model.name={base}", "model.config.rms_norm_eps=0.5", "train.max_steps=1"))
    prepared.train()
    assert AutoModelForCausalLM.from_pretrained(prepared.run.model).config.rms_norm_eps == 0.5
    save_model(base, seed=1)
    with pytest.raises(UserError, match="has changed since"):
        saved_model(prepared.recipe, prepared.start.base, prepared.run.model)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_qlora_on_a_gpu_computes_in_16_bits_with_a_fused_optimizer(sft_recipe):
    prepared = prepare(sft_recipe("model.quantization=4bit", "train.max_steps=20"))
    assert prepared.trainer().create_optimizer().defaults["fused"]
    assert "float16" in prepared.train().precision
    before, after = prepared.evaluate()
    assert after.metrics["loss"] < before.metrics["loss"]
