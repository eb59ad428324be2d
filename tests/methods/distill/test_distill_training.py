import csv

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DistillationConfig, DistillationTrainer

from support.ranks import run_on_ranks
from support.steps import prepare, relative_error, weights_in
from support.tiny import colour_rows, make_model, make_tokenizer, save_model, write_rows
from tuneyard.errors import Interrupted, UserError
from tuneyard.methods.distill import trainer as module


def history(prepared):
    with prepared.run.metrics.open() as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


@pytest.fixture
def sampled(monkeypatch):
    """For each call of the sampler, the answers by their prompt."""
    calls, real = [], module.sample

    def recording(model, prompts, *rest):
        samples = real(model, prompts, *rest)
        calls.append({tuple(ids): one.tokens for ids, one in zip(prompts, samples, strict=True)})
        return samples

    monkeypatch.setattr(module, "sample", recording)
    return calls


def turns(system, row):
    return [{"role": "system", "content": system}, {"role": "user", "content": row["prompt"]}]


def replayed_by_stock_trl(ours, sampled, folder, rows):
    """Stock TRL, which is handed our samples, or else the row's own answer. Each step has all the rows."""
    recipe, settings, calls = ours.recipe, ours.recipe.distill, iter(sampled)
    tokenizer = AutoTokenizer.from_pretrained(ours.data.processor)

    class Replaying(DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **options):
            answers = next(calls)
            own = [next(row for row in rows if row["prompt"] in tokenizer.decode(ids)) for ids in prompt_ids]
            return [
                answers.get(tuple(ids)) or tokenizer.encode(row["completion"] + "<|im_end|>")
                for ids, row in zip(prompt_ids, own, strict=True)
            ]

    config = DistillationConfig(
        str(folder),
        per_device_train_batch_size=len(rows),
        max_steps=recipe.train.max_steps,
        learning_rate=recipe.learning_rate,
        **{"beta": settings.beta, "temperature": settings.temperature, "bf16": False, "use_cpu": True},
        **{"activation_checkpointing": False, "save_strategy": "no", "report_to": "none", "logging_steps": 1},
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    stock = Replaying(
        *(AutoModelForCausalLM.from_pretrained(name) for name in (recipe.model.name, settings.teacher)),
        config,
        Dataset.from_list([{"prompt": turns(recipe.data.system_prompt, row)} for row in rows]),
        processing_class=tokenizer,
        peft_config=lora if recipe.lora.enabled else None,
    )
    stock.model.save_pretrained(folder / "start")
    stock.train()
    stock.model.save_pretrained(folder / "end")
    return [entry for entry in stock.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    "variation",
    [
        "",
        "distill.beta=0 distill.on_policy=0",
        "distill.beta=0.3 distill.on_policy=0.5 distill.temperature=0.7",
        "compute.share_prefixes=false",
        "lora.enabled=false distill.beta=0.5 distill.temperature=1.3 train.learning_rate=1e-4",
        "distill.teacher=granite",
        "distill.teacher=gemma2",
    ],
)
def test_the_same_answers_end_at_the_weights_of_stock_trl(variation, distill_recipe, sampled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scaled = {"granite": {"logits_scaling": 0.5}, "gemma2": {"final_logit_softcapping": 1.0, "head_dim": 16}}
    if (family := variation.rpartition("=")[2]) in scaled:
        save_model(tmp_path / family, family, seed=2, **scaled[family])
    rows = colour_rows(3)
    ours = prepare(distill_recipe("train.max_steps=3", "compute.micro_batch_tokens=70", *variation.split(), rows=rows))
    training = ours.train()
    theirs = replayed_by_stock_trl(ours, sampled, tmp_path / "stock", rows)
    start, end = (weights_in(tmp_path / "stock" / name) for name in ("start", "end"))
    assert relative_error(*({name: one[name] - start[name] for name in start} for one in (ours.weights(), end))) < 2e-3
    for name in ("loss", "grad_norm", "entropy"):
        assert [row[name] for row in history(ours)] == pytest.approx([row[name] for row in theirs], rel=1e-3)
    assert sum(map(len, sampled)) in {1: [9], 0: [0], 0.5: range(1, 9)}[ours.recipe.distill.on_policy]
    assert (training.computed_tokens < training.tokens) == ("share_prefixes" not in variation)


def forward_kl(student, teacher, tokenizer, rows, systems):
    """In plain PyTorch, over the tokens of the rows' answers."""
    values = []
    for row in rows:
        answer, logs = tokenizer.encode(row["completion"] + "<|im_end|>"), []
        for model, system in zip((student, teacher), systems, strict=True):
            prompt = tokenizer.apply_chat_template(turns(system, row), add_generation_prompt=True)["input_ids"]
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1, : len(tokenizer)]
            logs.append(logits.log_softmax(-1))
        values += (logs[1].exp() * (logs[1] - logs[0])).sum(-1).tolist()
    return sum(values) / len(values)


def test_a_teacher_with_a_padded_vocabulary_reads_its_own_system_prompt(distill_recipe, student, tmp_path):
    tokenizer, rows, long = make_tokenizer(), colour_rows(3), "Hello there, how are you?" * 9
    (padded := make_model(vocab_size=len(tokenizer) + 16, seed=3)).save_pretrained(tmp_path / "padded")
    tokenizer.save_pretrained(tmp_path / "padded")
    settings = f"distill.teacher={tmp_path}/padded distill.beta=0 distill.on_policy=0 train.max_steps=1"
    ours = prepare(distill_recipe(*settings.split(), f"distill.system_prompt={long}", rows=rows))
    trainer = ours.trainer()
    trainer.train()
    expected = forward_kl(
        AutoModelForCausalLM.from_pretrained(student), padded, tokenizer, rows, ["You name colours.", long]
    )
    assert trainer.state.log_history[0]["loss"] == pytest.approx(expected, rel=1e-4)
    assert trainer.taught._sharing.computed_tokens < 2 * len(tokenizer.encode(long)) + 60


def test_a_run_on_another_base_teaches_under_the_prompt_that_it_was_trained_with(
    distill_recipe, sft_recipe, student, teacher, tmp_path
):
    sft = prepare(sft_recipe(f"model.name={teacher}", "train.max_steps=2", "name=first", rows=colour_rows(24)))
    sft.train()
    rows, settings = colour_rows(3), "distill.beta=0 distill.on_policy=0 train.max_steps=1 data.system_prompt=Hello"
    alone = settings.replace("=Hello", "=null")
    tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(teacher), sft.run.model)
    for own, system in ((settings, "Hello"), (alone, "You name colours.")):
        ours = prepare(distill_recipe(f"distill.teacher={sft.run.folder}", *own.split(), rows=rows))
        (taught := ours.trainer()).train()
        asked = make_tokenizer().decode(taught.taught.prompt_ids({"prompt": turns("Hello", rows[0])[own is alone :]}))
        assert asked.startswith(f"<|im_start|>system\n{system}<|im_end|>")
        if own is settings:
            start = AutoModelForCausalLM.from_pretrained(student)
            expected = forward_kl(start, tuned, make_tokenizer(), rows, ["Hello", "Hello"])
            assert taught.state.log_history[0]["loss"] == pytest.approx(expected, rel=1e-4)


