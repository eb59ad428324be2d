import gc
import json
import math
import shutil
from dataclasses import replace
from typing import get_args

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from trl import DPOConfig, DPOTrainer

from support.ranks import train_on_ranks
from support.steps import prepare, relative_error, weights_in
from support.tiny import CHATML, colour_rows, make_tokenizer, save_model
from tuneyard.errors import Interrupted, UserError
from tuneyard.methods.chat import reference
from tuneyard.methods.dpo.method import METHOD
from tuneyard.recipes.dpo import LossType


def losses(prepared):
    last = max(prepared.run.checkpoints.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))
    history = json.loads((last / "trainer_state.json").read_bytes())["log_history"]
    return [entry["loss"] for entry in history if "loss" in entry]


def stock_model(folder, adapter=None, **options):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return PeftModel.from_pretrained(model, adapter, **options) if adapter else model


@torch.no_grad()
def log_probabilities(model, tokenizer, pairs):
    """(pairs, 2) sums and token counts, from each answer's full logits."""
    sums, counts = [], []
    for pair in pairs:
        prompt = tokenizer.encode(f"<|im_start|>user\n{pair['prompt']}<|im_end|>\n<|im_start|>assistant\n")
        for side in ("chosen", "rejected"):
            answer = tokenizer.encode(pair[side] + "<|im_end|>")
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            sums.append(logits.log_softmax(-1)[range(len(answer)), answer].sum())
            counts.append(len(answer))
    return torch.stack(sums).view(-1, 2), torch.tensor(counts).view(-1, 2)


def step_gradient(trainer, budget):
    """The loss and gradient of one step over all the rows."""
    trainer.setup = replace(trainer.setup, memory=replace(trainer.setup.memory, micro_batch_tokens=budget))
    trainer.get_train_dataloader()
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.zero_grad()
    loss = trainer.training_step(trainer.model, list(trainer.train_dataset))
    return float(loss), {name: p.grad.clone() for name, p in trainer.model.named_parameters() if p.requires_grad}


@pytest.fixture(scope="module")
def other_llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("models") / "other-llama", seed=1)


@pytest.fixture
def sft_run(sft_recipe):
    def train(*overrides):
        prepared = prepare(sft_recipe("train.max_steps=3", *overrides, rows=colour_rows(24)))
        prepared.train()
        return prepared.run

    return train


@pytest.fixture
def scored_pairs(monkeypatch):
    """The pairs that reference passes have been run on."""
    records, real = [], reference.pair_likelihoods

    def counting(model, sharing, rows, *rest):
        records.extend(rows)
        return real(model, sharing, rows, *rest)

    monkeypatch.setattr(reference, "pair_likelihoods", counting)
    return records


@pytest.mark.parametrize("start", ["new adapter", "sft adapter", "full"])
def test_losses_and_weights_equal_stock_trl(start, dpo_recipe, sft_run, colour_pairs, tmp_path):
    # TRL also scores what a template writes after the end of a turn, so this one writes nothing there.
    tokenizer = make_tokenizer(CHATML.replace("<|im_end|>\n", "<|im_end|>"))
    base = save_model(tmp_path / "base", tokenizer=tokenizer)
    adapter = sft_run(f"model.name={base}").model if start == "sft adapter" else None
    overrides = [f"model.name={base}", f"model.adapter={adapter or ''}", f"lora.enabled={start != 'full'}"]
    rate = 3e-4 if start == "full" else 3e-3
    ours = prepare(
        dpo_recipe(*overrides, "train.max_steps=5", f"train.learning_rate={rate}", "compute.micro_batch_tokens=100")
    )
    ours.train()

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{key: [{"role": roles[key], "content": text}] for key, text in row.items()} for row in colour_pairs(11)]
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    settings = {"per_device_train_batch_size": 4, "max_steps": 5, "learning_rate": rate, "logging_steps": 1}
    plain = {"bf16": False, "use_cpu": True, "activation_checkpointing": False, "save_strategy": "no"}
    stock = DPOTrainer(
        stock_model(base, adapter, is_trainable=True),
        args=DPOConfig(str(tmp_path / "stock"), report_to="none", **settings, **plain),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=lora if start == "new adapter" else None,
    )
    stock.model.save_pretrained(tmp_path / "first")
    stock.train()
    stock.model.save_pretrained(tmp_path / "last")

    expected = [entry["loss"] for entry in stock.state.log_history if "loss" in entry]
    assert losses(ours) == pytest.approx(expected, abs=1e-4) and expected[-1] < 0.6
    first = weights_in(tmp_path / "first")
    moved = [
        {name: weights[name] - first[name] for name in weights}
        for weights in (ours.weights(), weights_in(tmp_path / "last"))
    ]
    assert relative_error(*moved) < 1e-3
    assert not (ours.run.model / "ref").exists()


