import pytest

from support.steps import prepare
from tuneyard.data.columns import Columns
from tuneyard.errors import BadRow
from tuneyard.methods import encoding, row_format

ASKED, ANSWERED = {"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "4"}


def read(row, **mapping):
    class Data:
        system_prompt = None

    columns = Columns(row, mapping)
    (one,) = row_format("grpo").read(columns, Data)
    assert not columns.unused()
    return one.content


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "2 + 2?", "completion": "4"},
        {"Question": "2 + 2?", "Answer": 4},
        {"problem": "2 + 2?", "solution": "4"},
        {"prompt": [ASKED], "ground_truth": "4"},
        {"messages": [ASKED, ANSWERED]},
        {"messages": [ASKED], "reference": "4"},
        {"messages": [ASKED], "answer": "4"},
        {"conversations": [{"from": "human", "value": "2 + 2?"}, {"from": "gpt", "value": "4"}]},
    ],
)
def test_a_reference_is_the_last_turn(row):
    assert read(row)["messages"] == [ASKED, ANSWERED]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "2 + 2?"},
        {"text": "2 + 2?"},
        {"prompt": [ASKED]},
        {"messages": [ASKED]},
        {"prompt": "2 + 2?", "answer": ""},
    ],
)
def test_a_prompt_needs_no_reference(row):
    assert read(row)["prompt"] == [ASKED]


def test_columns_keep_their_own_names_for_the_rewards():
    content = read({"Q": "2 + 2?", "A": "4", "tests": [1, 2], "note": None}, prompt="Q", completion="A")
    assert content == {
        "messages": [ASKED, ANSWERED],
        "columns": {"Q": "2 + 2?", "A": "4", "tests": [1, 2], "prompt": "2 + 2?"},
    }


@pytest.mark.parametrize(
    ("row", "mapping", "reason"),
    [
        ({"answer": "4"}, {}, "unknown shape"),
        ({"prompt": " "}, {}, "empty value"),
        ({"prompt": "2 + 2?"}, {"completion": "result"}, "missing column"),
        ({"messages": [{"role": "system", "content": "Add."}]}, {}, "no prompt"),
    ],
)
def test_a_row_without_a_prompt_or_a_named_column_is_bad(row, mapping, reason):
    with pytest.raises(BadRow) as problem:
        read(row, **mapping)
    assert problem.value.reason == reason


def test_the_model_is_asked_all_but_the_last_answer_and_a_prompt_without_room_is_dropped(grpo_recipe):
    rows = [{"messages": [ASKED, ANSWERED, ASKED, ANSWERED]}, {"prompt": "Hello " * 99}, {"prompt": "Hello"}]
    prepared = prepare(
        grpo_recipe("data.max_length=60", "data.system_prompt=null", "grpo.max_new_tokens=40", rows=rows)
    )
    method, summary = encoding("grpo"), prepared.data.summary
    encoder = method.encoder(prepared.recipe, method.load_processor(prepared.data.processor, prepared.recipe))
    question, opening = "<|im_start|>user\n2 + 2?<|im_end|>\n", "<|im_start|>assistant\n"
    assert [encoder.show(record).text for record in prepared.data.first_records(3)] == [
        f"{question}{opening}4<|im_end|>\n{question}{opening}",
        f"<|im_start|>user\nHello<|im_end|>\n{opening}",
    ]
    assert (summary.dropped, summary.lengths["max"]) == ({"prompt too long": 1}, 60)
    assert any("cut off sooner" in warning for warning in summary.warnings)
