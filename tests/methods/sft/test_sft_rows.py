import json

import pytest

from support.tiny import write_rows

PAIR = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
SYSTEM = {"role": "system", "content": "S"}


@pytest.fixture
def rows(tuneyard, tmp_path):
    return lambda given, *overrides: tuneyard("rows", write_rows(tmp_path / "rows.jsonl", given).name, *overrides)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": PAIR},
        {"messages": json.dumps(PAIR)},
        {"messages": str(PAIR)},
        {"messages": f"[{PAIR[0]}\n {PAIR[1]}]"},
        {"prompt": str(PAIR[:1]), "completion": str(PAIR[1:])},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"messages": [{"role": "User", "content": "Q"}, {"role": "Assistant", "content": "A"}]},
        {"messages": [{"role": m["role"], "content": [{"type": "text", "text": m["content"]}]} for m in PAIR]},
        {"messages": [*PAIR, {"role": "user", "content": "Thanks"}]},
        {"instruction": "Q", "input": "", "output": "A"},
        {"instruction": "Q", "instances": [{"input": "", "output": "A"}]},
        {"prompt": "Q", "completion": "A"},
        {"Prompt": "Q", "COMPLETION": "A"},
        {"prompt": PAIR[:1], "completion": PAIR[1:]},
        {"input": "Q", "output": "A"},
        {"question": "Q", "answer": "A", "messages": None},
        {"prompt": "Q", "completion": "A", "text": "Q A"},
    ],
    ids=str,
)
def test_every_shape_reads_as_the_same_dialogue(rows, row):
    assert rows([row]).lines == [{"messages": PAIR}]


def test_alpaca_input_history_and_system_all_reach_the_dialogue(rows):
    row = {"instruction": "Add", "input": "1 2", "output": 3, "system": "S", "history": [["Q", "A"]]}
    last = [{"role": "user", "content": "Add\n\n1 2"}, {"role": "assistant", "content": "3"}]
    assert rows([row]).lines == [{"messages": [SYSTEM, *PAIR, *last]}]


def test_the_system_prompt_yields_to_a_dialogues_own(rows):
    read = rows([{"messages": PAIR}, {"messages": [SYSTEM, *PAIR]}], "data.system_prompt=Be: brief # now").lines
    assert [row["messages"][0]["content"] for row in read] == ["Be: brief # now", "S"]


def test_an_answer_that_is_an_object_is_trained_as_json(rows):
    (row,) = rows([{"prompt": "Q", "completion": {"from": "Köln", "n": 1}}]).lines
    assert row["messages"][1]["content"] == '{"from": "Köln", "n": 1}'


def test_openai_and_sharegpt_tool_calls_read_alike(rows):
    function = {"name": "fly", "parameters": {"type": "object"}}
    call = {"type": "function", "function": {"name": "fly", "arguments": {"height": 5}}}
    openai = {
        "messages": [
            PAIR[0],
            {"role": "assistant", "tool_calls": [{"function": {"name": "fly", "arguments": '{"height": 5}'}}]},
        ],
        "tools": [{"type": "function", "function": function}],
    }
    sharegpt = {
        "conversations": [
            {"from": "human", "value": "Q"},
            {"from": "function_call", "value": json.dumps(call["function"])},
        ],
        "tools": json.dumps([function]),
    }
    expected = {
        "messages": [PAIR[0], {"role": "assistant", "content": "", "tool_calls": [call]}],
        "tools": openai["tools"],
    }
    assert rows([openai, sharegpt]).lines == [expected, expected]


def test_a_space_in_a_columns_name_stands_for_an_underscore(rows):
    assert rows([{"System Prompt": "S", "Question": "Q", "Answer": "A"}]).lines == [{"messages": [SYSTEM, *PAIR]}]


@pytest.mark.parametrize("answer", ["['a',  1.50]", "[1,2]", "[" * 70 + "]" * 70, '["\\ud83d"]', "[see above]"])
def test_an_answer_that_only_looks_like_a_list_stays_as_typed(rows, answer):
    assert rows([{"prompt": "Q", "completion": answer}]).lines[0]["messages"][1]["content"] == answer


def test_mapped_columns_win_over_detected_ones(rows):
    row = {"Text": "Q", "label": "A", "answer": "not this"}
    assert rows([row], "data.columns.prompt=text", "data.columns.completion=label").lines == [{"messages": PAIR}]


def test_plain_text_beside_an_unused_column_suggests_the_mapping(rows):
    outcome = rows([{"text": "Q", "category": "A"}])
    assert outcome.lines == [{"text": "Q"}]
    assert "{prompt: text, completion: category}" in outcome.err


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "narrator", "content": "x"}, *PAIR]}, 'turn 1 of "messages" has the role "narrator"'),
        ({"prompt": "Q", "completion": " "}, '"completion" is empty'),
        ({"messages": PAIR[:1]}, "it has no assistant turn"),
        ({"messages": "hello"}, '"messages" holds text that is not JSON'),
        ({"messages": '[{"role": "user", "content": "\\ud83d"}]'}, "After '' comes half an emoji"),
        ({"messages": "[" * 70 + "]" * 70}, "The row is nested more than 64"),
        ({"messages": "[" * 9000 + "]" * 9000}, "The row is nested more than 64"),
        ({"prompt": "Q", "completion": "A", "image": "cat.png"}, "it holds an image"),
        ({"title": "Q", "body": "A"}, 'its columns ("title", "body")'),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(rows, row, message):
    outcome = rows([{"messages": PAIR}, row])
    assert outcome.code == 2
    assert f"rows.jsonl, line 2: {message}" in outcome.err
    assert rows([{"messages": PAIR}, row], "data.max_bad_fraction=0.5").lines == [{"messages": PAIR}]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.columns.prompt=txet", 'there is no column "txet"; the row has "text", "label"'),
        ("data.columns.label=completion", "Ours goes first: completion: label"),
    ],
)
def test_a_wrong_mapping_says_what_there_is(rows, override, message):
    outcome = rows([{"text": "Q", "label": "A"}], override)
    assert (outcome.code, message in outcome.err) == (2, True), outcome.err


@pytest.mark.parametrize(
    ("name", "count"),
    [("drone_training", 39), ("toy_chat_fine_tuning", 5), ("gsm8k_test", 300), ("self_instruct_seed_tasks", 162)],
)
def test_public_files_read_whole(tuneyard, shared_data, name, count):
    assert len(tuneyard("rows", shared_data / f"{name}.jsonl").lines) == count
