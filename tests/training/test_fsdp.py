"""Real FSDP on two CPU ranks, held to one process."""

import json
import shutil
from dataclasses import dataclass, field

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, BertConfig, BertForMaskedLM

from support.families import save_family
from support.ranks import run_on_ranks
from support.speech import speech_recipe
from support.steps import prepare, relative_error, weights_in
from support.tiny import colour_rows, make_tokenizer, save_model, write_colours, write_rows
from support.tiny_vlm import mixed_rows, vlm_recipe
from tuneyard.errors import Interrupted, UserError
from tuneyard.integrations.hub_checkpoints import CheckpointUploader
from tuneyard.models.text_class import was_trained_as_text
from tuneyard.recipes import load_recipe
from tuneyard.recipes.base import HubSettings
from tuneyard.store.checkpoints import all_checkpoints, is_whole
from tuneyard.worker.export import export

FSDP = ("compute.strategy=fsdp", "compute.processes=2")
# Steps of 5 rows in several micro-batches, which two ranks cannot share evenly.
SHORT = ("train.max_steps=3", "train.batch_size=5", "compute.micro_batch_tokens=60", "train.keep=last")
# Adam would magnify the rounding in a gradient that is zero in theory, such as that of a key's bias.
ADAM = ("train.optim_args.eps=1e-4", "train.weight_decay=0.1")
FULL, SGD = "lora.enabled=false", ("train.optim=sgd", "train.learning_rate=0.1")
GRPO = (
    "method=grpo",
    "evaluate.metrics=loss",
    "grpo={rewards: chrf, num_generations: 3, max_new_tokens: 6, beta: 0.1}",
)
CASES = {
    "full": ("sft", FULL, *ADAM, "train.eval_steps=1", "train.save_total_limit=3"),
    "sgd": ("sft", FULL, *SGD, "train.max_grad_norm=0", "compute.activation_checkpointing=true"),
    "lora": ("sft", *ADAM, "compute.activation_checkpointing=true"),
    "dpo": ("dpo", FULL, *ADAM),
    "dpo with a reference": ("dpo", *ADAM, "dpo.reference=reference"),
    "kto": ("kto", FULL, *SGD, "train.batch_size=13"),  # the second step has one row, so a rank has none
    "grpo": ("sft", FULL, *SGD, *GRPO),
    "distill": ("distill", FULL, *SGD),
    "qlora": ("sft", *ADAM, "model.quantization=4bit"),
    "dora": ("sft", *ADAM, "model.quantization=4bit", "lora.variant=dora"),
    "head beside an adapter": ("sft", *SGD, "lora.modules_to_save=[lm_head,input_layernorm]"),
    "experts": ("qwen3_moe", FULL, *ADAM),
    "vlm": ("vlm", *ADAM, "evaluate.validation_rows=1"),
    "vlm with its tower": ("vlm", FULL, *SGD, "model.freeze_vision=false", "evaluate.validation_rows=1"),
    "mlm": ("mlm", *SGD),
    "speech": ("speech", FULL, *SGD),
}
RESUMED = ("full", "sgd", "lora", "dpo")
SCORED = ("full", "kto", "grpo", "distill", "qlora", "dora", "dpo with a reference", "vlm")


