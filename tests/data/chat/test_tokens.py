"""Work and memory stop at the length limit."""

import random
from types import SimpleNamespace

import pytest
from transformers.utils import chat_template_utils

from support.templates import CALLS, RESULT, assistant, encoder_for, tokenizer_for, user
from support.tiny import CHATML, make_tokenizer
from tuneyard.data.chat.arguments import TRAINING_DAY
from tuneyard.errors import UnusableRow
from tuneyard.methods.chat.encoding import sequences_of
from tuneyard.methods.dpo.encoding import DPOEncoder
from tuneyard.methods.mlm.encoding import MLMEncoder
from tuneyard.methods.mlm.vocabulary import text_tokenizer
from tuneyard.recipes import MLMRecipe


def watched(tokenizer, monkeypatch):
    """The length of each text that is tokenised, and of each that is rendered."""
    tokenised, rendered = [], []
    encode, render = tokenizer.encode, tokenizer.apply_chat_template

    def rendering(*given, **options):
        rendered.append(len(text := render(*given, **options)))
        return text

    monkeypatch.setattr(tokenizer, "encode", lambda text, **o: tokenised.append(len(text)) or encode(text, **o))
    monkeypatch.setattr(tokenizer, "apply_chat_template", rendering)
    return tokenised, rendered


@pytest.mark.parametrize(
    ("name", "max_length", "growth"),
    [
        ("qwen2_5", 400, 1.2),
        ("qwen3", 400, 1.2),
        ("qwen2_5", 100_000, 12),
        ("qwen3", 100_000, 12),
        ("gptoss", 100_000, 12),
    ],
)
def test_ten_times_the_turns_cost_ten_times_the_work_and_turns_past_the_limit_are_only_counted(
    name, max_length, growth, monkeypatch
):
    work = []
    for exchanges in (20, 200):
        encoder = encoder_for(tokenizer_for(name), max_length)
        tokenised, rendered = watched(encoder.tokenizer, monkeypatch)
        encoded = encoder.encode({"messages": [user("What colour is the sky?"), assistant("It is blue.")] * exchanges})
        assert bool(encoded.truncated) == (max_length == 400)
        work.append(sum(tokenised) + sum(rendered))
    assert work[1] <= growth * work[0]


def test_a_template_that_numbers_its_turns_is_rendered_whole():
    template = CHATML.replace("{{ m['role'] }}\n", "{{ m['role'] }}\n{{ loop.index }}. ")
    encoder = encoder_for(make_tokenizer(template))
    encoded = encoder.encode({"messages": [user("Sky?"), assistant("Blue.")] * 20})
    assert encoder.show(encoded.record).trained == [f"{number}. Blue.<|im_end|>" for number in range(2, 41, 2)]


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4_7", "nemotron_3_nano"])
def test_a_long_dialogue_with_rewritten_turns_has_the_prompts_that_inference_gives(name, monkeypatch):
    rng, messages = random.Random(0), []
    for number, steps in enumerate([0, 1, 0, 0, 9, 2, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0]):
        thought = rng.choice([{}, {"reasoning_content": f"R{number}"}])
        loop = [assistant("", tool_calls=CALLS, **thought), RESULT] * steps
        messages += [user(f"Q{number}"), *loop, assistant(f"A{number}", **thought)]
    encoder = encoder_for(tokenizer_for(name))
    sequences = sequences_of(encoder.encode({"messages": messages}).record)
    answers = [at for at, turn in enumerate(messages) if turn["role"] == "assistant"]
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: TRAINING_DAY))
    served = [encoder.tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True) for at in answers]
    prompts = [sequence.ids[:start] for sequence in sequences for start, _ in sequence.spans]
    assert prompts == [inputs["input_ids"] for inputs in served]


def test_an_answer_that_fits_again_once_reasoning_is_dropped_is_trained():
    calls = [{"type": "function", "function": {"name": "f", "arguments": {}}}]
    loop = [assistant("", tool_calls=calls, reasoning_content="x" * 500), {"role": "tool", "content": "1"}]
    encoder = encoder_for(tokenizer_for("qwen3"), 300)
    encoded = encoder.encode({"messages": [user("A"), *loop, assistant("B"), user("C"), assistant("Fits")]})
    assert encoder.show(encoded.record).trained[-1].endswith("Fits<|im_end|>")


LONG = "It is blue, the sky in picture 12. " * 10_000


@pytest.mark.parametrize(
    "content",
    [
        {"text": LONG},
        {"messages": [user("Sky?"), assistant(LONG)]},
        {"prompt": [user("Sky?")], "chosen": [assistant(LONG)], "rejected": [assistant("No")]},
        {"prompt": "Sky?", "chosen": f" {LONG}", "rejected": " No"},
    ],
)
def test_only_the_start_of_a_long_text_is_tokenised_and_its_tokens_are_those_of_the_whole(content, monkeypatch):
    encoder = encoder_for(make_tokenizer(), 64, **({"encoder": DPOEncoder} if "chosen" in content else {}))
    before = "" if "text" in content else "Sky? "
    if "messages" in content or isinstance(content.get("prompt"), list):
        before = "<|im_start|>user\nSky?<|im_end|>\n<|im_start|>assistant\n"
    expected = encoder.tokenizer.encode(before + LONG)[:64]
    tokenised, _ = watched(encoder.tokenizer, monkeypatch)
    encoded = encoder.encode(content)
    assert (sequences_of(encoded.record)[0].ids, "or more" in encoded.truncated) == (expected, True)
    assert max(tokenised) < len(LONG) / 5


def test_a_long_prompt_is_dropped_without_being_tokenised_whole(monkeypatch):
    encoder = encoder_for(make_tokenizer(), 64)
    tokenised, _ = watched(encoder.tokenizer, monkeypatch)
    with pytest.raises(UnusableRow, match="no answer fits"):
        encoder.encode({"messages": [user(LONG), assistant("Blue")]})
    assert max(tokenised) < len(LONG) / 5


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_masked_lm_keeps_the_side_that_its_tokenizer_keeps(side, monkeypatch):
    tokenizer = make_tokenizer(add_bos=True, truncation_side=side)
    expected = tokenizer.encode(f"{LONG}End", truncation=True, max_length=64)
    encoder = MLMEncoder(MLMRecipe(model={"name": "x"}, data={"train": "x", "max_length": 64}), tokenizer)
    tokenised, _ = watched(tokenizer, monkeypatch)
    assert encoder.encode({"text": f"{LONG}End"}).record["ids"] == expected
    assert max(tokenised) < len(LONG) / 5


def test_a_vocabulary_is_the_same_from_a_long_row_in_parts_as_from_the_whole(monkeypatch):
    text = "It's  blue,\n\n the 12 天空，是。 \n" * 50
    whole = text_tokenizer(lambda: iter([text]), 400).backend_tokenizer.to_str()
    monkeypatch.setattr("tuneyard.methods.mlm.vocabulary._PART_CHARACTERS", 3)
    assert text_tokenizer(lambda: iter([text]), 400).backend_tokenizer.to_str() == whole
