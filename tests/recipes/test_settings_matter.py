"""Every recipe key changes something: a case here shows it, or the named test does.

A key that shared code reads is tried on SFT alone. One that each method hands on itself is tried on each.
"""

import csv
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest
import torch
import transformers
import yaml

from support import speech, tiny, tiny_vlm
from support.steps import prepare
from tuneyard.evaluation.gate import judge
from tuneyard.evaluation.plan import ScoringPlan
from tuneyard.integrations.hub import push_model
from tuneyard.integrations.wandb_log import WandbLog
from tuneyard.launch.commands import training_command
from tuneyard.methods import encoding, load_method
from tuneyard.methods.loading import trainable_model
from tuneyard.models import duplex, loading
from tuneyard.models.sources import resolve_start
from tuneyard.recipes import load_recipe
from tuneyard.recipes.fields import fields_of, section_of
from tuneyard.recipes.methods import RECIPES
from tuneyard.store.records import RowScore, Scores
from tuneyard.tasks.runtime import secrets

TESTS = Path(__file__).parents[1]
CHAT = ("sft", "dpo", "vlm")


class OwnLlama(transformers.LlamaForCausalLM):
    pass


class OwnScorer(transformers.LlamaForSequenceClassification):
    pass


class OwnBert(transformers.BertForMaskedLM):
    pass


class OwnSmol(transformers.Idefics3ForConditionalGeneration):
    pass


class OwnDuplex(duplex.DuplexModel):
    pass


def one(prediction, reference):
    return 1


# What can be observed of a recipe. None of these looks at the recipe itself.


def rows(recipe):
    data = prepare(recipe).data
    return data.summary.rows, data.first_records(3)


def vocabulary(recipe):
    processor = encoding(recipe.method).load_processor(prepare(recipe).data.processor, recipe)
    return getattr(processor, "tokenizer", processor).get_vocab()


def model(recipe):
    prepared = prepare(recipe)
    processor = encoding(recipe.method).load_processor(prepared.data.processor, recipe)
    built = trainable_model(prepared.recipe, prepared.start, processor)
    inner = built.get_base_model() if hasattr(built, "get_base_model") else built
    trained = [(name, weights.dtype, weights.requires_grad) for name, weights in built.named_parameters()]
    return str(inner), inner.config.get_text_config()._attn_implementation, trained


def trained(recipe):
    prepared = prepare(recipe, fresh=True)
    return prepared, prepared.train()


def weights(recipe):
    return {name: value.tolist() for name, value in trained(recipe)[0].weights().items()}


def records(recipe):
    """The steps that were logged, validated and saved."""
    run = trained(recipe)[0].run
    logged = [(row["step"], bool(row["eval_loss"])) for row in csv.DictReader(run.metrics.read_text().splitlines())]
    return logged, sorted(path.name for path in run.checkpoints.iterdir())


def passes(recipe):
    """The input of each pass through a first layer in one step, recomputation included."""
    shapes, trainer = [], prepare(recipe, fresh=True).trainer()
    layers = (module for name, module in trainer.model.named_modules() if re.search(r"\.(q_proj|query)$", name))
    first = next(module for module in layers if hasattr(module, "lora_A"))
    first.register_forward_pre_hook(lambda module, inputs: shapes.append(tuple(inputs[0].shape)))
    trainer.args.max_steps = 1
    trainer.train()
    return shapes or pytest.fail("The layer never ran.")


def scores(recipe):
    prepared = prepare(recipe, fresh=True)
    with patch.object(ScoringPlan, "roles", ["starting model"]):
        return prepared.evaluate()[0]


def verdict(recipe):
    def scored(loss):
        values = {"loss": loss, "token_accuracy": 0.5}
        return Scores(
            metrics=values, lower_is_better=["loss"], rows=[RowScore(index=n, values=values) for n in range(20)]
        )

    return judge(recipe.gate, scored(2), scored(1)).verdict


def place(recipe):
    return prepare(recipe).run.release_line


def command(recipe):
    """Nothing is started."""
    with training_command(recipe) as made:
        return made.env, made.accelerate | {"main_process_port": None}


def wandb_call(recipe):
    with patch("wandb.init") as init:
        WandbLog(recipe, prepare(recipe).run)
    return init.called and {
        name: value for name, value in init.call_args.kwargs.items() if name not in ("config", "settings")
    }