def test_a_run_stopped_in_its_second_epoch_ends_bit_for_bit_and_two_processes_agree(
    distill_recipe, tmp_path, warm_python
):
    write_rows(tmp_path / "held.jsonl", colour_rows(3, first=50))
    common = f"train.num_train_epochs=2 train.eval_steps=2 train.keep=last data.validation={tmp_path}/held.jsonl"
    rows = colour_rows(7)  # the last step of an epoch has one prompt, so one process has none
    cases = {
        "lora": f"{common} distill.on_policy=0.7",
        "full": f"{common} lora.enabled=false train.optim=sgd train.learning_rate=0.05",
        "written": f"{common} distill.filter=stop_rate distill.max_new_tokens=30",
    }
    whole = {name: prepare(distill_recipe(*case.split(), rows=rows)) for name, case in cases.items()}
    for one in whole.values():
        one.train()
    stopped = prepare(whole["lora"].recipe, fresh=True)
    with pytest.raises(Interrupted):
        stopped.train(stop_after=4)
    assert stopped.train().resumed_from_step == 4
    assert relative_error(stopped.weights(), whole["lora"].weights()) == 0
    assert history(stopped) == history(whole["lora"])

    for strategy, names in (("ddp", ["lora"]), ("fsdp", list(cases))):
        compute = ["compute.processes=2", f"compute.strategy={strategy}", f"output_dir={tmp_path / strategy}"]
        runs = {name: prepare(distill_recipe(*cases[name].split(), *compute, rows=rows)) for name in names}
        tasks = {name: (one.job(), {}) for name, one in runs.items()}
        seen = run_on_ranks(warm_python, runs["lora"].recipe, tasks, tmp_path)
        for name, two in runs.items():
            assert seen[name]["error"] is None
            assert relative_error(two.weights(), whole[name].weights()) < 1e-4
            for column in ("loss", "eval_loss", "grad_norm"):
                ours, expected = ([row.get(column, 0) for row in history(run)] for run in (two, whole[name]))
                assert ours == pytest.approx(expected, rel=2e-3, abs=1e-5)


def test_the_embeddings_of_a_chat_format_that_the_student_never_saw_are_trained(distill_recipe, tmp_path):
    base = save_model(tmp_path / "base", tokenizer=make_tokenizer(None), tie_word_embeddings=True)
    ours = prepare(distill_recipe(f"model.name={base}", "train.max_steps=2"))
    ours.train()
    assert "completions/mean_length" in history(ours)[0]
    assert any("trainable_tokens" in name for name in ours.weights())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.extra.top_p=0.5", "train.extra.top_p is not supported"),
        ("train.extra.max_completion_length=9", "distill.max_new_tokens"),
        ("distill.filter=exact_match", "exact_match needs a reference answer, and no row has one"),
        ("distill.filter=exact_match distill.beta=0", "so beta has no effect"),
        ("distill.teacher=null", "distill.teacher is missing"),
        ("data.max_length=5", "no answer fits in 5"),
        ("distill.filter=exactmatch", "there is no filter"),
        ("distill.filter_floor=0.5", "filter_floor needs filter"),
        ("distill.teacher=m@http://localhost/v1?key=k", "a URL with a password"),
        ("distill.system_prompt=" + "x" * 600, "takes 512 tokens, and its prompt for a row has"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message, distill_recipe):
    with pytest.raises(UserError, match=message):
        prepare(distill_recipe(*overrides.split(), rows=[{"prompt": "Hello"}])).train()
