import csv
import json
from typing import get_args

import pytest
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from support.ranks import train_on_ranks
from support.steps import prepare, relative_error, weights_in
from support.tiny import colour_rows, write_rows
from tuneyard.errors import Interrupted, UserError
from tuneyard.methods.grpo import rollouts
from tuneyard.recipes.grpo import LossType
from tuneyard.recipes.user_code import import_object


def history(prepared):
    with prepared.run.metrics.open() as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def record(calls, requests, samples):
    calls.append({})
    for request, one in zip(requests, samples, strict=True):
        calls[-1].setdefault(tuple(request.prompt), []).append(one.tokens)
    return samples


@pytest.fixture(autouse=True)
def _no_collection(monkeypatch):
    """The Trainer collects garbage as it starts, which would take most of this file's time."""
    monkeypatch.setattr("gc.collect", lambda *generation: 0)


@pytest.fixture
def sampled(monkeypatch):
    """For each call of the sampler, the answers by their prompt."""
    calls, real = [], rollouts.answer_requests

    def recording(model, requests, *rest):
        return record(calls, requests, real(model, requests, *rest))

    monkeypatch.setattr(rollouts, "answer_requests", recording)
    return calls


def replayed_by_stock_trl(ours, sampled, folder, rows, tools=None):
    """Stock TRL, which is handed our sampled answers in place of its own. Each step has all the rows."""
    recipe, settings, calls = ours.recipe, ours.recipe.grpo, iter(sampled)

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **options):
            answers = {prompt: list(own) for prompt, own in next(calls).items()}
            return [answers[tuple(ids)].pop(0) for ids in prompt_ids], None, None

    model = AutoModelForCausalLM.from_pretrained(recipe.model.name)
    if recipe.model.adapter:
        model = PeftModel.from_pretrained(model, ours.start.adapter.path, is_trainable=True)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    same = "num_generations temperature beta loss_type scale_rewards mask_truncated_completions"
    config = GRPOConfig(
        str(folder),
        per_device_train_batch_size=len(rows) * settings.num_generations,
        max_completion_length=settings.max_new_tokens,
        reward_weights=settings.reward_weights or None,
        max_steps=recipe.train.max_steps,
        learning_rate=recipe.learning_rate,
        **{name: getattr(settings, name) for name in same.split()},
        **{"bf16": False, "use_cpu": True, "activation_checkpointing": False, "save_strategy": "no"},
        **{"report_to": "none", "logging_steps": 1} | recipe.train.extra,
    )
    system = {"role": "system", "content": recipe.data.system_prompt}
    stock = Replaying(
        model,
        [import_object(one, "") for one in settings.rewards],
        config,
        Dataset.from_list([{"prompt": [system, {"role": "user", "content": row["prompt"]}]} for row in rows]),
        processing_class=AutoTokenizer.from_pretrained(ours.data.processor),
        peft_config=lora if recipe.lora.enabled and not recipe.model.adapter else None,
        tools=tools,
    )
    start = {name: value.clone() for name, value in stock.model.state_dict().items()}
    stock.train()
    stock.model.save_pretrained(folder / "end")
    stock.model.load_state_dict(start)
    stock.model.save_pretrained(folder / "start")
    return [entry for entry in stock.state.log_history if "loss" in entry]


def assert_same_change(ours, folder):
    start = weights_in(folder / "start")
    changes = [
        {name: end[name] - start[name] for name in start} for end in (ours.weights(), weights_in(folder / "end"))
    ]
    assert relative_error(*changes) < 2e-3


