import csv
import shutil
from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM
from trl import KTOConfig, KTOTrainer

from support.steps import prepare, relative_error, weights_in
from support.tiny import CHATML, colour_rows, make_tokenizer, save_model, write_rows
from tuneyard.errors import Interrupted, TuneyardError
from tuneyard.evaluation.gate import judge
from tuneyard.evaluation.scoring import HeldOutRow
from tuneyard.methods.kto.scores import match_rows


def logged(prepared, name):
    with (prepared.run.folder / "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def stock_model(folder, adapter=None, **options):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return PeftModel.from_pretrained(model, adapter, **options) if adapter else model


@pytest.mark.parametrize(
    ("start", "settings", "weights"),
    [
        ("new adapter", [], (0.75, 1.5)),  # 8 up and 4 down
        ("sft adapter", ["kto.desirable_weight=0.5"], (0.5, 1)),
        ("full", ["kto.undesirable_weight=1.2"], (1, 1.2)),
    ],
)
def test_losses_and_weights_equal_stock_trl(start, settings, weights, kto_recipe, sft_recipe, votes, tmp_path):
    # TRL also scores what a template writes after the end of a turn, so this one writes nothing there.
    tokenizer = make_tokenizer(CHATML.replace("<|im_end|>\n", "<|im_end|>"))
    base, adapter = save_model(tmp_path / "base", tokenizer=tokenizer), None
    if start == "sft adapter":
        earlier = prepare(sft_recipe("train.max_steps=2", f"model.name={base}", rows=colour_rows(24)))
        earlier.train()
        adapter = earlier.run.model
    rate, limit = 3e-4 if start == "full" else 3e-3, 36
    overrides = [f"model.name={base}", f"model.adapter={adapter or ''}", f"lora.enabled={start != 'full'}"]
    overrides += [f"train.learning_rate={rate}", f"data.max_length={limit}", "compute.micro_batch_tokens=50"]
    ours = prepare(kto_recipe(*overrides, *settings, "train.num_train_epochs=2"))
    ours.train()
    assert 0 < ours.data.summary.truncated < 12

    # TRL's KTO shuffles once. It gets both epochs, placed so that they come out in the order of transformers' sampler.
    epochs = [torch.randperm(12, generator=torch.Generator().manual_seed(42 + epoch)).tolist() for epoch in (0, 1)]
    shuffled = Dataset.from_dict({"place": range(24)}).shuffle(seed=42)["place"]
    given = [at for _, at in sorted(zip(shuffled, epochs[0] + epochs[1], strict=True))]
    roles = {"prompt": "user", "completion": "assistant"}
    rows = [row | {key: [{"role": role, "content": row[key]}] for key, role in roles.items()} for row in votes(12)]
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    same = {"per_device_train_batch_size": 4, "max_steps": 6, "learning_rate": rate, "max_length": limit}
    same |= {"desirable_weight": weights[0], "undesirable_weight": weights[1]}
    plain = {"bf16": False, "use_cpu": True, "activation_checkpointing": False, "save_strategy": "no"}
    stock = KTOTrainer(
        stock_model(base, adapter, is_trainable=True),
        args=KTOConfig(str(tmp_path / "stock"), report_to="none", logging_steps=1, **same, **plain),
        train_dataset=Dataset.from_list([rows[at] for at in given]),
        processing_class=tokenizer,
        peft_config=lora if start == "new adapter" else None,
    )
    stock.model.save_pretrained(tmp_path / "first")
    stock.train()
    stock.model.save_pretrained(tmp_path / "last")

    steps = [entry for entry in stock.state.log_history if "loss" in entry]
    for name in ("loss", "kl", "rewards/chosen", "rewards/rejected"):
        assert logged(ours, name) == pytest.approx([step.get(name, 0) for step in steps], abs=1e-3), name
    assert max(step["kl"] for step in steps) > 0.3  # a baseline that stays clamped at 0 would prove nothing
    first = weights_in(tmp_path / "first")
    ends = (ours.weights(), weights_in(tmp_path / "last"))
    assert relative_error(*({name: end[name] - first[name] for name in end} for end in ends)) < 1e-3
    assert not (ours.run.model / "ref").exists()


def test_cutting_and_sharing_change_nothing(kto_recipe, votes, tmp_path):
    """The same for two processes is in training/test_fsdp.py, which launches them once for all methods."""
    held_out = write_rows(tmp_path / "held_out.jsonl", votes(5, first=50))
    common = ["train.batch_size=5", "train.num_train_epochs=2", "train.optim=sgd", "train.learning_rate=0.1"]
    results = []
    for number, own in enumerate(["share_prefixes=false", "micro_batch_tokens=60", "micro_batch_tokens=1"]):
        folders = [f"output_dir={tmp_path / str(number)}", f"data.validation={held_out}"]
        prepared = prepare(kto_recipe(*common, f"compute.{own}", *folders, "train.keep=last", rows=votes(11)))
        prepared.train()
        curves = [logged(prepared, name) for name in ("kl", "loss", "rewards/margins", "eval_loss", "eval_kl")]
        results.append((curves, {key: value for key, value in prepared.weights().items() if "lora_B" in key}))
    (curves, weights), *others = results
    assert max(curves[0]) > 0.3
    for other_curves, other_weights in others:
        assert other_curves == [pytest.approx(curve, abs=1e-3) for curve in curves]
        assert relative_error(other_weights, weights) < 1e-4


def test_a_run_resumed_in_its_second_epoch_ends_bit_for_bit_the_same(kto_recipe, tmp_path):
    recipe = kto_recipe("train.num_train_epochs=2", "lora.dropout=0.1")
    whole = prepare(recipe)
    whole.train()
    stopped = prepare(recipe, fresh=True)
    with pytest.raises(Interrupted):
        stopped.train(stop_after=4)
    shutil.rmtree(tmp_path / "runs" / ".cache" / "reference")
    assert stopped.train().resumed_from_step == 4
    assert relative_error(stopped.weights(), whole.weights()) == 0
    assert logged(whole, "kl")[0] == pytest.approx(0, abs=1e-4) and logged(whole, "kl")[-1] > 0


def test_the_reference_is_cached_for_the_same_steps_only(kto_recipe):
    def computes(*overrides):
        return prepare(kto_recipe(*overrides)).trainer().cost.train_seconds > 0

    assert [computes(), computes("kto.beta=0.5", "train.learning_rate=0.1"), computes("seed=1")] == [True, False, True]


def test_a_mixture_that_repeats_rows_finds_each_ones_reference(kto_recipe, votes, tmp_path):
    few = write_rows(tmp_path / "few.jsonl", votes(2, first=60))
    prepared = prepare(kto_recipe(f"data.train=[{tmp_path / 'votes.jsonl'}, {{path: {few}, weight: 0.4}}]"))
    trainer = prepared.trainer()
    assert len(set(trainer.train_dataset["index"])) < len(trainer.train_dataset)
    rows = dict(enumerate(votes(12) + votes(2, first=60)))
    for step in trainer.get_train_dataloader().steps:
        own = [rows[record["index"]] for record in step]
        mismatched = [row | {"completion": own[at - 1]["completion"]} for at, row in enumerate(own)]
        expected = [log_probabilities(stock_model(prepared.start.base.path), some)[0] for some in (own, mismatched)]
        assert trainer.reference[trainer.mismatches.places(step)] == pytest.approx(torch.stack(expected, 1), abs=1e-3)


def test_one_row_whose_loss_is_nan_stops_the_run(kto_recipe):
    trainer = prepare(kto_recipe()).trainer()
    trainer.reference[trainer.mismatches.places(next(iter(trainer.get_train_dataloader().steps)))[0], 0] = torch.nan
    with pytest.raises(TuneyardError, match="loss became NaN or infinite at step 1"):
        trainer.train()


@torch.no_grad()
def log_probabilities(model, rows):
    """Each answer's sum and its token count, from the full logits."""
    tokenizer, sums, counts = make_tokenizer(), [], []
    for row in rows:
        prompt = tokenizer.encode(f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n")
        answer = tokenizer.encode(row["completion"] + "<|im_end|>")
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        sums.append(logits.log_softmax(-1)[range(len(answer)), answer].sum())
        counts.append(len(answer))
    return torch.stack(sums), torch.tensor(counts)


def test_scores_equal_those_from_stock_models(kto_recipe, votes, tiny_llama, tmp_path):
    rows = votes(12, first=30)
    test = f"data.test={write_rows(tmp_path / 'test.jsonl', rows)}"
    prepared = prepare(kto_recipe(test, "kto.beta=0.2", "evaluate.metrics=chrf", "train.learning_rate=3e-4"))
    prepared.train()
    start, counts = log_probabilities(stock_model(tiny_llama), rows)
    # Rows 0, 3, 6 and 9 have a thumbs down, and the others are dealt out to them.
    up, down = [1, 2, 4, 5, 7, 8, 10, 11], [0, 3, 6, 9] * 2
    for scores, adapter in zip(prepared.evaluate(), (None, prepared.run.model), strict=True):
        sums = log_probabilities(stock_model(tiny_llama, adapter), rows)[0]
        rewards = 0.2 * (sums - start)
        margins = rewards[up] - rewards[down]
        expected = {
            "preference_accuracy": ((sums / counts)[up] > (sums / counts)[down]).float().mean(),
            "reward_accuracy": (margins.sign() + 1).mean() / 2,
            "reward_margin": margins.mean(),
            "loss": ((-rewards[up]).sigmoid().mean() + rewards[down].sigmoid().mean()) / 2,
            "chosen_log_probability": sums[up].mean(),
            "rejected_log_probability": sums[down].mean(),
        }
        assert {name: scores.metrics[name] for name in expected} == pytest.approx(
            {name: float(value) for name, value in expected.items()}, abs=1e-3
        )
        # An answer with a thumbs down is no reference.
        assert [(row.reference, "chrf" in row.values) for row in scores.rows] == [
            (row["completion"] if row["label"] else None, row["label"]) for row in rows
        ]

    verdict = judge(prepared.recipe.gate, scores, scores)
    assert not verdict.judged and "10 with a thumbs down" in verdict.reason


def test_rows_with_one_prompt_are_compared_with_each_other_and_no_row_twice():
    row = HeldOutRow(0, {}, {})
    rows = [
        replace(row, index=index, record={"ids": [[prompt, 9]], "spans": [[(1, 2)]], "label": label})
        for index, (prompt, label) in enumerate([(1, True), (2, True), (3, False), (2, False), (4, False), (5, False)])
    ]
    assert {index: [one.index for one in own] for index, own in match_rows(rows).items()} == {0: [2, 4], 1: [3, 5]}
    assert match_rows(rows[2:]) == {}
