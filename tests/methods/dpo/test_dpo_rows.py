import json
import runpy
from importlib.resources import files

import pytest

from support.steps import prepare
from support.tiny import CHATML, make_tokenizer, save_model
from tuneyard.data.columns import Columns
from tuneyard.errors import BadRow, UnusableRow, UserError
from tuneyard.methods.dpo.encoding import DPOEncoder
from tuneyard.methods.dpo.rows import read
from tuneyard.recipes import load_recipe
from tuneyard.recipes.chat import ChatDataSettings


def user(text):
    return {"role": "user", "content": text}


def bot(text):
    return {"role": "assistant", "content": text}


def read_pair(fields, mapping=None, **data):
    (row,) = read(Columns(fields, mapping or {}), ChatDataSettings(train="x", **data))
    return row


SYSTEM = {"role": "system", "content": "Be brief."}
ASK, GOOD, BAD = user("Sky?"), bot("Blue."), bot("Red.")
PAIR = {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]}
EARLIER = [user("Hi"), bot("Hello")]


@pytest.mark.parametrize(
    "fields",
    [
        PAIR,
        {"prompt": "Sky?", "chosen": "Blue.", "rejected": "Red."},
        {"prompt": "Sky?", "messages": [ASK, BAD], "chosen": "Blue.", "rejected": "Red."},
        {"prompt": "\n\nHuman: Sky?\n\nAssistant:", "chosen": "Blue.", "rejected": "Red."},
        {
            "prompt": "\n\nHuman: Sky?\n\nAssistant:",
            "chosen": "\n\nHuman: Sky?\n\nAssistant: Blue.",
            "rejected": "\n\nHuman: Sky?\n\nAssistant: Red.",
        },
        {"Question": "Sky?", "Chosen": "Blue.", "Rejected": "Red.", "system": ""},
        {"instruction": "Sky?", "input": "", "chosen_response": "Blue.", "rejected_response": "Red."},
        {key: json.dumps(turns) for key, turns in PAIR.items()},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": None, "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "Sky?", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "Sky?", "messages": [ASK, GOOD], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"messages": [ASK, GOOD], "chosen": "Blue.", "rejected": "Red."},
        {"chosen": "\n\nHuman: Sky?\n\nAssistant: Blue.", "rejected": "\n\nHuman: Sky?\n\nAssistant: Red."},
        {
            "conversations": [{"from": "human", "value": "Sky?"}],
            "chosen": {"from": "gpt", "value": "Blue."},
            "rejected": {"from": "Assistant", "value": "Red."},
        },
    ],
)
def test_every_shape_gives_the_same_pair(fields):
    row = read_pair(fields)
    assert (row.content, row.group, row.warning) == (PAIR, "Sky?", None)


def test_columns_can_be_mapped():
    mapping = {"prompt": "q", "chosen": "rejected", "rejected": "b"}
    assert read_pair({"q": "Sky?", "rejected": "Blue.", "b": "Red."}, mapping).content == PAIR


def test_the_system_prompt_goes_to_pairs_without_one_and_leaves_the_split_alone():
    row = read_pair(PAIR, system_prompt="Be brief.")
    assert (row.content["prompt"], row.group) == ([SYSTEM, ASK], "Sky?")
    for own in (
        PAIR | {"system": "Be brief."},
        {"chosen": [SYSTEM, ASK, GOOD], "rejected": [SYSTEM, ASK, BAD]},
        {"prompt": [SYSTEM, ASK], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
    ):
        assert read_pair(own, system_prompt="Other").content["prompt"] == [SYSTEM, ASK]


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [("The sky is blue.", "The sky is black.", "The sky is"), ("天空是蓝色的", "天空是红色的", "天空是")],
)
def test_two_plain_texts_have_their_common_words_as_the_prompt(chosen, rejected, prompt):
    content = read_pair({"chosen": chosen, "rejected": rejected}).content
    assert content == {"prompt": prompt, "chosen": chosen[len(prompt) :], "rejected": rejected[len(prompt) :]}


def test_a_column_that_may_be_the_prompt_is_not_passed_over_silently():
    row = read_pair({"task": "Sky?", "chosen": "It is blue.", "rejected": "It is red."})
    assert row.guessed and "{prompt: task}" in row.warning
    assert "not used" in read_pair({"prompt": "Sea?", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]}).warning


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"prompt": "Sky?", "completion": "Blue."}, "unknown shape"),
        ({"prompt": "Sky?", "chosen": "Blue."}, "missing column"),
        ({"prompt": "Sky?", "chosen": "Blue.", "rejected": " "}, "empty value"),
        ({"prompt": "", "chosen": "It is blue.", "rejected": "It is red."}, "empty value"),
        ({"chosen": "Blue.", "rejected": "Red."}, "no prompt"),
        ({"chosen": [SYSTEM, GOOD], "rejected": [SYSTEM, BAD]}, "no prompt"),
        ({"chosen": [ASK, GOOD], "rejected": [user("Sea?"), BAD]}, "different prompts"),
        ({"chosen": [ASK, GOOD], "rejected": [ASK]}, "no answer"),
        (PAIR | {"images": ["sky.png"]}, "not text"),
        (PAIR | {"chosen": [{"role": "robot", "content": "Blue."}]}, "unknown role"),
    ],
)
def test_a_bad_pair_is_named_by_its_fault(fields, reason):
    with pytest.raises(BadRow) as caught:
        read_pair(fields)
    assert caught.value.reason == reason and not isinstance(caught.value, UnusableRow)


