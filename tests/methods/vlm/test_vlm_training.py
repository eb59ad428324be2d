import csv
import json
from collections import Counter

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

from support.ranks import train_on_ranks
from support.steps import prepare, relative_error, weights_in
from support.tiny_vlm import FAMILIES, mixed_rows, picture_rows, stock_inputs, stock_loss, vlm_recipe
from tuneyard.errors import Interrupted, UserError
from tuneyard.methods.loading import saved_model
from tuneyard.methods.vlm import batches, features, svg
from tuneyard.methods.vlm.answers import generate_answers
from tuneyard.methods.vlm.encoding import VLMEncoder, sequences_of
from tuneyard.models.cpu.layers import speed_up_layers
from tuneyard.store.samples import read_sample
from tuneyard.worker.evaluate import score_model

ONE_SGD_STEP = ("train.max_steps=1", "train.optim=sgd", "train.learning_rate=1", "train.max_grad_norm=0")


def in_vision(name):
    return any(part in name for part in ("visual.", "vision_model.", "connector."))


def as_test_rows(folder):
    return f"data.test={folder}/rows.jsonl"


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch):
    monkeypatch.setattr(features, "_cache", features.feature_cache())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("frozen", "budget"), [(True, 4096), (True, 1), (False, 4096)])
def test_a_step_is_the_stock_models_gradient_however_it_is_cut(tmp_path, family, frozen, budget):
    settings = [f"model.freeze_vision={frozen}", f"compute.micro_batch_tokens={budget}", "data.max_pixels=40000"]
    settings += ["lora.enabled=false", f"compute.activation_checkpointing={not frozen}", as_test_rows(tmp_path)]
    prepared = prepare(vlm_recipe(tmp_path, family, mixed_rows(tmp_path), *ONE_SGD_STEP, *settings))
    prepared.train()
    stock = AutoModelForImageTextToText.from_pretrained(prepared.start.base.path)
    processor = AutoProcessor.from_pretrained(prepared.run.model)
    stock_loss(stock, processor, prepared.data.split("test")).backward()
    trained = dict(AutoModelForImageTextToText.from_pretrained(prepared.run.model).named_parameters())
    moves = {name: (weights - trained[name]).detach() for name, weights in stock.named_parameters()}
    for vision in (False, True):
        own = {name: move for name, move in moves.items() if in_vision(name) == vision}
        if vision and frozen:
            assert not any(move.any() for move in own.values())
        else:
            assert relative_error(own, {name: stock.get_parameter(name).grad for name in own}) < 1e-4


def test_two_processes_train_the_tower_alike_when_one_has_only_text(tmp_path, warm_python):
    rows = mixed_rows(tmp_path)[2:4]
    settings = ["model.freeze_vision=false", *ONE_SGD_STEP, "train.max_steps=3", "train.learning_rate=0.05"]
    settings += [f"data.validation={tmp_path}/rows.jsonl", "evaluate.validation_rows=1", "train.keep=last"]
    one = prepare(vlm_recipe(tmp_path, "qwen", rows, *settings))
    one.train()
    two = prepare(vlm_recipe(tmp_path, "qwen", rows, *settings, "compute.processes=2"), fresh=True)
    train_on_ranks(warm_python, two)
    for vision in (False, True):
        own = [
            {k: v for k, v in run.weights().items() if "lora_B" in k and in_vision(k) == vision} for run in (two, one)
        ]
        assert relative_error(*own) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_and_batched_answers_are_the_stock_models(tmp_path, family):
    prepared = prepare(
        vlm_recipe(tmp_path, family, mixed_rows(tmp_path), as_test_rows(tmp_path), "evaluate.max_new_tokens=6")
    )
    prepared.train()
    _, after = prepared.evaluate()
    assert not any(map(in_vision, prepared.weights()))
    processor, records = AutoProcessor.from_pretrained(prepared.run.model), prepared.data.split("test")
    stock = AutoModelForImageTextToText.from_pretrained(prepared.start.base.path)
    stock = PeftModel.from_pretrained(stock, prepared.run.model)
    assert after.metrics["loss"] == pytest.approx(stock_loss(stock, processor, records).item(), rel=1e-5)
    for record, row in zip(records, after.rows, strict=True):
        content = json.loads(record["row"])
        inputs = stock_inputs(processor, content | {"messages": content["messages"][:-1]}, generation_prompt=True)
        ids = stock.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
        assert processor.decode(ids).partition(processor.tokenizer.eos_token)[0].strip() == row.answer.strip()
        assert len(row.prompt_images) == len(content["images"])