def test_each_accepted_loss_gives_the_same_gradient_however_a_step_is_cut(dpo_recipe, other_llama, colour_pairs):
    # The refused losses must fail this test: aot needs pairs that the two models rank differently, sft unequal lengths.
    rows = colour_pairs(37)[::12] + colour_pairs(2)[1:]
    recipe = dpo_recipe(f"dpo.reference={other_llama}", "dpo.label_smoothing=0.1", rows=rows)
    trainer = prepare(recipe).trainer()
    accepted = get_args(LossType)
    for loss_type in (*accepted, "aot", "aot_unpaired", "sft"):
        trainer.loss_types, trainer.loss_weights = [loss_type], [1.0]
        (whole_loss, whole), (cut_loss, cut) = step_gradient(trainer, 2000), step_gradient(trainer, 1)
        same = cut_loss == pytest.approx(whole_loss, rel=1e-4) and relative_error(cut, whole) < 1e-4
        assert same == (loss_type in accepted), loss_type


def test_a_prompt_is_computed_once_and_gives_the_padded_gradient(dpo_recipe):
    prompt = "What colour is the sky? " * 20
    rows = [{"prompt": prompt, "chosen": "It is blue.", "rejected": "No."}]
    shared, padded = (
        prepare(dpo_recipe(f"compute.share_prefixes={on}", rows=rows)).trainer() for on in ("true", "false")
    )
    assert relative_error(step_gradient(shared, 2000)[1], step_gradient(padded, 2000)[1]) < 1e-4
    length = len(make_tokenizer().encode(prompt))
    assert shared.cost.computed_tokens < length + 30 and padded.cost.computed_tokens > 2 * length


def test_two_processes_with_unequal_shares_train_as_one(dpo_recipe, colour_pairs, warm_python):
    # Steps of three pairs, and a last one of a single pair.
    overrides, rows = ("train.batch_size=3", "train.optim=sgd", "train.learning_rate=0.1"), colour_pairs(7)
    two = prepare(dpo_recipe(*overrides, "compute.processes=2", rows=rows))
    assert ", 2 × " in train_on_ranks(warm_python, two).hardware
    one = prepare(
        dpo_recipe(*overrides, f"output_dir={two.run.release_line.folder.parent.parent / 'alone'}", rows=rows)
    )
    one.train()
    assert losses(two) == pytest.approx(losses(one), abs=1e-4)
    trained = [{name: value for name, value in run.weights().items() if "lora_B" in name} for run in (two, one)]
    assert relative_error(*trained) < 1e-4


@pytest.mark.parametrize("kind", ["model", "adapter"])
def test_a_named_reference_and_label_smoothing_give_the_loss_of_the_paper(
    kind, dpo_recipe, sft_run, tiny_llama, other_llama, colour_pairs
):
    adapter = sft_run().model if kind == "adapter" else None
    named = f"dpo.reference={'colours/' + adapter.parent.name if adapter else other_llama}"
    trainer = prepare(dpo_recipe(named, "dpo.beta=0.3", "dpo.label_smoothing=0.2")).trainer()
    tokenizer, pairs = make_tokenizer(), colour_pairs(11)
    theirs = stock_model(tiny_llama if adapter else other_llama, adapter)
    ratios = log_probabilities(stock_model(tiny_llama), tokenizer, pairs)[0]
    ratios -= log_probabilities(theirs, tokenizer, pairs)[0]
    margins = 0.3 * (ratios[:, 0] - ratios[:, 1])
    expected = -(0.8 * margins.sigmoid().log() + 0.2 * (-margins).sigmoid().log()).mean()
    assert step_gradient(trainer, 2000)[0] == pytest.approx(float(expected), abs=1e-4)


def test_no_second_model_or_adapter_is_in_memory_during_training(dpo_recipe, other_llama):
    trainer = prepare(dpo_recipe(f"dpo.reference={other_llama}")).trainer()
    alive = {item.name_or_path for item in gc.get_objects() if issubclass(type(item), PreTrainedModel)}
    assert trainer.model.name_or_path in alive and str(other_llama) not in alive
    assert list(trainer.model.peft_config) == ["default"]


def test_a_reference_with_another_vocabulary_is_refused(dpo_recipe, tmp_path):
    other = save_model(tmp_path / "other", tokenizer=make_tokenizer(markers=("<|im_end|>", "<|im_start|>")))
    with pytest.raises(UserError, match=r"dpo\.reference: .* has another vocabulary"):
        prepare(dpo_recipe(f"dpo.reference={other}")).trainer()


def test_a_reference_adapter_of_another_base_is_refused(dpo_recipe, sft_run, other_llama):
    with pytest.raises(UserError, match=r"dpo\.reference was trained on"):
        prepare(dpo_recipe(f"dpo.reference={sft_run().folder}", f"model.name={other_llama}"))


def test_a_moved_reference_is_the_same_run(dpo_recipe, other_llama, tmp_path):
    places = (other_llama, shutil.copytree(other_llama, tmp_path / "moved"))
    assert len({prepare(dpo_recipe(f"dpo.reference={place}")).run.id for place in places}) == 1


