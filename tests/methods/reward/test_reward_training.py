import json
import math
from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl import RewardConfig, RewardTrainer

from support.families import family_config, save_family
from support.steps import prepare, relative_error, weights_in
from support.tiny import CHATML, colour_rows, make_tokenizer, save_model
from tuneyard.errors import Interrupted, UserError
from tuneyard.methods.reward.method import METHOD
from tuneyard.methods.reward.scores import row_scores
from tuneyard.models.adapters import without_adapter
from tuneyard.worker.export import export


def history(prepared):
    last = max(prepared.run.checkpoints.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))
    return [entry for entry in json.loads((last / "trainer_state.json").read_bytes())["log_history"] if "loss" in entry]


@pytest.mark.parametrize("lora", [True, False])
def test_losses_and_weights_equal_stock_trl(lora, reward_recipe, pairs, tmp_path):
    # Without LoRA, rows end with the pad token, so stock transformers reads the score one token earlier.
    tokenizer = make_tokenizer(CHATML if lora else CHATML.replace("<|im_end|>\n", "<|im_end|>"), eos_token="<|im_end|>")
    base, rate = save_model(tmp_path / "base", tokenizer=tokenizer), 3e-3 if lora else 3e-4
    overrides = f"model.name={base} lora.enabled={lora} train.max_steps=5 train.learning_rate={rate}".split()
    ours = prepare(
        reward_recipe(*overrides, "compute.micro_batch_tokens=100", "train.extra.center_rewards_coefficient=0.1")
    )
    ours.train()

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{key: [{"role": roles[key], "content": text}] for key, text in row.items()} for row in pairs[:11]]
    settings = {"per_device_train_batch_size": 4, "max_steps": 5, "learning_rate": rate, "logging_steps": 1}
    settings |= {"bf16": False, "use_cpu": True, "activation_checkpointing": False, "save_strategy": "no"}
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    torch.nn.init.zeros_(model.score.weight)
    stock = RewardTrainer(
        model,
        RewardConfig(str(tmp_path / "stock"), report_to="none", center_rewards_coefficient=0.1, **settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="SEQ_CLS") if lora else None,
    )
    stock.model.save_pretrained(tmp_path / "first")
    stock.train()
    stock.model.save_pretrained(tmp_path / "last")

    expected = [entry for entry in stock.state.log_history if "loss" in entry]
    for name in ("loss", "margin", "mean_reward"):
        assert [step[name] for step in history(ours)] == pytest.approx([step[name] for step in expected], abs=1e-4)
    first = weights_in(tmp_path / "first")
    moved = [
        {name: weights[name] - first[name] for name in weights}
        for weights in (ours.weights(), weights_in(tmp_path / "last"))
    ]
    assert relative_error(*moved) < 1e-3 and expected[-1]["loss"] < math.log(2) - 0.002


def test_a_prompt_is_computed_once_and_every_cut_gives_the_padded_gradient(reward_recipe, pairs):
    rows = [pair | {"prompt": pair["prompt"] + " What colour is the sky?" * 15} for pair in pairs[:4]]

    def gradient(share, budget):
        trainer = prepare(reward_recipe(f"compute.share_prefixes={share}", rows=rows)).trainer()
        torch.manual_seed(0)
        trained = {name: weights for name, weights in trainer.model.named_parameters() if weights.requires_grad}
        for weights in trained.values():
            torch.nn.init.normal_(weights, std=0.1)
        trainer.setup = replace(trainer.setup, memory=replace(trainer.setup.memory, micro_batch_tokens=budget))
        trainer.current_gradient_accumulation_steps = 1
        trainer.training_step(trainer.model, list(trainer.train_dataset))
        return {name: weights.grad for name, weights in trained.items()}, trainer.cost

    padded, whole_cost = gradient(False, 4000)
    assert whole_cost.computed_tokens >= whole_cost.tokens
    for share, budget in ((True, 4000), (True, 1), (False, 1)):
        found, cost = gradient(share, budget)
        assert relative_error(found, padded) < 1e-4
        assert (cost.computed_tokens < 0.6 * cost.tokens) == share


def test_a_model_that_a_tree_would_change_is_found_out_although_its_new_head_gives_zeros(reward_recipe, monkeypatch):
    from tuneyard.models.sharing import forward

    real = forward._tree_inputs
    monkeypatch.setattr(forward, "_tree_inputs", lambda *given: real(*given) | {"position_ids": None})
    assert "a probe gave other" in prepare(reward_recipe()).trainer().sharing.obstacle


@pytest.mark.parametrize("share", [True, False])
def test_a_row_gets_the_score_that_it_has_alone_on_either_side_of_longropes_limit(share, reward_recipe):
    torch.manual_seed(0)
    config = family_config("phi3")
    config.num_labels, config.pad_token_id = 1, 0
    model, recipe = (
        AutoModelForSequenceClassification.from_config(config).eval(),
        reward_recipe(f"compute.share_prefixes={share}"),
    )
    rows = [list(range(1, length + 1)) for length in (20, 32, 33)]
    alone = [model(torch.tensor([row])).logits.item() for row in rows]
    for count in (2, 3):
        assert row_scores(model, recipe, rows[:count], 1000) == pytest.approx(alone[:count], abs=1e-4)