def subprocess_secrets(recipe):
    with patch.object(secrets.Secret, "load", lambda name, **_: MagicMock(get=lambda: f"the value of {name}")):
        return secrets.secret_env(recipe)


def loading_on_a_gpu(recipe):
    """What transformers is asked for. The device is only a name."""
    model_class = MagicMock(config_class=None)
    model_class.from_pretrained.return_value = torch.nn.Identity(), {"missing_keys": []}
    with patch.object(loading, "current_device", lambda: torch.device("cuda")):
        loading.load_pretrained(model_class, loading.Loading.of(recipe, Path(recipe.model.name)))
    return {name: value for name, value in model_class.from_pretrained.call_args.kwargs.items() if name != "config"}


@dataclass(frozen=True)
class Case:
    """With the overrides `given`, setting the key to `value` changes what `observe` sees."""

    observe: object
    value: object
    given: tuple = ()
    methods: tuple = ()  # those to try it on; default: SFT, or the one method that has the key


def each(observe, value, *given):
    return Case(observe, value, given, tuple(RECIPES))


WANDB = ("wandb.project=colours",)
OWN_CLASSES = {"sft": "OwnLlama", "dpo": "OwnLlama", "mlm": "OwnBert", "vlm": "OwnSmol", "speech": "OwnDuplex"}
SFT_TRAINING, DPO_TRAINING = "methods/sft/test_sft_training.py", "methods/dpo/test_dpo_training.py"
GRPO_TRAINING = "methods/grpo/test_grpo_training.py"
GATE = "evaluation/test_gate.py::test_each_setting_of_the_gate_moves_the_verdict"
HUB = "flows/test_pipeline.py::test_a_hub_model_is_published_in_one_commit_that_names_its_base_and_no_path"
HERE = "recipes/test_settings_matter.py"