def test_the_reference_is_cached_by_model_and_data(dpo_recipe, other_llama, colour_pairs, scored_pairs, tmp_path):
    def computed(*overrides, **rows):
        scored_pairs.clear()
        trainer = prepare(dpo_recipe(*overrides, **rows)).trainer()
        assert (trainer.cost.train_seconds > 0) == bool(scored_pairs)
        return len(scored_pairs)

    assert computed("train.max_steps=1") == 4
    assert computed() == 7
    assert computed("dpo.beta=0.5", "train.learning_rate=0.1", "lora.r=4", "seed=1") == 0
    assert computed(f"dpo.reference={other_llama}") == 11
    assert computed("model.config={rms_norm_eps: 0.1}") == 11
    assert computed(rows=colour_pairs(12)) == 12
    for file in (tmp_path / "runs" / ".cache" / "reference").glob("*/*.npy"):
        file.write_bytes(file.read_bytes()[:140])
    assert computed("dpo.beta=0.7") == 11


def test_a_run_resumed_in_its_second_epoch_has_the_same_reference_and_weights(
    dpo_recipe, sft_run, scored_pairs, tmp_path
):
    recipe = dpo_recipe(f"model.adapter={sft_run().folder}", "train.num_train_epochs=2", "lora.dropout=0.1")
    whole = prepare(recipe)
    whole.train()
    stopped = prepare(recipe, fresh=True)
    with pytest.raises(Interrupted):
        stopped.train(stop_after=4)
    shutil.rmtree(tmp_path / "runs" / ".cache" / "reference")
    assert stopped.train().resumed_from_step == 4
    assert relative_error(stopped.weights(), whole.weights()) == 0
    assert len(scored_pairs) == 11
    assert losses(whole)[0] != pytest.approx(math.log(2), abs=1e-4)  # lora.dropout is in force


def test_the_first_loss_is_ln_2_under_quantisation(dpo_recipe, sft_run):
    prepared = prepare(dpo_recipe(f"model.adapter={sft_run().folder}", "model.quantization=4bit", "train.max_steps=4"))
    assert "4bit" in prepared.train().precision
    assert losses(prepared)[0] == pytest.approx(math.log(2), abs=0.01) and losses(prepared)[-1] < 0.6


def test_the_first_loss_is_ln_2_for_a_model_with_dropout(dpo_recipe, tmp_path):
    model = save_model(tmp_path / "gpt2", "gpt2", resid_pdrop=0.3, attn_pdrop=0.3)
    trainer = prepare(dpo_recipe(f"model.name={model}", "compute.activation_checkpointing=true")).trainer()
    assert step_gradient(trainer, 2000)[0] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize("key", ["ld_alpha", "sync_ref_model", "precompute_ref_log_probs", "beta"])
def test_trainer_arguments_that_would_undo_the_reference_are_refused(dpo_recipe, key):
    with pytest.raises(UserError, match=f"train.extra.{key}"):
        prepare(dpo_recipe(f"train.extra.{key}=1")).trainer()


@pytest.mark.parametrize("named", [False, True])
def test_scores_equal_those_from_stock_models(named, dpo_recipe, tiny_llama, other_llama, colour_pairs, tmp_path):
    reference = other_llama if named else tiny_llama
    overrides = [f"data.test={tmp_path / 'pairs.jsonl'}", f"dpo.reference={reference if named else ''}"]
    prepared = prepare(dpo_recipe(*overrides, f"data.train={tmp_path / 'pairs.jsonl'}", "dpo.beta=0.2"))
    prepared.train()
    tokenizer, pairs = AutoTokenizer.from_pretrained(prepared.run.model), colour_pairs(11)
    theirs, counts = log_probabilities(stock_model(reference), tokenizer, pairs)
    for scores, adapter in zip(prepared.evaluate(), (None, prepared.run.model), strict=True):
        sums = log_probabilities(stock_model(tiny_llama, adapter), tokenizer, pairs)[0]
        margins = 0.2 * ((sums - theirs)[:, 0] - (sums - theirs)[:, 1])
        expected = {
            "preference_accuracy": ((sums / counts)[:, 0] > (sums / counts)[:, 1]).float().mean(),
            "reward_accuracy": (margins.sign() + 1).mean() / 2,
            "reward_margin": margins.mean(),
            "loss": -margins.sigmoid().log().mean(),
            "chosen_log_probability": sums[:, 0].mean(),
            "rejected_log_probability": sums[:, 1].mean(),
        }
        assert {name: scores.metrics[name] for name in expected} == pytest.approx(
            {name: float(value) for name, value in expected.items()}, abs=1e-3
        )
        assert [(row.prompt, row.reference) for row in scores.rows] == [(p["prompt"], p["chosen"]) for p in pairs]
        assert all(row.values["stop_rate"] or row.values["answer_length"] == 4 for row in scores.rows)


@pytest.mark.parametrize(("before", "after", "warned"), [(-40, -60, 1), (-40, -45, 0), (-1, -2, 0), (-40, -10, 0)])
def test_a_large_fall_of_the_chosen_answers_is_warned_of(before, after, warned):
    assert len(METHOD.warnings({"chosen_log_probability": after}, {"chosen_log_probability": before})) == warned