SOMETIMES = """
def sometimes(completion_ids, **kwargs):
    return [len(ids) if ids[0] % 3 else None for ids in completion_ids]
"""
VARIATIONS = [
    *(f"grpo.loss_type={loss} grpo.beta={beta}" for loss in get_args(LossType) for beta in (0, 0.5)),
    "grpo.temperature=0.7 grpo.scale_rewards=batch grpo.mask_truncated_completions=true",
    "grpo.loss_type=grpo grpo.scale_rewards=none grpo.mask_truncated_completions=true grpo.beta=0.5",
    "grpo.loss_type=grpo train.extra.importance_sampling_level=sequence",
    "grpo.rewards=[own:even_pictures,own:sometimes] grpo.reward_weights=[2,-0.3]",
    "grpo.rewards=own:sometimes compute.share_prefixes=false",
    "lora.enabled=false grpo.beta=0.5 grpo.temperature=1.3 train.learning_rate=1e-4",
]


@pytest.mark.parametrize("variation", VARIATIONS)
def test_the_same_answers_end_at_the_weights_of_stock_trl(variation, grpo_recipe, sampled, tmp_path):
    rows, common = colour_rows(3), "grpo.rewards=own:even_pictures train.max_steps=3 compute.micro_batch_tokens=70"
    ours = prepare(grpo_recipe(*common.split(), *variation.split(), rows=rows, code=SOMETIMES))
    ours.train()
    theirs = replayed_by_stock_trl(ours, sampled, tmp_path / "stock", rows)
    assert_same_change(ours, tmp_path / "stock")
    for name in ("loss", "grad_norm", "reward", "reward_std", "completions/mean_length", "completions/clipped_ratio"):
        assert [row[name] for row in history(ours)] == pytest.approx([row[name] for row in theirs], rel=2e-3, abs=1e-5)
    assert history(ours)[0]["entropy"] == pytest.approx(theirs[0]["entropy"], rel=0.1)


def test_the_kl_term_holds_the_model_to_its_starting_adapter_also_after_a_resume(
    grpo_recipe, sft_recipe, stopping_llama, sampled, tmp_path
):
    sft = prepare(sft_recipe(f"model.name={stopping_llama}", "train.max_steps=2", "name=first", rows=colour_rows(24)))
    sft.train()
    rows, settings = colour_rows(3), ["grpo.rewards=own:even_pictures", "grpo.beta=1", "train.max_steps=3"]
    ours = prepare(grpo_recipe(f"model.adapter={sft.run.folder}", *settings, rows=rows))
    with pytest.raises(Interrupted):
        ours.train(stop_after=2)
    ours.train()
    replayed_by_stock_trl(ours, sampled, tmp_path / "stock", rows)
    assert_same_change(ours, tmp_path / "stock")
    first, *_, last = history(ours)
    assert (first["kl"], last["kl"] > 1e-4) == (pytest.approx(0, abs=1e-7), True)
    assert not any(path.is_dir() for path in ours.run.model.iterdir())


def test_groups_with_equal_rewards_are_not_computed_and_the_optimizer_still_steps(grpo_recipe, sampled, tmp_path):
    code = """
def at_first(completion_ids, trainer_state, **kwargs):
    return [sum(ids) * (trainer_state.global_step == 0) for ids in completion_ids]
"""
    rows = colour_rows(3)
    ours = prepare(grpo_recipe("grpo.rewards=own:at_first", "train.max_steps=3", rows=rows, code=code))
    training = ours.train()
    replayed_by_stock_trl(ours, sampled, tmp_path / "stock", rows)
    assert_same_change(ours, tmp_path / "stock")
    first, *later = ([len(prompt) + len(one) for prompt, own in call.items() for one in own] for call in sampled)
    assert training.tokens == sum(first) + sum(map(min, later))
    assert training.computed_tokens < training.tokens / 2
    assert [row["frac_reward_zero_std"] for row in history(ours)] == [0, 1, 1]