# By key, or by "method key" where a method differs.
PROOFS = {
    "method": f"{HERE}::test_the_method_picks_the_trainer",
    "name": Case(place, "other"),
    "seed": Case(weights, 1),
    "output_dir": Case(place, "elsewhere"),
    "model.name": Case(scores, "other-llama"),
    "model.revision": f"{HERE}::test_the_revision_picks_the_commit",
    "model.adapter": f"{SFT_TRAINING}::test_an_earlier_adapter_goes_on_training_and_a_mismatch_is_named",
    "model.quantization": f"{SFT_TRAINING}::test_a_quantised_model_trains_and_reloads_quantised_and_merges_unquantised",
    "model.dtype": Case(model, "float16"),
    "model.attention": each(model, "eager"),
    "model.trust_remote_code": f"{HERE}::test_a_models_own_code_runs_only_when_it_is_trusted",
    "model.tokenizer.name": each(vocabulary, "other-tokenizer"),
    "model.tokenizer.special_tokens": each(vocabulary, "[<new>]"),
    "model.tokenizer.kind": Case(vocabulary, "molecules", ("model.name=from-scratch", "lora.enabled=false")),
    **{f"{method} model.class": Case(model, f"{__name__}:{name}") for method, name in OWN_CLASSES.items()},
    "model.config": each(model, "{hidden_act: relu}"),
    "vlm model.config": Case(model, "{text_config: {hidden_act: relu}}"),
    "model.freeze_vision": Case(model, False),
    "lora.enabled": each(model, False),
    "lora.variant": Case(weights, "dora"),
    "lora.r": Case(model, 2),
    "lora.alpha": Case(weights, 8),
    "lora.dropout": Case(weights, 0.5),
    "lora.target_modules": Case(model, "q_proj"),
    "lora.modules_to_save": Case(model, "norm", methods=("sft", "speech")),
    "data.train": Case(rows, "other.jsonl"),
    "data.validation": Case(rows, "other.jsonl"),
    "data.test": Case(rows, "other.jsonl"),
    "data.validation_fraction": Case(rows, 0),
    "data.test_fraction": Case(rows, 0),
    "data.columns": Case(rows, "{prompt: completion, completion: prompt}"),
    "data.max_length": Case(rows, 8, methods=("mlm", "speech")),
    "sft data.max_length": "methods/sft/test_sft_encoding.py::"
    "test_a_cut_answer_gets_no_end_token_and_a_row_without_room_for_one_is_dropped",
    "dpo data.max_length": "methods/dpo/test_dpo_rows.py::test_a_cut_answer_gets_no_end_token",
    "vlm data.max_length": "methods/vlm/test_vlm_encoding.py::test_no_length_limit_cuts_an_image_or_trains_its_tokens",
    "data.long_text": "data/test_long_text.py::test_every_token_of_a_document_is_a_label_once_and_only_its_end_has_eos",
    "data.max_rows": Case(rows, 3),
    "data.max_bad_fraction": "data/test_preparation.py::test_too_many_bad_rows_stop_the_run",
    "data.max_age": "flows/test_retraining.py::test_a_dead_feed_is_a_failure",
    "data.system_prompt": Case(rows, "Hello", methods=CHAT),
    "data.chat_template": Case(rows, "other.jinja", methods=CHAT),
    "data.template_kwargs": "data/chat/test_template.py::"
    "test_training_scoring_and_predict_render_with_the_same_arguments",
    "data.max_pixels": Case(rows, 64 * 64),
    "data.max_not_aligned": "methods/speech/test_speech_rows.py::"
    "test_poorly_aligned_rows_are_dropped_by_a_settable_limit",
    "data.mute_user": Case(scores, False),
    "data.machine_speaker": "methods/speech/test_speech_rows.py::"
    "test_the_machine_can_have_another_name_but_needs_its_own_channel",
    "data.codec": "methods/speech/test_speech_encoding.py::test_a_recording_is_encoded_by_mimi_once",
    "data.codebooks": Case(rows, 2, ("data.train=call.jsonl", "data.codec=mimi")),
    "data.codebook_size": Case(model, 32),
    "masking.probability": Case(scores, 0.6),
    "masking.mask_fraction": Case(scores, 0.1),
    "masking.random_fraction": Case(scores, 0.9, ("masking.mask_fraction=0.1",)),
    "dpo.beta": Case(weights, 2),
    "dpo.loss_type": Case(weights, "ipo"),
    "dpo.label_smoothing": Case(weights, 0.3),
    "dpo.reference": f"{DPO_TRAINING}::test_a_named_reference_and_label_smoothing_give_the_loss_of_the_paper",
    "kto.beta": Case(weights, 2),
    **dict.fromkeys(
        ["kto.desirable_weight", "kto.undesirable_weight"],
        "methods/kto/test_kto_training.py::test_losses_and_weights_equal_stock_trl",
    ),
    "kto model.class": Case(model, f"{__name__}:OwnLlama"),
    "kto data.max_length": "methods/kto/test_kto_training.py::test_losses_and_weights_equal_stock_trl",
    **dict.fromkeys(
        [f"grpo.{key}" for key in ("temperature", "beta", "loss_type", "scale_rewards", "mask_truncated_completions")],
        f"{GRPO_TRAINING}::test_the_same_answers_end_at_the_weights_of_stock_trl",
    ),
    **dict.fromkeys(
        ["grpo.rewards", "grpo.reward_weights"],
        "methods/grpo/test_grpo_rewards.py::test_rewards_of_every_kind_add_up_by_their_weights",
    ),
    "grpo.num_generations": Case(weights, 3),
    "grpo.max_new_tokens": Case(weights, 2),
    "grpo.tools": f"{GRPO_TRAINING}::test_a_rollout_with_tools_is_trained_as_in_stock_trl_and_keeps_them_afterwards",
    "grpo.timeout": "methods/grpo/test_grpo_rewards.py::test_a_broken_reward_is_named",
    "reward model.class": Case(model, f"{__name__}:OwnScorer"),
    "grpo model.class": Case(model, f"{__name__}:OwnLlama"),
    "grpo data.max_length": "methods/grpo/test_grpo_rows.py::"
    "test_the_model_is_asked_all_but_the_last_answer_and_a_prompt_without_room_is_dropped",
    "distill.teacher": Case(weights, "../sft/other-llama"),
    "distill.system_prompt": Case(weights, "Hello"),
    "distill.max_new_tokens": Case(weights, 2),
    "distill.on_policy": Case(weights, 0),
    "distill.beta": Case(weights, 0),
    "distill.temperature": Case(weights, 2),
    **dict.fromkeys(
        ["distill.filter", "distill.filter_floor"],
        "methods/distill/test_distill_flow.py::"
        "test_only_whole_answers_that_pass_the_filter_are_trained_and_the_key_stays_secret",
    ),
    "distill model.class": Case(model, f"{__name__}:OwnLlama"),
    "distill data.max_length": "methods/distill/test_distill_training.py::test_what_cannot_work_is_refused",
    "train.batch_size": Case(weights, 2),
    "train.shuffle_by": Case(weights, "group"),
    "train.num_train_epochs": Case(weights, 0.5, ("train.max_steps=null", "train.num_train_epochs=0.01")),
    "train.max_steps": Case(weights, 1),
    "train.learning_rate": Case(weights, 0.5),
    "train.optim": Case(weights, "sgd"),
    "train.optim_args": Case(weights, "{eps: 0.1}"),
    "train.lr_scheduler_type": Case(weights, "constant"),
    "train.warmup_steps": Case(weights, 1),
    "train.weight_decay": Case(weights, 0.5),
    "train.max_grad_norm": Case(weights, 1e-6),
    "train.logging_steps": Case(records, 2),
    "train.eval_steps": Case(records, 1),
    "train.save_steps": Case(records, 1),
    "train.save_total_limit": Case(records, 1, ("train.save_steps=1",)),
    "train.early_stopping_patience": f"{SFT_TRAINING}::"
    "test_early_stopping_keeps_the_best_checkpoint_and_a_finished_run_takes_no_further_step",
    "train.keep": f"{HERE}::test_keep_picks_the_step_that_becomes_the_model",
    "train.resume_from_checkpoint": f"{SFT_TRAINING}::test_a_checkpoint_from_elsewhere_is_continued",
    "train.extra": Case(weights, "{adam_beta1: 0.1}"),
    "train.loss_weights.user_text": Case(scores, 3),
    "train.loss_weights.machine_text": Case(scores, 3),
    "train.loss_weights.codebooks": Case(scores, "[1, 3]"),
    "evaluate.metrics": each(scores, f"{__name__}:one"),
    "evaluate.max_rows": Case(scores, 1),
    "evaluate.max_new_tokens": Case(scores, 1, methods=CHAT),
    "evaluate.validation_rows": "methods/vlm/test_vlm_training.py::"
    "test_a_frozen_tower_sees_each_image_once_and_a_full_cache_changes_nothing",
    "evaluate.slices": "data/test_slices.py::test_naming_slices_adds_their_values_and_changes_nothing_else",
    "evaluate.sets": "data/test_sets.py::test_a_set_is_read_with_its_own_columns_and_system_prompt",
    "evaluate.judge": "evaluation/test_judge.py::test_grades_become_shares_and_each_answer_is_judged_once_for_a_rubric",
    "gate.safeguards": "evaluation/test_safeguards.py::test_without_safeguards_only_the_recipes_own_checks_are_made",
    "gate.metric": Case(verdict, "token_accuracy"),
    "sweep.trials": "flows/test_sweeping.py::test_later_rounds_close_in_on_the_best_value",
    "sweep.space": "flows/test_sweeping.py::test_a_list_is_a_set_of_choices_and_none_is_tried_twice",
    "sweep.metric": "flows/test_sweeping.py::test_a_metric_ranks_by_its_own_direction_and_the_loss_breaks_ties",
    "sweep.prune": "flows/test_sweeping.py::test_without_pruning_a_late_starter_wins",
    **dict.fromkeys(["gate.tolerance", "gate.min_gain", "gate.floors", "gate.approval"], GATE),
    "gate.confidence": "evaluation/test_gate.py::test_a_lower_confidence_refuses_on_weaker_evidence",
    **dict.fromkeys(
        ["export.format", "export.quantize"],
        "flows/test_export_step.py::test_the_file_is_judged_and_follows_releases_and_rollbacks",
    ),
    **dict.fromkeys(["hub.repo_id", "hub.merge", "hub.checkpoints"], HUB),
    "hub.keep_checkpoints": "integrations/test_hub_checkpoints.py::test_only_the_newest_checkpoints_of_this_run_stay",
    "hub.private": f"{HERE}::test_the_repository_is_made_private_or_public",
    "hub.token_block": Case(subprocess_secrets, "hub"),
    "wandb.project": Case(wandb_call, "colours"),
    **{f"wandb.{key}": Case(wandb_call, "offline", WANDB) for key in ("entity", "group", "name", "tags", "mode")},
    "wandb.key_block": Case(subprocess_secrets, "wandb"),
    **dict.fromkeys(
        ["mlflow.experiment", "mlflow.tracking_uri", "tensorboard"],
        "integrations/test_tracking.py::"
        "test_mlflow_and_tensorboard_get_one_run_across_a_retry_and_the_alias_follows_each_release",
    ),
    "compute.processes": Case(command, 2, ("compute.env.ACCELERATE_USE_CPU=true",)),
    "compute.strategy": "launch/test_devices.py::test_fsdp_shards_training_and_scoring_over_every_gpu",
    "compute.machines": "launch/test_machines.py::test_two_machines_on_loopback_end_at_the_weights_of_one",
    "compute.main_address": Case(command, "127.0.0.2", ("compute.machines=2", "compute.main_address=127.0.0.1")),
    "compute.accelerate_config": "launch/test_devices.py::test_the_users_accelerate_config_is_followed",
    "compute.micro_batch_tokens": Case(passes, 1),
    "compute.activation_checkpointing": each(passes, True),
    "compute.share_prefixes": Case(passes, False, methods=("sft", "dpo")),  # the others cannot share, and refuse true
    "compute.fused_kernels": Case(loading_on_a_gpu, True),
    "compute.env": Case(command, "{COLOUR: blue}"),
}


