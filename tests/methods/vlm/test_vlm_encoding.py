import json

import pytest
from PIL import Image
from transformers import AutoProcessor

from support.steps import prepare
from support.tiny_vlm import FAMILIES, mixed_rows, picture, picture_rows, stock_inputs, vlm_recipe
from tuneyard.data.inputs import data_files, inputs_key
from tuneyard.errors import UserError
from tuneyard.methods import row_format
from tuneyard.methods.vlm import features
from tuneyard.methods.vlm.encoding import VLMEncoder, sequences_of


@pytest.mark.parametrize(("family", "side"), [("qwen", 96), ("smol", 64), ("smol", 192)])
def test_the_ids_are_the_stock_processors_and_only_answers_carry_loss(tmp_path, family, side):
    rows = mixed_rows(tmp_path)
    prepared = prepare(
        vlm_recipe(tmp_path, family, rows, f"data.max_pixels={side**2}", f"data.test={tmp_path}/rows.jsonl")
    )
    processor, trained = AutoProcessor.from_pretrained(prepared.data.processor), []
    for record in prepared.data.split("test"):
        (sequence,) = sequences_of(record)
        # A finished dialogue ends on a line break, which the model never writes.
        assert sequence.ids == stock_inputs(processor, json.loads(record["row"]))["input_ids"][0, :-1].tolist()
        trained += [text.strip() for text in VLMEncoder(prepared.recipe, processor).show(record).trained]
    answers = [row["completion"] for row in rows[:4]] + ["It is black.", "It is blue."]
    assert trained == [answer + {"qwen": "<|im_end|>", "smol": "<end_of_utterance>"}[family] for answer in answers]


@pytest.mark.parametrize("family", FAMILIES)
def test_no_length_limit_cuts_an_image_or_trains_its_tokens(tmp_path, family):
    from tuneyard.errors import UnusableRow

    rows = mixed_rows(tmp_path)[-1:]
    prepared = prepare(vlm_recipe(tmp_path, family, rows, f"data.test={tmp_path}/rows.jsonl"))
    processor, record = AutoProcessor.from_pretrained(prepared.data.processor), prepared.data.split("test")[0]
    content, token = json.loads(record["row"]), processor.image_token_id
    whole = [
        int((stock_inputs(processor, content | {"messages": content["messages"][:end]})["input_ids"] == token).sum())
        for end in (2, 4)
    ]
    encoder, outcomes = VLMEncoder(prepared.recipe, processor), set()
    for limit in range(2, record["tokens"] + 1):
        encoder.max_length = limit
        try:
            (sequence,) = sequences_of(encoder.encode(content).record)
        except UnusableRow:
            outcomes.add(0)
            continue
        outcomes.add(len(sequence.pictures))
        assert len(sequence.ids) <= limit
        assert sequence.ids.count(token) == whole[len(sequence.pictures) - 1]
        assert all(token not in sequence.ids[start:end] for start, end in sequence.spans)
    assert outcomes == {0, 1, 2}


# Qwen has a token for 28 x 28 pixels. The tiny SmolVLM has one for 32 x 32, tiles of 96, and one overview tile.
@pytest.mark.parametrize(
    ("family", "side", "tokens"),
    [("qwen", 112, 16), ("qwen", 280, 100), ("smol", 70, 4), ("smol", 150, 9), ("smol", 200, 45)],
)
def test_the_pixel_limit_is_saved_with_the_processor(tmp_path, family, side, tokens):
    prepared = prepare(vlm_recipe(tmp_path, family, picture_rows(tmp_path, 1), f"data.max_pixels={side**2}"))
    processor = AutoProcessor.from_pretrained(prepared.data.processor)
    ids = processor(images=[Image.new("RGB", (560, 560))], text=[processor.image_token])["input_ids"][0]
    assert list(ids).count(processor.image_token_id) == tokens


def test_a_changed_image_or_pixel_limit_is_other_data(tmp_path, monkeypatch):
    # An earlier test may have left the features of the same picture.
    monkeypatch.setattr(features, "_cache", features.feature_cache())
    rows = picture_rows(tmp_path, 2)
    first = prepare(vlm_recipe(tmp_path, "qwen", rows))

    def key(*overrides):
        recipe = vlm_recipe(tmp_path, "qwen", rows, *overrides)
        return inputs_key(recipe, first.start, data_files(recipe), row_format("vlm"))

    assert key() == first.data.inputs_key
    assert key("data.max_pixels=5000") != first.data.inputs_key
    picture(tmp_path, 0, "black")
    assert key() != first.data.inputs_key
    with pytest.raises(UserError, match=r"0\.png changed or vanished during the run"):
        first.train()


def test_rows_that_the_model_cannot_take_are_dropped_by_reason(tmp_path):
    rows = picture_rows(tmp_path, 5)
    (tmp_path / "0.png").write_bytes((tmp_path / "0.png").read_bytes()[:60])
    picture(tmp_path, 1, "blue", size=(900, 2))
    rows[2]["completion"] = "It is <|image_pad|>."
    rows[3]["image"] = "gone.png"
    data = prepare(vlm_recipe(tmp_path, "qwen", rows, "data.max_bad_fraction=1")).data
    assert data.summary.dropped == {"broken image": 1, "refused image": 1, "image token in text": 1, "missing image": 1}
    assert "0.png is damaged" in (data.folder / "dropped.csv").read_text()


def test_a_template_or_model_that_cannot_see_is_an_error(tmp_path, tiny_llama):
    rows = picture_rows(tmp_path, 1)
    with pytest.raises(UserError, match="line 1: the chat template renders 0 of 1 images"):
        prepare(vlm_recipe(tmp_path, "qwen", rows, "data.chat_template=chatml"))
    with pytest.raises(UserError, match="is of type llama"):
        prepare(vlm_recipe(tmp_path, "qwen", rows, f"model.name={tiny_llama}"))


def test_a_misspelt_image_column_does_not_train_on_the_text_alone(tmp_path):
    rows = [{"photo": picture(tmp_path, 0, "blue"), "prompt": "What colour?", "completion": "It is blue."}]
    with pytest.raises(UserError, match='no training row has an image in "foto"'):
        prepare(vlm_recipe(tmp_path, "qwen", rows, "data.columns.image=foto"))


def test_template_arguments_reach_training_scoring_prompts_and_the_saved_processor(tmp_path):
    recipe = vlm_recipe(tmp_path, "qwen", picture_rows(tmp_path, 2), f"data.test={tmp_path}/rows.jsonl")
    own = AutoProcessor.from_pretrained(recipe.model.name).chat_template
    (tmp_path / "toned.jinja").write_text("{{ tone }}! {{ strftime_now('%Y') }} " + own)
    recipe.data.chat_template, recipe.data.template_kwargs = str(tmp_path / "toned.jinja"), {"tone": "recipe"}
    prepared = prepare(recipe)
    processor = AutoProcessor.from_pretrained(prepared.data.processor)
    encoder, record = VLMEncoder(prepared.recipe, processor), prepared.data.split("test")[0]
    content = json.loads(record["row"])
    assert processor.apply_chat_template(content["messages"]).startswith("recipe! ")
    assert encoder.show(record).text.startswith("recipe! 2026 ")

    content["chat_template_kwargs"] = {"tone": "row"}
    (trained,) = sequences_of(encoder.encode(content).record)
    assert processor.tokenizer.decode(trained.ids).startswith("row! 2026 ")
    prompt = trained.ids[: trained.spans[0][0]]
    assert encoder.last_turn(content)[0].ids == prompt
    assert encoder.prompt(content["messages"][:-1], content["images"], content).ids == prompt
