import json

import pytest

from support.tiny import write_rows
from support.tiny_vlm import picture
from tuneyard.data.columns import Columns
from tuneyard.data.images import load_image
from tuneyard.errors import BadRow
from tuneyard.methods.vlm.rows import linked_files, read
from tuneyard.recipes.chat import ChatDataSettings

IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def chat(question, answer="A"):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@pytest.fixture
def row(tmp_path):
    picture(tmp_path, 0, "blue")
    picture(tmp_path, 1, "green")

    def read_one(fields, mapping=None, **settings):
        (result,) = read(Columns(fields, mapping or {}, tmp_path), ChatDataSettings(train="x", **settings))
        return result

    return read_one


@pytest.mark.parametrize(
    "fields",
    [
        {"image": "0.png", "prompt": "Q", "completion": "A"},
        {"Image": "0.png", "Question": "Q", "Answer": "A"},
        {"images": '["0.png"]', "instruction": "<image>Q", "input": "", "output": "A"},
        {"file_name": "0.png", "prompt": "Q", "text": "A"},
        {"image": "0.png", "conversations": [{"from": "human", "value": "<image>Q"}, {"from": "gpt", "value": "A"}]},
        {"images": ["0.png"], "messages": chat("Q")},
        {"images": ["0.png"], "messages": chat([{"type": "image", "text": None}, text("Q")], [text("A")])},
        {"images": ["0.png"], "prompt": chat([IMAGE, text("Q")])[:1], "completion": chat("")[1:]},
        {"messages": chat([{"type": "image", "image": "0.png"}, text("Q")])},
        {"messages": chat([{"type": "image_url", "image_url": {"url": "0.png"}}, text("Q")])},
    ],
)
def test_every_shape_gives_the_same_row(row, tmp_path, fields):
    assert row(fields).content == {"messages": chat([IMAGE, text("Q")]), "images": [str(tmp_path / "0.png")]}


def test_an_image_may_come_alone_and_a_row_without_one(row):
    for fields in ({"image": "0.png", "svg": "A"}, {"image": "0.png", "prompt": "", "caption": "A"}):
        assert row(fields).content["messages"] == chat([IMAGE])
    assert row({"image": None, "prompt": "Q", "answer": "A"}).content == {"messages": chat("Q"), "images": []}


def test_several_images_keep_their_places(row, tmp_path):
    first = [text("a "), IMAGE, text(" b "), {"type": "image", "path": "0.png"}]
    content = row({"images": ["1.png", "0.png"], "messages": chat(first) + chat("c <image>")}).content
    assert content["messages"] == chat([text("a "), IMAGE, text(" b "), IMAGE]) + chat([text("c "), IMAGE])
    assert content["images"] == [str(tmp_path / name) for name in ("1.png", "0.png", "0.png")]


def test_an_image_after_the_last_answer_goes_with_its_turn(row, tmp_path):
    result = row({"images": ["0.png", "1.png"], "messages": chat("<image>") + chat("<image>")[:1]})
    assert result.content["images"] == [str(tmp_path / "0.png")]
    assert "after their last answer" in result.warning


def test_the_split_follows_the_first_turn_and_the_images_content(row, tmp_path):
    asked = {"prompt": "Q", "completion": "A"}
    group = row(asked | {"image": "0.png"}).group
    same = {"image": (tmp_path / "0.png").read_bytes(), "prompt": "<image>\nQ", "completion": "B"}
    assert row(same, system_prompt="S").group == group
    assert row(asked | {"image": "1.png"}).group != group
    assert row(asked | {"image": "0.png", "prompt": "R"}).group != group