def keys_of(settings, prefix=""):
    for name, field in fields_of(settings).items():
        section = section_of(field)
        yield from keys_of(section, f"{prefix}{name}.") if section else [prefix + name]


KEYS = {method: list(keys_of(settings)) for method, settings in RECIPES.items()}


def cases():
    for method, keys in KEYS.items():
        for key in keys:
            own, shared = PROOFS.get(f"{method} {key}"), PROOFS.get(key)
            first = "sft" if key in KEYS["sft"] else method
            if isinstance(own or shared, Case) and (own or method in (shared.methods or [first])):
                yield pytest.param(method, key, own or shared, id=f"{method} {key}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A recipe for each method, as METHOD/recipe.yaml, beside the files that the cases name."""
    root = tmp_path_factory.mktemp("settings")
    llama = tiny.save_model(root / "llama", num_hidden_layers=1, hidden_size=16)
    tokenizer = tiny.make_tokenizer(None, mask_token="[MASK]", pad_token="<pad>")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(
        root / "bert"
    )
    tokenizer.save_pretrained(root / "bert")
    models = {"mlm": root / "bert", "vlm": tiny_vlm.tiny_vlm("smol", root)}
    for method in RECIPES:
        (root / method).mkdir()
    colours = tiny.colour_rows(30)
    data = {
        "sft": colours,
        "dpo": [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "No."} for row in colours],
        "kto": [row | {"label": at % 3 > 0} for at, row in enumerate(colours)],
        "grpo": colours,
        "distill": colours,
        "mlm": [{"text": row["prompt"]} for row in colours],
        "vlm": tiny_vlm.picture_rows(root / "vlm", 12),
        "speech": [speech.prepared_row(root / "speech", number, frames=10) for number in range(12)],
    }
    data["reward"] = data["dpo"]
    for method, own in ((method, root / method) for method in RECIPES):
        values = {
            "method": method,
            "output_dir": "runs",
            "model": {"name": str(models.get(method, llama)), "dtype": "float32"},
            "lora": {"enabled": True},
            "data": {"train": "rows.jsonl", "validation_fraction": 0.2 * (method == "sft"), "test_fraction": 0.3},
            "train": {"batch_size": 4, "max_steps": 2, "learning_rate": 0.01},
            "evaluate": {"max_rows": 3} | ({"max_new_tokens": 3} if method in (*CHAT, "kto") else {}),
        }
        values["data"] |= {"speech": {"codec": None, "codebook_size": 16}, "vlm": {"max_pixels": 96**2}}.get(method, {})
        if method == "distill":
            teacher = tiny.save_model(own / "teacher", num_hidden_layers=1, hidden_size=16, seed=2)
            values["distill"] = {"teacher": str(teacher), "max_new_tokens": 4}
        if method == "grpo":
            values["grpo"] = {"rewards": "chrf", "num_generations": 2, "max_new_tokens": 4}
        (own / "recipe.yaml").write_text(yaml.safe_dump(values))
        tiny.write_rows(own / "rows.jsonl", data[method])
        other = transformers.AutoTokenizer.from_pretrained(values["model"]["name"])
        other.add_tokens(["zebra"])
        other.save_pretrained(own / "other-tokenizer")
        if method in CHAT:
            template = (Path(values["model"]["name"]) / "chat_template.jinja").read_text()
            (own / "other.jinja").write_text(f"Hello {template}")
    tiny.save_model(root / "sft" / "other-llama", num_hidden_layers=1, hidden_size=16, seed=1)
    tiny.write_rows(root / "sft" / "other.jsonl", tiny.colour_rows(12, first=100))
    tiny.write_rows(root / "speech" / "call.jsonl", [speech.recording(root / "speech", seconds=1.6)])
    speech.save_mimi(root / "speech" / "mimi")
    return root