def recipe_of(folder, kind, *overrides):
    """The same rows and model each time, in a folder of their own."""
    folder.mkdir(parents=True)
    base, rows = folder / "base", colour_rows(24)
    overrides = (*SHORT, "evaluate.max_rows=3", *overrides)
    short_answers = "evaluate.max_new_tokens=4"
    if kind == "vlm":
        held_out = write_rows(folder / "held_out.jsonl", [{"prompt": "Hello", "completion": "yes", "image": "0.png"}])
        splits = (f"data.validation={held_out}", f"data.test={folder}/rows.jsonl")
        return vlm_recipe(folder, "qwen", mixed_rows(folder), short_answers, *splits, *overrides)
    if kind == "mlm":
        tokenizer = make_tokenizer(None, mask_token="<mask>", pad_token="<pad>")
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        torch.manual_seed(0)
        BertForMaskedLM(BertConfig(vocab_size=len(tokenizer), **sizes, **no_dropout)).save_pretrained(base)
        tokenizer.save_pretrained(base)
        write_rows(folder / "rows.jsonl", [{"text": row["prompt"]} for row in rows])
        values = {"method": "mlm", "output_dir": "runs", "model": {"name": "base"}, "data": {"train": "rows.jsonl"}}
        (folder / "mlm.yaml").write_text(yaml.safe_dump(values))
        return load_recipe(folder / "mlm.yaml", overrides)
    if kind in ("qwen3_moe", "glm4_moe"):
        # The balancing loss is a micro-batch's own, so it depends on how a step is cut.
        save_family(base, kind, router_aux_loss_coef=0.0)
    else:
        # An odd size does not divide by the ranks.
        save_model(base, intermediate_size=127 if FULL in overrides else 128, tie_word_embeddings=FULL in overrides)
    if kind == "speech":
        return speech_recipe(folder, base, *overrides)
    if kind == "distill":
        teacher = f"distill.teacher={save_model(folder / 'teacher', seed=1)}"
        overrides = ("method=distill", teacher, "distill.max_new_tokens=6", *overrides)
    if kind == "kto":
        rows = [row | {"label": at % 3 > 0} for at, row in enumerate(rows)]
        overrides = ("method=kto", *overrides, "evaluate.max_rows=5")
    if kind == "dpo":
        rows = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "Hello"} for row in rows]
        reference = f"dpo.reference={save_model(folder / 'reference', seed=1)}"
        # One test row, so that a rank has none.
        named = [reference, "evaluate.max_rows=1"] if "dpo.reference=reference" in overrides else []
        overrides = ("method=dpo", *overrides, *named)
    return load_recipe(write_colours(folder, base, rows), [short_answers, "data.validation_fraction=0.2", *overrides])


def as_accelerate_saved_it(checkpoint, model):
    """The earlier layout under FSDP: everything whole, with the optimizer's state by name."""
    from transformers.trainer_pt_utils import get_parameter_names

    stored, decaying = torch.load(checkpoint / "optimizer.pt"), get_parameter_names(model, [], ["norm"])
    names = sorted(dict(model.named_parameters()), key=lambda name: name not in decaying)
    groups = [group | {"params": [names[at] for at in group["params"]]} for group in stored["param_groups"]]
    state = {names[at]: values for at, values in stored["state"].items()}
    torch.save({"state": state, "param_groups": groups}, checkpoint / "optimizer.bin")
    torch.save(model.state_dict(), checkpoint / "pytorch_model_fsdp.bin")
    (checkpoint / "optimizer.pt").unlink()
    cost = json.loads((checkpoint / "tuneyard.json").read_text())
    del cost["files"]["optimizer.pt"]
    (checkpoint / "tuneyard.json").write_text(json.dumps(cost))