def test_a_row_links_its_images_so_that_a_changed_one_makes_other_data(row, tmp_path):
    fields = {"images": "['0.png', '1.png']", "svg": "A", "page": "7"}
    assert linked_files(row(fields, {"group": "page"}).content) == [tmp_path / "0.png", tmp_path / "1.png"]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"image": "gone.png", "svg": "A"}, "missing image"),
        ({"image": "0.png", "svg": ""}, "empty value"),
        ({"image": "", "svg": "A"}, "empty value"),
        ({"prompt": "<image>Q", "completion": "A"}, "images and placeholders differ"),
        ({"images": ["0.png", "1.png"], "prompt": "<image>Q", "completion": "A"}, "images and placeholders differ"),
        ({"image": "0.png", "messages": chat("Q", [IMAGE])}, "image in an answer"),
        ({"messages": chat([{"type": "video", "video": "x.mp4"}])}, "other media"),
        ({"videos": ["x.mp4"], "messages": chat("Q")}, "other media"),
        ({"messages": chat([{"type": "image_url", "image_url": "https://example.invalid/x"}])}, "image is a URL"),
        ({"image": "0.png", "messages": chat("Q")[:1]}, "no answer"),
        ({"photo": "0.png", "words": "A"}, "unknown shape"),
    ],
)
def test_a_row_that_cannot_be_trained_says_why(row, fields, reason):
    with pytest.raises(BadRow) as caught:
        row(fields)
    assert caught.value.reason == reason


def test_an_image_column_under_another_name_is_pointed_out(row):
    fields = {"photo": "0.png", "prompt": "Q", "completion": "A"}
    assert "{image: photo}" in row(fields).warning
    assert row(fields | {"photo": "none taken"}).warning is None
    assert row(fields, {"image": "photo"}).content["images"]


def test_rows_reads_an_image_column_of_datasets(tuneyard, tmp_path):
    from datasets import Dataset, Features, Image, List, Value

    blue, green = (
        {"bytes": (tmp_path / picture(tmp_path, number, colour)).read_bytes(), "path": None}
        for number, colour in enumerate(["blue", "green"])
    )
    columns = {"images": [[blue, green], []], "prompt": ["Q", "R"], "answer": ["A", "B"]}
    features = Features(images=List(Image()), prompt=Value("string"), answer=Value("string"))
    Dataset.from_dict(columns, features).to_parquet(tmp_path / "x.parquet")
    first, second = tuneyard("rows", "x.parquet", "--method", "vlm").lines
    assert [load_image(uri).getpixel((5, 5)) for uri in first["images"]] == [(20, 30, 230), (20, 200, 30)]
    assert second["images"] == []


def test_rows_names_the_line_of_a_missing_image_and_reads_its_own_output(tuneyard, tmp_path):
    (data := tmp_path / "data").mkdir()
    write_rows(data / "x.jsonl", [{"image": name, "svg": "A"} for name in (picture(data, 0, "blue"), "gone.png")])
    outcome = tuneyard("rows", "data/x.jsonl", "--method", "vlm", "data.max_bad_fraction=0.5")
    assert "x.jsonl, line 2: there is no image" in outcome.err
    (tmp_path / "again.jsonl").write_text(outcome.out)
    assert tuneyard("rows", "again.jsonl", "--method", "vlm").lines == [json.loads(outcome.out)]


def test_an_image_named_both_in_a_turn_and_in_a_column_is_seen_once(row):
    turns = chat([{"type": "image", "image": "0.png"}, text("Q")])
    assert len(row({"images": ["0.png"], "messages": turns}).content["images"]) == 1
    with pytest.raises(BadRow, match="other images"):
        row({"images": ["1.png"], "messages": turns})


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"text": "Is there a dog?", "label": "yes"}, "text"),
        ({"problem": "Find x", "answer": "3"}, "problem"),
        ({"image_2": "1.png", "prompt": "Differ?", "completion": "Yes"}, "image_2"),
    ],
)
def test_a_question_or_picture_that_is_not_read_is_pointed_out(row, fields, named):
    assert named in row({"image": "0.png"} | fields).warning


def test_another_column_does_not_stand_in_for_a_blank_answer(row):
    with pytest.raises(BadRow, match='"svg" is empty'):
        row({"image": "0.png", "svg": "", "caption": "a sun"})