@pytest.fixture
def recipe(folder, monkeypatch):
    # The Trainer collects garbage as it starts, which would take most of this file's time.
    monkeypatch.setattr("gc.collect", lambda *generation: 0)

    def load(method, *overrides):
        monkeypatch.chdir(folder / method)
        return load_recipe("recipe.yaml", overrides)

    return load


@pytest.fixture(scope="module")
def baselines():
    return {}


@pytest.mark.parametrize(("method", "key", "case"), list(cases()))
def test_changing_the_setting_changes_the_result(recipe, baselines, method, key, case):
    unchanged = (method, case.observe, case.given)
    if unchanged not in baselines:
        seen = case.observe(recipe(method, *case.given))
        is_new = all(observe is not case.observe for _, observe, _ in baselines)
        if is_new and case.observe(recipe(method, *case.given)) != seen:
            pytest.fail("It differs from run to run, so a difference would prove nothing.")
        baselines[unchanged] = seen
    assert case.observe(recipe(method, *case.given, f"{key}={case.value}")) != baselines[unchanged]


def test_every_key_has_a_case_or_names_a_test_that_exists():
    unproven = [(method, key) for method in KEYS for key in KEYS[method] if not {key, f"{method} {key}"} & set(PROOFS)]
    assert unproven == []
    assert set(PROOFS) - {name for method in KEYS for key in KEYS[method] for name in (key, f"{method} {key}")} == set()
    for proof in PROOFS.values():
        if isinstance(proof, str):
            file, _, name = proof.partition("::")
            assert re.search(rf"^def {name}\(", (TESTS / file).read_text(encoding="utf-8"), re.MULTILINE), proof


