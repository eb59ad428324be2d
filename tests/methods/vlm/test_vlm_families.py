"""Each image-text family, at a tiny size, against what stock transformers makes of one row at a time."""

import json

import pytest
import torch
import transformers
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from support.families import IMAGE_FAMILIES
from support.steps import prepare, relative_error
from support.tiny_vlm import FAMILIES, mixed_rows, picture_rows, stock_inputs, stock_loss, tiny_vlm, vlm_recipe
from tuneyard.errors import UserError
from tuneyard.methods.loading import saved_model
from tuneyard.methods.vlm import features
from tuneyard.methods.vlm.answers import generate_answers
from tuneyard.methods.vlm.batches import Batcher
from tuneyard.methods.vlm.encoding import VLMEncoder, sequences_of
from tuneyard.methods.vlm.pixel_limits import limit_pixels
from tuneyard.models.references import outside_model
from tuneyard.training.trainer import StepTrainer

ONE_SGD_STEP = ("train.max_steps=1", "train.optim=sgd", "train.learning_rate=1", "train.max_grad_norm=0")
# No code of ours names LLaVA.
NEWER = (*IMAGE_FAMILIES, "llava")


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch):
    monkeypatch.setattr(features, "_cache", features.feature_cache())


def recipe_of(folder, family, *settings):
    rows = mixed_rows(folder)[2:]  # two images, none, and one in each of two turns
    return vlm_recipe(folder, family, rows, f"data.test={folder}/rows.jsonl", *settings)


@pytest.mark.parametrize("family", NEWER)
def test_a_step_is_the_stock_gradient_and_the_answers_are_the_stock_ones(tmp_path, family):
    # The stock loss below has no term for balancing experts.
    plain = ["train.extra.router_aux_loss_coef=0"]
    prepared = prepare(recipe_of(tmp_path, family, *ONE_SGD_STEP, *plain))
    prepared.train()
    processor, records = AutoProcessor.from_pretrained(prepared.run.model), prepared.data.split("test")
    stock = AutoModelForImageTextToText.from_pretrained(prepared.start.base.path)
    stock = PeftModel.from_pretrained(stock, prepared.run.model, is_trainable=True)

    ours, _ = saved_model(prepared.recipe, prepared.start.base, prepared.run.model)
    contents = [json.loads(record["row"]) for record in records]
    prompts = [VLMEncoder(prepared.recipe, processor).last_turn(content)[0] for content in contents]
    for content, answer in zip(
        contents, generate_answers(ours, Batcher(ours, processor), prompts, 3, 4096), strict=True
    ):
        inputs = stock_inputs(processor, content | {"messages": content["messages"][:-1]}, generation_prompt=True)
        ids = stock.eval().generate(**inputs, max_new_tokens=3)[0, inputs["input_ids"].shape[1] :]
        assert processor.decode(ids).partition("<|im_end|>")[0].strip() == answer.text.strip()

    # From zero, one step at rate 1 leaves each B at minus its gradient.
    trained = {name: weights for name, weights in stock.named_parameters() if "lora_B" in name}
    moves = {name: -weights.detach() for name, weights in trained.items()}
    for weights in trained.values():
        torch.nn.init.zeros_(weights)
    stock_loss(stock, processor, records).backward()
    assert relative_error(moves, {name: weights.grad for name, weights in trained.items()}) < 1e-4


@pytest.mark.parametrize("family", [*FAMILIES, *IMAGE_FAMILIES])
def test_on_an_accelerator_a_frozen_tower_runs_the_new_images_together(tmp_path, family, monkeypatch):
    trainer = prepare(recipe_of(tmp_path, family, "data.max_pixels=20000")).trainer()
    sequences = [sequence for record in trainer.train_dataset for sequence in sequences_of(record)]
    model, batcher, passes = trainer.model.eval(), trainer.batcher, []
    run = features.FrozenTower.run
    monkeypatch.setattr(features.FrozenTower, "run", lambda *args: passes.append(len(args[1])) or run(*args))
    batcher.runs_images_together = True

    batcher.labelled([next(one for one in sequences if one.pictures)])
    collated = batcher.collate(sequences)
    assert passes == [2]
    with torch.no_grad():
        together = model(**batcher.finish(collated), fused_lm_head=True).log_probs
        pixels = Batcher(model, batcher.processor, reuse_features=False).labelled(sequences)
        torch.testing.assert_close(together, model(**pixels, fused_lm_head=True).log_probs, atol=1e-4, rtol=0)
    assert passes == [2, 2]