def test_a_run_stopped_in_its_second_epoch_ends_bit_for_bit_and_two_processes_agree(grpo_recipe, tmp_path, warm_python):
    write_rows(tmp_path / "held.jsonl", colour_rows(3, first=50))
    settings = (
        "train.num_train_epochs=2 grpo.beta=0.1 train.eval_steps=2 train.keep=last grpo.rewards=own:even_pictures"
    )
    settings = [*settings.split(), f"data.validation={tmp_path}/held.jsonl"]
    rows = colour_rows(7)  # the last step of an epoch has one prompt, so one process has none
    whole, stopped = (prepare(grpo_recipe(*settings, rows=rows), fresh=True) for _ in range(2))
    whole.train()
    with pytest.raises(Interrupted):
        stopped.train(stop_after=4)
    assert stopped.train().resumed_from_step == 4
    assert relative_error(stopped.weights(), whole.weights()) == 0
    assert history(stopped) == history(whole)

    two = prepare(grpo_recipe(*settings, "compute.processes=2", rows=rows), fresh=True)
    train_on_ranks(warm_python, two)
    assert relative_error(two.weights(), whole.weights()) < 1e-4
    for column in ("reward", "eval_reward", "loss", "grad_norm", "kl", "entropy"):
        ours, expected = ([row.get(column, 0) for row in history(run)] for run in (two, whole))
        assert ours == pytest.approx(expected, rel=2e-3, abs=1e-5)


def test_the_step_with_the_best_validation_reward_is_kept(grpo_recipe, tmp_path):
    code = """
def best_at_two(completions, trainer_state, log_metric, **kwargs):
    log_metric("loss", trainer_state.global_step)  # must not choose the step
    return [-abs(trainer_state.global_step - 2) + len(one) / 1000 for one in completions]
"""
    write_rows(tmp_path / "held.jsonl", colour_rows(2, first=50))
    settings = ["train.max_steps=9", "train.eval_steps=1", "train.early_stopping_patience=2"]
    settings += ["evaluate.max_new_tokens=1"]  # nor must this, which starts no new run
    ours = prepare(
        grpo_recipe("grpo.rewards=own:best_at_two", f"data.validation={tmp_path}/held.jsonl", *settings, code=code)
    )
    training = ours.train()
    assert (training.kept_step, training.steps) == (2, 4)
    assert [round(row["eval_reward"]) for row in history(ours)] == [-1, 0, -1, -2]
    assert history(ours)[0]["eval_completions/mean_length"] > 1


def test_a_failing_reward_loses_no_step(grpo_recipe, tmp_path):
    code = f"""
import os
def flaky(completion_ids, trainer_state, **kwargs):
    if trainer_state.global_step == 2 and os.path.exists({str(tmp_path / "down")!r}):
        raise ConnectionError("the checker is down")
    return [sum(ids) for ids in completion_ids]
"""
    recipe = grpo_recipe("grpo.rewards=own:flaky", "train.max_steps=4", "lora.dropout=0.1", code=code)
    whole, failing = prepare(recipe), prepare(recipe, fresh=True)
    whole.train()
    (tmp_path / "down").touch()
    for _ in range(2):
        with pytest.raises(UserError, match=r"grpo.rewards: flaky failed .*the checker is down"):
            failing.train()
    (tmp_path / "down").unlink()
    assert failing.train().resumed_from_step == 2
    assert relative_error(failing.weights(), whole.weights()) == 0


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.extra.num_iterations=2", "train.extra.num_iterations is not supported"),
        ("train.extra.entropy_coef=0.1", "train.extra.entropy_coef is not supported"),
        ("train.extra.max_completion_length=9", "grpo.max_new_tokens"),
        ("grpo.rewards=exact_match", "exact_match needs a reference answer, and no row has one"),
        ("grpo.rewards=own:misspelt", 'misspelt asks for "anwser", and no row has a value'),
    ],
)
def test_what_would_have_no_effect_is_refused_before_the_first_step(override, message, grpo_recipe):
    code = "def misspelt(completions, level, anwser):\n    return [a == b for a, b in zip(completions, anwser)]"
    with pytest.raises(UserError, match=message):
        prepare(grpo_recipe(override, rows=[{"prompt": "Hello"}, {"prompt": "Hi", "level": 1}], code=code)).trainer()