@pytest.mark.parametrize("method", RECIPES)
def test_every_method_trains_on_a_mixture_with_repeated_rows(recipe, method):
    prepared, training = trained(recipe(method, "data.train=[rows.jsonl, {path: rows.jsonl, weight: 0.75}]"))
    assert training.steps == 2
    assert len(prepared.data.split("train")) == 4 * prepare(recipe(method)).data.summary.rows.train


def test_the_method_picks_the_trainer(recipe):
    assert len({load_method(recipe(method).method).trainer for method in RECIPES}) == len(RECIPES)


def test_keep_picks_the_step_that_becomes_the_model(recipe):
    # Gradient ascent, so that each step is worse than the one before.
    worsening = ("train.eval_steps=1", "train.optim_args={maximize: true}")
    kept = [trained(recipe("sft", *worsening, f"train.keep={keep}"))[1].kept_step for keep in ("best", "last")]
    assert kept == [1, 2]


def test_a_models_own_code_runs_only_when_it_is_trusted(recipe, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    own = shutil.copytree(folder / "llama", tmp_path / "own")
    (own / "mine.py").write_text("from transformers import LlamaForCausalLM\nclass Mine(LlamaForCausalLM): pass\n")
    config = json.loads((own / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "mine.Mine"}}
    (own / "config.json").write_text(json.dumps(config))
    # Loading registers the class for every Llama.
    monkeypatch.setattr(transformers.AutoModelForCausalLM._model_mapping, "_extra_content", {})
    built = [model(recipe("sft", f"model.name={own}", f"model.trust_remote_code={trust}")) for trust in (False, True)]
    assert [text.partition("(")[0] for text, *_ in built] == ["LlamaForCausalLM", "Mine"]


def test_the_revision_picks_the_commit(recipe, folder, hub):
    first = hub.seed("maker/tiny", folder / "llama").branches["main"][-1].sha
    second = hub.seed("maker/tiny", {"notes.txt": b"newer"}).branches["main"][-1].sha
    starts = [resolve_start(recipe("sft", "model.name=maker/tiny", f"model.revision={at}")) for at in (first, "null")]
    assert [start.base.commit for start in starts] == [first, second]


@pytest.mark.parametrize("private", [True, False])
def test_the_repository_is_made_private_or_public(recipe, folder, hub, private):
    settings = recipe("sft", "hub.repo_id=colours", f"hub.private={private}").hub
    push_model(folder / "llama", "A card.", settings, "0123456789", None)
    assert hub.repos["tester/colours"].private == private