@dataclass
class Runs:
    alone: dict = field(default_factory=dict)
    sharded: dict = field(default_factory=dict)
    scoring: dict = field(default_factory=dict)
    seen: dict = field(default_factory=dict)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, warm_python):
    root, runs, tasks = tmp_path_factory.mktemp("fsdp"), Runs(), {}

    def add(name, *case, **options):
        prepared = runs.sharded[name] = prepare(recipe_of(root / f"sharded-{len(runs.sharded)}", *case, *FSDP))
        tasks[name] = prepared.job(), options
        return prepared

    for name, case in CASES.items():
        runs.alone[name] = prepare(recipe_of(root / f"alone-{len(runs.alone)}", *case))
        add(name, *case)
        if name in SCORED:
            runs.scoring[name] = runs.sharded[name].scoring_job()
            tasks[f"{name}, scoring"] = runs.scoring[name], {}
        if name in RESUMED:
            stopped = add(f"{name}, stopped", *case, stop_after=2)
            tasks[f"{name}, resumed"] = stopped.job(), {}
    for name in ("begun alone", "begun by accelerate"):
        begun = add(name, *CASES["full"])
        with pytest.raises(Interrupted):
            begun.train(stop_after=2)
    checkpoint = all_checkpoints(begun.run.checkpoints)[-1]
    as_accelerate_saved_it(checkpoint, AutoModelForCausalLM.from_pretrained(checkpoint))
    add("16 bits", "sft", FULL, *SGD, "model.dtype=bfloat16", "train.max_steps=1", watch="reductions")
    mixed = add("float32 router", "glm4_moe", "model.dtype=bfloat16", "train.max_steps=1", "evaluate.max_rows=1")
    runs.scoring["float32 router"] = mixed.scoring_job()
    tasks["float32 router, scoring"] = runs.scoring["float32 router"], {}
    add("slow disk", *CASES["full"], watch="slow disk")
    tasks["full disk, resumed"] = add("full disk", *CASES["full"], watch="full disk").job(), {}
    add("8-bit optimizer", "sft", FULL, "train.optim=adamw_bnb_8bit")
    deep = save_model(root / "deep", num_hidden_layers=12)
    add("deep", "sft", f"model.name={deep}", "train.max_steps=1", "lora.r=1", "lora.target_modules=[q_proj]")
    tasks["deep"][1]["watch"] = "weights"
    tasks["deep, scoring"] = runs.sharded["deep"].scoring_job(), {"watch": "weights"}
    runs.seen = run_on_ranks(warm_python, runs.sharded["full"].recipe, tasks, root)
    for prepared in runs.alone.values():
        prepared.train()
    return runs


def moves(prepared):
    """What training has changed, in the weights that the starting model has too. The others count whole."""
    start, moved = weights_in(prepared.start.base.path), {}
    for name, values in prepared.weights().items():
        before = start.get(name.removeprefix("base_model.model.").removeprefix("language_model."))
        moved[name] = values - before if before is not None and before.shape == values.shape else values
    return moved


def assert_same_training(found, expected):
    ours, theirs = moves(found), moves(expected)
    assert ours.keys() == theirs.keys() and any(values.any() for values in theirs.values())
    assert relative_error(ours, theirs) < 2e-4


@pytest.mark.parametrize("name", CASES)
def test_two_sharded_ranks_end_at_the_weights_of_one_process(runs, name):
    assert runs.seen[name]["error"] is None
    sharded, alone = (side[name].run.finished_training() for side in (runs.sharded, runs.alone))
    assert sharded.hardware != alone.hardware
    assert (sharded.total_parameters, sharded.tokens) == (alone.total_parameters, alone.tokens)
    assert_same_training(runs.sharded[name], runs.alone[name])


@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_run_ends_with_the_same_bits(runs, name):
    resumed = runs.sharded[f"{name}, stopped"]
    assert resumed.run.finished_training().resumed_from_step == 2
    assert relative_error(resumed.weights(), runs.sharded[name].weights()) == 0


@pytest.mark.parametrize("name", ["begun alone", "begun by accelerate"])
def test_a_whole_checkpoint_is_resumed_sharded(runs, name):
    assert runs.sharded[name].run.finished_training().resumed_from_step == 2
    assert_same_training(runs.sharded[name], runs.alone["full"])


def test_a_checkpoint_written_while_training_went_on_is_resumed_by_one_process(runs, tmp_path):
    first = all_checkpoints(runs.sharded["slow disk"].run.checkpoints)[0]
    assert is_whole(first) and len(list(first.glob("shards/*.distcp"))) == 2
    alone = prepare(recipe_of(tmp_path / "alone", *CASES["full"]))
    shutil.copytree(first, alone.run.checkpoints / first.name)
    assert alone.train().resumed_from_step == 1
    assert_same_training(alone, runs.alone["full"])


@pytest.mark.parametrize("name", SCORED)
def test_sharded_scoring_gives_the_scores_and_answers_of_one_process(runs, name):
    job = runs.scoring[name]
    found = [job.answers(job.plan.test, role) for role in job.plan.roles]
    for sharded, alone in zip(found, runs.sharded[name].evaluate(), strict=True):
        assert [row.answer for row in sharded.rows] == [row.answer for row in alone.rows] != []
        for ours, theirs in zip(sharded.rows, alone.rows, strict=True):
            assert ours.values == pytest.approx({key: theirs.values[key] for key in ours.values}, abs=1e-4)