@pytest.mark.parametrize(
    ("loss", "extra", "idle"),
    [("dapo", "epsilon", True), ("dapo", "delta", False), ("cispo", "epsilon_high", False)],
)
def test_a_clipping_bound_is_warned_of_exactly_where_it_changes_no_weight(loss, extra, idle, grpo_recipe, caplog):
    trained = []
    for overrides in ([], [f"train.extra.{extra}=0.5"]):
        caplog.clear()
        settings = f"grpo.loss_type={loss} train.max_steps=1 train.optim=sgd train.max_grad_norm=0".split()
        prepared = prepare(grpo_recipe(*settings, *overrides))
        prepared.train()
        trained.append(prepared.weights())
    assert (relative_error(*trained) == 0) == (f"train.extra.{extra} has no effect" in caplog.text) == idle


def test_trls_loss_asks_no_other_rank(grpo_recipe, monkeypatch):
    trainer = prepare(grpo_recipe()).trainer()
    trainer.current_gradient_accumulation_steps = 1
    batch, accelerator = next(trainer.micro_batches(list(trainer.train_dataset))), trainer.accelerator
    for name in ("gather", "gather_for_metrics", "reduce"):
        monkeypatch.setattr(accelerator, name, lambda *_, **__: pytest.fail("It waited for the other ranks."))
    assert trainer.micro_batch_loss(trainer.model, batch.inputs).requires_grad
    assert trainer.accelerator is accelerator


TOOLS = '''
def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def reads_results(completions, **kwargs):
    return [len(turns) + len(turns[-1]["content"]) / 10 for turns in completions]
'''


def test_a_rollout_with_tools_is_trained_as_in_stock_trl_and_keeps_them_afterwards(
    grpo_recipe, sampled, monkeypatch, tmp_path, tuneyard
):
    from trl.chat_template_utils import qwen2_5_chat_template

    from support.tiny import make_tokenizer, save_model
    from tuneyard.models.sampling import Sample

    tokenizer = make_tokenizer(qwen2_5_chat_template, eos_token="<|im_end|>", pad_token="</s>")
    base = save_model(tmp_path / "base", tokenizer=tokenizer, max_position_embeddings=2048)

    def call(name, **arguments):
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"

    def scripted(model, requests, *rest):
        """A random model calls no tool. These answers call one twice, a missing one, one wrongly, and none."""
        firsts, texts = [call("add", a=2, b=3), call("nothing"), call("add", a=1), "Five"], []
        for number, text in enumerate(tokenizer.decode(request.prompt) for request in requests):
            results = text.count("<tool_response>")
            again = results == 1 and "\n5\n" in text
            texts.append(call("add", a=5, b=4) if again else f"It is {results}." if results else firsts[number % 4])
        return record(sampled, requests, [Sample(tokenizer.encode(text + "<|im_end|>"), True) for text in texts])

    monkeypatch.setattr(rollouts, "answer_requests", scripted)
    rows = colour_rows(2)
    write_rows(tmp_path / "held.jsonl", colour_rows(1, first=50))
    settings = "grpo.tools=own:add grpo.rewards=own:reads_results grpo.max_new_tokens=400 train.max_steps=2"
    recipe = grpo_recipe(
        *settings.split(), f"model.name={base}", f"data.test={tmp_path}/held.jsonl", rows=rows, code=TOOLS
    )
    ours = prepare(recipe)
    ours.train()
    theirs = replayed_by_stock_trl(ours, sampled, tmp_path / "stock", rows, [import_object(recipe.grpo.tools[0], "")])
    assert_same_change(ours, tmp_path / "stock")
    for name in ("reward", "completions/mean_length"):
        assert history(ours)[0][name] == pytest.approx(theirs[0][name])
    assert (history(ours)[0]["tools/calls"], history(ours)[0]["tools/failures"]) == (1, 0.5)

    (row,) = ours.evaluate()[1].rows
    assert (row.answer, row.values["reward"]) == ("It is 2.", 5.8)
    assert [turn["content"] for turn in row.earlier_turns if turn["role"] == "tool"] == ["5", "9"]
    assert tuneyard("predict", ours.run.folder, "What is it?").out.strip() == "It is 2."