def test_a_resumed_run_ends_bit_for_bit_the_same(reward_recipe):
    recipe = reward_recipe("train.max_steps=5", "lora.dropout=0.1")
    whole, stopped = prepare(recipe), prepare(recipe, fresh=True)
    whole.train()
    with pytest.raises(Interrupted):
        stopped.train(stop_after=2)
    assert stopped.train().resumed_from_step == 2
    assert relative_error(stopped.weights(), whole.weights()) == 0


@pytest.mark.parametrize(
    ("sft", "tied"),
    [
        ("lora.enabled=false", False),
        ("model.tokenizer.special_tokens=[<new>]", False),
        ("lora.modules_to_save=[embed_tokens,lm_head]", True),
    ],
)
def test_it_continues_from_an_sft_run_and_its_export_gives_the_same_scores_in_stock_transformers(
    sft, tied, sft_recipe, reward_recipe, pairs, stock_scores, tmp_path
):
    base = save_model(tmp_path / "base", tie_word_embeddings=tied)
    earlier = prepare(sft_recipe(f"model.name={base}", "train.max_steps=2", sft, rows=colour_rows(12)))
    earlier.train()
    export(earlier.recipe, earlier.start.base, earlier.run.model, tmp_path / "sft")
    start = [f"model.name={base}", f"model.adapter={earlier.run.folder}"]
    start = [f"model.name={earlier.run.folder}", sft] if sft == "lora.enabled=false" else start
    ours = prepare(reward_recipe(*start, "train.max_steps=3", "data.test_fraction=0.4", rows=pairs[:16]))

    ids = torch.tensor([[5, 9, 30, len(AutoTokenizer.from_pretrained(tmp_path / "sft")) - 1]])
    bodies = without_adapter(ours.trainer().model).model, AutoModelForCausalLM.from_pretrained(tmp_path / "sft").model
    torch.testing.assert_close(*(body(ids).last_hidden_state for body in bodies), atol=1e-4, rtol=1e-4)

    ours.train()
    before, after = ours.evaluate()
    assert (before.metrics["preference_accuracy"], before.metrics["loss"]) == (0.5, pytest.approx(math.log(2)))
    export(ours.recipe, ours.start.base, ours.run.model, tmp_path / "merged")
    tested = [next(pair for pair in pairs if pair["prompt"] == row.prompt) for row in after.rows]
    chosen, rejected = (
        torch.tensor(stock_scores(tmp_path / "merged", [(pair["prompt"], pair[side]) for pair in tested]))
        for side in ("chosen", "rejected")
    )
    assert [row.values["score_margin"] for row in after.rows] == pytest.approx((chosen - rejected).tolist(), abs=1e-4)
    assert after.metrics["preference_accuracy"] == pytest.approx(float((chosen > rejected).float().mean()))
    assert after.metrics["loss"] == pytest.approx(-float((chosen - rejected).sigmoid().log().mean()), abs=1e-4)
    assert (chosen - rejected).abs().min() > 1e-3


def test_a_pair_that_does_not_fit_is_dropped_and_never_cut(reward_recipe, pairs):
    rows = [*pairs[:4], pairs[4] | {"rejected": "It is red. " * 40}]
    summary = prepare(reward_recipe("data.max_length=80", rows=rows)).data.summary
    assert (summary.rows.train, summary.dropped, summary.truncated) == (4, {"too long": 1}, 0)


def test_trls_margin_column_is_named_as_unused(reward_recipe, pairs):
    summary = prepare(reward_recipe(rows=[pair | {"margin": 1.5} for pair in pairs[:4]])).data.summary
    assert any("margin" in warning for warning in summary.warnings)


def test_a_model_that_cannot_give_one_score_is_refused(reward_recipe, tiny_llama, tuneyard, tmp_path):
    reward_recipe()
    checked = tuneyard("check", "quality.yaml", f"model.name={save_family(tmp_path / 'lfm2', 'lfm2')}")
    assert "no class that gives a lfm2 model a score" in checked.err
    AutoModelForSequenceClassification.from_pretrained(tiny_llama, num_labels=3).save_pretrained(tmp_path / "three")
    make_tokenizer().save_pretrained(tmp_path / "three")
    with pytest.raises(UserError, match="a classifier with 3 labels"):
        prepare(reward_recipe(f"model.name={tmp_path}/three")).trainer()


@pytest.mark.parametrize(
    ("accuracy", "longer", "rule"), [(0.8, 0.85, "longer"), (0.7, 0.2, "shorter"), (0.8, 0.6, None)]
)
def test_a_model_that_does_no_better_than_length_is_warned_of(accuracy, longer, rule):
    warnings = METHOD.warnings({"preference_accuracy": accuracy, "longer_answer_accuracy": longer}, {})
    assert [f"picking the {rule} answer" in warning for warning in warnings] == [True] * bool(rule)