def shown(dpo_recipe, fields, *overrides, tokenizer=None):
    encoder = DPOEncoder(dpo_recipe(*overrides), tokenizer or make_tokenizer())
    return encoder.show(encoder.encode(read_pair(fields).content).record)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [*EARLIER, ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": EARLIER, "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"chosen": [*EARLIER, ASK, GOOD], "rejected": [*EARLIER, ASK, BAD, user("Sure?")]},
        {"history": [["Hi", "Hello"]], "prompt": "Sky?", "chosen": "Blue.", "rejected": "Red."},
    ],
)
def test_only_what_follows_the_common_turns_is_scored(dpo_recipe, fields):
    row = shown(dpo_recipe, fields)
    assert row.trained == ["Blue.<|im_end|>", "Red.<|im_end|>"]
    assert row.text.count("Hello") == 2


def test_user_turns_after_the_dialogues_part_are_not_scored(dpo_recipe):
    fields = {"chosen": [ASK, GOOD, user("Sure?"), bot("Yes.")], "rejected": [ASK, BAD]}
    assert shown(dpo_recipe, fields).trained == ["Blue.<|im_end|>", "Yes.<|im_end|>", "Red.<|im_end|>"]
    rewriting = CHATML.replace("{{ m['content'] }}", "{{ m['content'] if loop.last else m['content'] + '!' }}")
    with pytest.raises(BadRow, match="rewrites the earlier ones"):
        shown(dpo_recipe, fields, tokenizer=make_tokenizer(rewriting))


def test_plain_texts_are_scored_after_their_common_words_behind_one_bos(dpo_recipe):
    fields = {"chosen": "It is blue.", "rejected": "It is black."}
    row = shown(dpo_recipe, fields, tokenizer=make_tokenizer(add_bos=True))
    assert row.trained == [" blue.</s>", " black.</s>"] and row.text.startswith("<s>It is")


def test_a_template_and_a_tokenizer_that_both_add_bos_give_one(dpo_recipe):
    row = shown(dpo_recipe, PAIR, tokenizer=make_tokenizer("{{ bos_token }}" + CHATML, add_bos=True))
    assert row.text.count("<s>") == 2  # one for each side


def test_a_cut_answer_gets_no_end_token(dpo_recipe):
    chosen, rejected = shown(dpo_recipe, PAIR | {"chosen": "It is blue. " * 40}, "data.max_length=40").trained
    assert "<|im_end|>" not in chosen and rejected == "Red.<|im_end|>"


def test_tools_that_the_template_would_lose_are_an_error(dpo_recipe):
    with pytest.raises(UserError, match="leave out the tools"):
        shown(dpo_recipe, PAIR | {"tools": [{"name": "look"}]})


def test_pairs_with_nothing_to_compare_are_dropped_and_counted(dpo_recipe):
    long = "It is blue. " * 40
    rows = [
        PAIR,
        {"prompt": "Sea?", "chosen": "Blue.", "rejected": "Blue."},
        {"prompt": "Sea?", "chosen": long + "Yes.", "rejected": long + "No."},
        {"prompt": long, "chosen": "Yes.", "rejected": "No."},
    ]
    summary = prepare(dpo_recipe("data.max_length=40", rows=rows)).data.summary
    assert summary.rows_kept == 1
    assert summary.dropped == {"identical answers": 1, "identical after truncation": 1, "prompt too long": 1}


def test_a_tokenizer_without_bos_pad_or_template_trains(dpo_recipe, tmp_path):
    model = save_model(tmp_path / "bare", tokenizer=make_tokenizer(None, markers=(), bos_token=None))
    prepared = prepare(dpo_recipe(f"model.name={model}"))
    assert prepared.train().steps == 3
    assert any("trainable_tokens" in name for name in prepared.weights())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["dpo.loss_type=aot"], "how a step is cut"),
        (["dpo.loss_type=aot_unpaired"], "how a step is cut"),
        (["dpo.loss_type=[sigmoid,sft]"], "how a step is cut"),
        (["dpo.loss_type=[sigmoid,ipo]"], "cannot be combined"),
        (["dpo.loss_type=sigmod"], "should be 'sigmoid'"),
        (["dpo.loss_type=ipo", "dpo.label_smoothing=0.1"], "no effect on ipo"),
        (["dpo.loss_type=exo_pair"], "needs label_smoothing"),
        (["beta=0.2"], "dpo.beta"),
    ],
)
def test_a_loss_that_cannot_be_trained_as_asked_is_refused(dpo_recipe, overrides, message):
    with pytest.raises(UserError, match=message):
        dpo_recipe(*overrides)


def test_real_sharegpt_pairs_are_read_whole(shared_data, tuneyard):
    source = json.loads((shared_data / "dpo_en_demo.json").read_bytes())
    pairs = tuneyard("rows", shared_data / "dpo_en_demo.json", "--method", "dpo").lines
    for theirs, ours in zip(source, pairs, strict=True):
        assert [turn["content"] for turn in ours["prompt"]] == [turn["value"] for turn in theirs["conversations"]]
        assert [ours["chosen"], ours["rejected"]] == [[bot(theirs[side]["value"])] for side in ("chosen", "rejected")]


def test_the_example_ships_what_its_generator_writes():
    folder = files("tuneyard.examples") / "dpo"
    pairs = [json.loads(line) for line in (folder / "replies.jsonl").read_text(encoding="utf-8").splitlines()]
    assert runpy.run_path(str(folder / "make_replies.py"))["make_replies"]() == pairs
    assert len({pair["prompt"] for pair in pairs}) == len(pairs)
    assert {load_recipe(file).method for file in folder.rglob("*.yaml")} == {"dpo"}
