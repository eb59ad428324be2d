import time

import pytest

from support.templates import encoder_for, tokenizer_for
from tuneyard.errors import UserError
from tuneyard.methods.grpo import rollouts
from tuneyard.methods.grpo.tools import Toolbox
from tuneyard.models.sampling import Sample
from tuneyard.recipes.grpo import GRPOSettings


def weather(city: str) -> str:
    """Gives the weather.

    Args:
        city: A city.
    """
    time.sleep(60 * (city == "Atlantis"))
    return "RAIN7"


def undescribed(city):
    return city


def toolbox_for(template, tool="weather", **settings):
    tokenizer = tokenizer_for(template)
    settings = GRPOSettings(tools=f"{__file__}:{tool}", **settings)
    return Toolbox(settings, encoder_for(tokenizer).template, tokenizer), tokenizer


@pytest.mark.parametrize("template", ["qwen3", "llama3_1", "gptoss", "glm4moe", "gemma4", "olmo3_instruct"])
def test_a_result_follows_a_call_as_the_template_writes_it(template):
    toolbox, tokenizer = toolbox_for(template)
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    result, worked = toolbox.call(function)
    turns = [
        {"role": "user", "content": "Umbrella?"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "call00000", "type": "function", "function": function}],
        },
        result | {"tool_call_id": "call00000"},
    ]
    whole = tokenizer.apply_chat_template(turns, tools=toolbox.schemas, add_generation_prompt=True, tokenize=False)
    ours = tokenizer.decode(toolbox.result_ids([result], {}))
    assert worked and "RAIN7" in ours and whole.endswith(ours)
    after_arguments = whole.removesuffix(ours).rpartition("Oslo")[2]
    stops = {*encoder_for(tokenizer).stop_tokens, "<|im_end|>"}
    assert sum(map(after_arguments.count, stops)) == 1 and after_arguments.endswith(tuple(stops))


def test_more_calls_at_once_than_the_template_can_write_cut_the_answer_off(grpo_recipe, monkeypatch):
    tokenizer = tokenizer_for("llama3_1")
    tokenizer.chat_template += "{# Edited, so no parser is known for it. #}"
    calls = tokenizer.encode(2 * '{"name": "weather", "parameters": {"city": "Oslo"}}' + "<|eot_id|>")
    monkeypatch.setattr(rollouts, "answer_requests", lambda *_: [Sample(calls, stopped=True)])
    policy = rollouts.Policy(grpo_recipe(f"grpo.tools={__file__}:weather"), None, tokenizer, 0)
    policy.answer([rollout := rollouts.Rollout([1], {})], limit=1000)
    assert (rollout.calls, rollout.is_cut_off, rollout.sequence.ids) == (2, True, [1, *calls])


def test_a_tool_that_hangs_gives_the_model_an_error():
    toolbox, _ = toolbox_for("qwen2_5", timeout=0.1)
    result, worked = toolbox.call({"name": "weather", "arguments": {"city": "Atlantis"}})
    assert (result["content"], worked) == ("{'error': 'No result after 0.1 seconds.'}", False)


@pytest.mark.parametrize(
    ("template", "tool", "message"),
    [("qwen2_5", "undescribed", "Give the function type hints"), ("gemma3", "weather", "data.chat_template")],
)
def test_tools_that_the_model_could_not_use_are_refused(template, tool, message):
    with pytest.raises(UserError, match=message):
        toolbox_for(template, tool)