def test_a_frozen_tower_sees_each_image_once_and_a_full_cache_changes_nothing(tmp_path, monkeypatch):
    from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionTransformer as Tower

    seen, forward = Counter(), Tower.forward

    def counting(self, pixel_values, **options):
        seen.update(tile.numpy().tobytes() for tile in pixel_values)
        return forward(self, pixel_values, **options)

    monkeypatch.setattr(Tower, "forward", counting)
    settings = [as_test_rows(tmp_path), f"data.validation={tmp_path}/rows.jsonl", "evaluate.validation_rows=2"]
    recipe = vlm_recipe(
        tmp_path, "smol", mixed_rows(tmp_path), "train.num_train_epochs=2", "evaluate.max_new_tokens=2", *settings
    )
    cached = prepare(recipe)
    cached.train()
    cached.evaluate()
    assert list(seen.values()) == [1] * 6
    with (cached.run.folder / "metrics.csv").open() as file:
        assert any(row["eval_exact_match"] for row in csv.DictReader(file))

    monkeypatch.setattr(features, "_cache", features.feature_cache(2 * 9 * 64 * 4))
    evicting = prepare(recipe, fresh=True)
    evicting.train()
    assert len(features._cache) == 2
    assert relative_error(evicting.weights(), cached.weights()) == 0


def test_a_trained_tower_is_not_scored_on_the_starting_towers_features(tmp_path):
    settings = ["model.freeze_vision=false", "lora.target_modules=[qkv]", "evaluate.max_new_tokens=1"]
    prepared = prepare(vlm_recipe(tmp_path, "qwen", picture_rows(tmp_path, 4), as_test_rows(tmp_path), *settings))
    prepared.train()
    before, after = prepared.evaluate()
    model, processor = saved_model(prepared.recipe, prepared.start.base, prepared.run.model)
    assert after.metrics["loss"] != before.metrics["loss"]
    assert after.metrics["loss"] == pytest.approx(
        stock_loss(model, processor, prepared.data.split("test")).item(), rel=1e-5
    )


@pytest.mark.parametrize("frozen", [True, False])
def test_a_run_stopped_in_its_second_epoch_ends_on_the_same_bits(tmp_path, monkeypatch, frozen):
    settings = ["train.batch_size=2", "train.num_train_epochs=2", "lora.dropout=0.1", f"model.freeze_vision={frozen}"]
    recipe = vlm_recipe(tmp_path, "qwen", mixed_rows(tmp_path), *settings)
    whole, stopped = prepare(recipe), prepare(recipe, fresh=True)
    whole.train()
    with pytest.raises(Interrupted):
        stopped.train(stop_after=4)
    monkeypatch.setattr(features, "_cache", features.feature_cache())
    assert stopped.train().resumed_from_step == 4
    assert relative_error(stopped.weights(), whole.weights()) == 0


def test_an_adapter_trains_on_and_its_vision_layers_only_when_asked(tmp_path):
    rows = picture_rows(tmp_path, 4)
    first = prepare(vlm_recipe(tmp_path, "qwen", rows, "model.freeze_vision=false", "train.max_steps=2"))
    first.train()
    second = prepare(vlm_recipe(tmp_path, "qwen", rows, f"model.adapter={first.run.folder}", "data.max_pixels=5000"))
    second.train()
    assert "another pixel limit" in " ".join(second.data.summary.warnings)
    old, new = first.weights(), second.weights()
    assert any(map(in_vision, new))
    assert all(torch.equal(old[name], new[name]) == in_vision(name) for name in old if "lora_" in name)


def test_settings_that_leave_the_tower_out_by_mistake_are_named(tmp_path):
    rows = picture_rows(tmp_path, 1)
    with pytest.raises(UserError, match='"qkv" is in the vision tower'):
        prepare(vlm_recipe(tmp_path, "qwen", rows, "lora.target_modules=[q_proj,qkv]")).train()
    with pytest.raises(UserError, match="no layer of the vision tower"):
        prepare(vlm_recipe(tmp_path, "qwen", rows, "lora.target_modules=[q_proj]", "model.freeze_vision=false")).train()


def test_the_projector_and_new_tokens_can_be_trained_beside_the_adapter(tmp_path):
    rows = [row | {"completion": "<box>"} for row in picture_rows(tmp_path, 4)]
    settings = ["lora.modules_to_save=[connector]", "model.tokenizer.special_tokens=[<box>]", "train.max_steps=6"]
    prepared = prepare(vlm_recipe(tmp_path, "smol", rows, *settings, "train.learning_rate=0.03"))
    prepared.train()
    (name,) = filter(in_vision, prepared.weights())
    assert not torch.equal(
        prepared.weights()[name], weights_in(prepared.start.base.path)[name.removeprefix("base_model.model.")]
    )
    model, processor = saved_model(prepared.recipe, prepared.start.base, prepared.run.model)
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What colour?"}]}]
    prompt = VLMEncoder(prepared.recipe, processor).prompt(question, [str(tmp_path / "0.png")])
    assert generate_answers(model, batches.Batcher(model, processor), [prompt], 4, 512)[0].text == "<box>"