def test_a_model_in_16_bits_whose_router_stays_in_float32_is_scored_sharded(runs):
    job = runs.scoring["float32 router"]
    for role, alone in zip(job.plan.roles, runs.sharded["float32 router"].evaluate(), strict=True):
        assert job.answers(job.plan.test, role).metrics["loss"] == pytest.approx(alone.metrics["loss"], rel=0.01)


def test_a_sharded_checkpoint_of_a_language_model_alone_is_known_as_one(runs, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"vision_config": {}, "text_config": {}}))
    assert was_trained_as_text(all_checkpoints(runs.sharded["full"].run.checkpoints)[-1], tmp_path)


def test_the_released_model_is_an_ordinary_folder_of_several_files(runs):
    sharded, alone = (side["full"].run.model for side in (runs.sharded, runs.alone))
    assert len(list(sharded.glob("model-*.safetensors"))) > 1
    others = [{file.name for file in folder.iterdir() if "safetensors" not in file.name} for folder in (sharded, alone)]
    assert others[0] == others[1]
    assert json.loads((sharded / "config.json").read_text()) == json.loads((alone / "config.json").read_text())
    ours, theirs = (AutoModelForCausalLM.from_pretrained(at)(torch.arange(9)[None]).logits for at in (sharded, alone))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def test_in_16_bits_gradients_are_reduced_in_float32_and_the_release_has_16(runs):
    seen = runs.seen["16 bits"]
    assert seen["_reduce_scatter_base"] == ["torch.float32"]
    assert "torch.bfloat16" in seen["_allgather_base"]
    assert {values.dtype for values in runs.sharded["16 bits"].weights().values()} == {torch.bfloat16}


@pytest.mark.parametrize("name", ["deep", "deep, scoring"])
def test_no_rank_ever_holds_the_whole_model(runs, name):
    model = sum(values.nbytes for values in weights_in(runs.sharded["deep"].start.base.path).values())
    assert 0 < runs.seen[name]["whole_bytes"] < 0.4 * model


def test_a_sharded_checkpoint_reaches_the_hub_whole(runs, hub, tmp_path):
    checkpoint = all_checkpoints(runs.sharded["full"].run.checkpoints)[-1]
    uploads = CheckpointUploader(HubSettings(repo_id="colours", checkpoints=True), "run", tmp_path)
    uploads.submit(checkpoint)
    assert uploads.close() == []
    uploaded = hub.repos["tester/colours"].files("checkpoints")
    shards = {f"run/{checkpoint.name}/shards/{file.name}": file.read_bytes() for file in checkpoint.glob("shards/*")}
    assert len(shards) == 3 and {name: uploaded.get(name) for name in shards} == shards


def test_a_sharded_checkpoint_is_not_exported_without_its_weights(runs, tmp_path):
    prepared = runs.sharded["full"]
    with pytest.raises(UserError, match="can only be resumed"):
        export(prepared.recipe, prepared.start.base, all_checkpoints(prepared.run.checkpoints)[-1], tmp_path / "out")


def test_training_goes_on_while_a_checkpoint_is_written_and_it_appears_only_when_whole(runs):
    seen = runs.seen["slow disk"]
    assert seen["checkpoints_after_step_2"] == []
    stored = runs.sharded["slow disk"].run
    assert [is_whole(checkpoint) for checkpoint in all_checkpoints(stored.checkpoints)] == [True] * 3


def test_a_disk_that_fills_in_the_background_stops_training_and_keeps_the_last_checkpoint(runs):
    assert "No space left" in runs.seen["full disk"]["error"]
    resumed = runs.sharded["full disk"]
    assert resumed.run.finished_training().resumed_from_step == 2
    assert relative_error(resumed.weights(), runs.sharded["full"].weights()) == 0


def test_an_optimizer_that_cannot_update_shards_is_refused(runs):
    assert "cannot update sharded weights" in runs.seen["8-bit optimizer"]["error"]