def test_features_are_reused_for_the_tested_families_alone():
    assert set(features.REUSING_FEATURES) == {"qwen2_5_vl", "idefics3", *IMAGE_FAMILIES}


def test_images_that_are_prepared_in_a_thread_train_the_same_bits(tmp_path, monkeypatch):
    recipe = vlm_recipe(tmp_path, "qwen3_vl", picture_rows(tmp_path, 6), "train.batch_size=2", "train.max_steps=5")
    plain, ahead = prepare(recipe), prepare(recipe, fresh=True)
    plain.train()
    features._cache.clear()
    monkeypatch.setattr(StepTrainer, "collates_ahead", property(lambda trainer: True))
    ahead.train()
    assert relative_error(ahead.weights(), plain.weights()) == 0


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4", "llama4", "mistral3", "lfm2_vl"])
@pytest.mark.parametrize("side", [101, 150])
def test_the_pixel_limit_bounds_an_images_tokens_and_is_read_back(tmp_path, family, side):
    folder = tiny_vlm(family, tmp_path.parent)
    processor, config = AutoProcessor.from_pretrained(folder), transformers.AutoConfig.from_pretrained(folder)
    assert limit_pixels(processor, config, side**2)
    ids = processor(images=[[Image.new("RGB", (900, 900))]], text=[processor.image_token])["input_ids"][0]
    token_side, overview = {"qwen3_vl": (32, 0), "gemma4": (12, 0), "llama4": (16, 4), "lfm2_vl": (16, 16)}.get(
        family, (16, 0)
    )
    assert side**2 / 3 < (list(ids).count(config.image_token_id) - overview) * token_side**2 <= side**2

    processor.save_pretrained(saved := tmp_path / "saved")
    config.save_pretrained(saved)
    recipe = vlm_recipe(tmp_path, family, [])
    before = processor.image_processor.to_dict()
    limit_pixels(
        processor, config, outside_model("MODEL", str(saved), recipe, {}, weights=False).recipe.data.max_pixels
    )
    assert processor.image_processor.to_dict() == before


def test_a_pixel_limit_that_a_processor_cannot_take_is_named(tmp_path):
    warnings = prepare(vlm_recipe(tmp_path, "gemma3", picture_rows(tmp_path, 1))).data.summary.warnings
    assert any("data.max_pixels has no effect" in warning for warning in warnings)


def test_text_that_holds_the_token_for_an_images_features_is_a_bad_row(tmp_path):
    rows = picture_rows(tmp_path, 2)
    rows[0]["prompt"] = "What is <|patch|>?"
    data = prepare(vlm_recipe(tmp_path, "llama4", rows, "data.max_bad_fraction=1")).data
    assert data.summary.dropped == {"image token in text": 1}


@pytest.mark.parametrize(
    ("model_type", "reason"), [("mllama", "does not read an image as tokens"), ("pix2struct", "encoder-decoder")]
)
def test_a_model_that_takes_images_in_another_way_is_refused(tmp_path, model_type, reason):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path / "model")
    with pytest.raises(UserError, match=f"method vlm cannot train .* because it .*{reason}"):
        prepare(vlm_recipe(tmp_path, "qwen", picture_rows(tmp_path, 1), f"model.name={tmp_path}/model"))


@pytest.mark.parametrize("fault", ["input_ids", "token_type_ids"])
def test_a_processor_whose_rows_are_more_than_their_parts_is_refused(tmp_path, monkeypatch, fault):
    processor_class = transformers.Gemma3Processor
    if fault == "input_ids":  # as one that numbers its images
        monkeypatch.setattr(
            processor_class, "replace_image_token", lambda self, _, image_idx, **__: f"{image_idx}<soft>"
        )
    else:  # as PaliGemma, which marks its whole prompt
        monkeypatch.setattr(processor_class, "create_mm_token_type_ids", lambda self, ids: torch.as_tensor(ids) * 0 + 1)
    with pytest.raises(UserError, match=f"because the {fault} of a row depend on more"):
        prepare(vlm_recipe(tmp_path, "gemma3", picture_rows(tmp_path, 1)))