@pytest.mark.parametrize("family", FAMILIES)
def test_qlora_quantises_the_language_model_alone(tmp_path, family):
    prepared = prepare(vlm_recipe(tmp_path, family, picture_rows(tmp_path, 4), "model.quantization=4bit"))
    prepared.train()
    model, _ = saved_model(prepared.recipe, prepared.start.base, prepared.run.model)
    packed = [name for name, weights in model.named_parameters() if weights.dtype == torch.uint8]
    assert len(packed) == 2 * 7
    assert not any(map(in_vision, packed))
    assert all(weights.any() for weights in prepared.weights().values())


@pytest.mark.parametrize("family", FAMILIES)
def test_answers_from_pixels_are_those_from_cached_features(tmp_path, family):
    trainer = prepare(vlm_recipe(tmp_path, family, mixed_rows(tmp_path), "model.freeze_vision=false")).trainer()
    model, processor = trainer.model.eval(), trainer.setup.processor
    prompts = [sequence for record in trainer.train_dataset for sequence in sequences_of(record)]
    cached, direct = (
        generate_answers(model, batches.Batcher(model, processor, reuse), prompts, 4, 2048) for reuse in (True, False)
    )
    assert cached == direct
    assert len(features._cache) == 6


def test_the_head_sees_labelled_tokens_only(tmp_path):
    trainer = prepare(vlm_recipe(tmp_path, "qwen", mixed_rows(tmp_path))).trainer()
    sequences = [sequence for record in trainer.train_dataset for sequence in sequences_of(record)]
    inputs, vocabulary, rows = trainer.batcher.labelled(sequences), len(trainer.setup.processor.tokenizer), [0]

    class Logits(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            # The head's work space has a fixed size, and holds nothing yet.
            if function is not torch.empty and isinstance(result, torch.Tensor) and result.shape[-1:] == (vocabulary,):
                rows.append(result.numel() // vocabulary)
            return result

    with torch.no_grad(), Logits():
        trainer.compute_loss(trainer.model, inputs)
    assert (
        0 < max(rows) <= max(64, sum(sequence.trained_tokens for sequence in sequences)) < inputs["input_ids"].numel()
    )


def test_without_the_renderer_a_named_metric_stops_the_run_and_svg_answers_get_a_hint(tmp_path, monkeypatch, caplog):
    from tuneyard.recipes import vlm

    monkeypatch.setattr(vlm, "find_spec", lambda name: None)
    rows = [row | {"completion": '<svg viewBox="0 0 1 1"/>'} for row in picture_rows(tmp_path, 2)]
    with pytest.raises(UserError, match=r"pip install 'tuneyard\[svg\]'"):
        prepare(vlm_recipe(tmp_path, "smol", rows, "evaluate.metrics=[valid_svg]"))
    prepared = prepare(vlm_recipe(tmp_path, "smol", rows, as_test_rows(tmp_path), "evaluate.max_new_tokens=2"))
    prepared.train()
    assert svg.INSTALL in caplog.text
    assert "valid_svg" not in prepared.evaluate()[1].metrics


def test_a_resume_that_computes_the_features_again_ends_with_the_same_bits(tmp_path):
    rows = picture_rows(tmp_path, 12)
    settings = ("train.batch_size=4", "train.max_steps=5")
    straight, stopped = (prepare(vlm_recipe(tmp_path, "qwen", rows, *settings, f"name={name}")) for name in "ab")
    straight.train()
    with pytest.raises(Interrupted):
        stopped.train(stop_after=4)
    features._cache.clear()  # as in a new process
    stopped.train()
    assert relative_error(stopped.weights(), straight.weights()) == 0


def test_a_model_scores_the_same_bits_when_a_kill_has_emptied_the_feature_cache(tmp_path):
    prepared = prepare(vlm_recipe(tmp_path, "qwen", picture_rows(tmp_path, 8), *ONE_SGD_STEP, as_test_rows(tmp_path)))
    prepared.train()
    features._cache.clear()
    after_the_starting_model = prepared.evaluate()[1]
    features._cache.clear()
    model, processor = saved_model(prepared.recipe, prepared.start.base, prepared.run.model)
    speed_up_layers(model)
    alone = score_model(prepared.recipe, prepared.start, model, processor, read_sample(prepared.data, 8))
    assert [row.values["loss"] for row in alone.rows] == [row.values["loss"] for row in after_the_starting_model.rows]
