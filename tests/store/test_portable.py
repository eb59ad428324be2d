import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoTokenizer

from support.steps import prepare
from support.tiny import CHATML, make_tokenizer
from tuneyard.data.chat import parsing
from tuneyard.integrations.hub import public_files
from tuneyard.store.checkpoints import all_checkpoints, is_whole
from tuneyard.store.files import folder_hash
from tuneyard.store.portable import make_portable, portable_configs
from tuneyard.store.records import ModelSource
from tuneyard.worker.export import export

STORED = Path(__file__).parents[1] / "stored" / "0.1.0"
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 512}
LONG = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48}


def read(file):
    return json.loads(file.read_bytes())


def without_type(value):
    """`type` is the older name of `rope_type`."""
    return {k: without_type(v) for k, v in value.items() if k != "type"} if isinstance(value, dict) else value


# The keys as these families' configs have them on the Hub, where transformers 4 wrote them.
@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("llama", {"rope_theta": 1e5}),
        ("llama", {"rope_theta": 5e5, "rope_scaling": {"type": "llama3", "rope_type": "llama3", **LLAMA3}}),
        ("qwen2", {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "rope_type": "linear", "factor": 2.0}}),
        ("phi3", {"rope_theta": 2e4, "partial_rotary_factor": 1.0, "rope_scaling": {"type": "longrope", **LONG}}),
        ("stablelm", {"rope_theta": 2e4, "partial_rotary_factor": 0.5}),
        ("gpt_neox", {"rotary_emb_base": 2e4, "rotary_pct": 0.5}),
        ("gemma3_text", {"rope_theta": 3e6, "rope_local_base_freq": 2e4}),
        ("modernbert", {"global_rope_theta": 3e5, "local_rope_theta": 2e4}),
    ],
)
def test_a_config_gets_back_the_keys_that_it_came_with_and_loads_as_before(tmp_path, family, older):
    AutoConfig.for_model(family, dtype="bfloat16", **json.loads(json.dumps(older))).save_pretrained(tmp_path)
    before = AutoConfig.from_pretrained(tmp_path)
    make_portable(tmp_path)
    written, after = read(tmp_path / "config.json"), AutoConfig.from_pretrained(tmp_path)
    assert {key: written.get(key) for key in older} == older
    assert written["torch_dtype"] == "bfloat16"
    assert without_type(after.rope_parameters) == without_type(before.rope_parameters)
    assert portable_configs(tmp_path) == {}


def test_the_text_model_inside_another_gets_them_too(tmp_path):
    AutoConfig.for_model("llava", text_config={"model_type": "llama", "rope_theta": 7e4}).save_pretrained(tmp_path)
    make_portable(tmp_path)
    assert read(tmp_path / "config.json")["text_config"]["rope_theta"] == 7e4


@pytest.mark.parametrize("add_bos", [False, True])
@pytest.mark.parametrize("template", [CHATML, {"default": CHATML, "tool_use": "tools" + CHATML}])
def test_a_tokenizer_gets_its_template_class_and_special_tokens_and_loads_as_before(tmp_path, template, add_bos):
    make_tokenizer(template, add_bos=add_bos, extra_special_tokens=["<|im_start|>"]).save_pretrained(tmp_path)
    before = AutoTokenizer.from_pretrained(tmp_path)
    make_portable(tmp_path)
    written, after = read(tmp_path / "tokenizer_config.json"), AutoTokenizer.from_pretrained(tmp_path)
    named = written["chat_template"]
    assert (named if isinstance(named, str) else {one["name"]: one["template"] for one in named}) == template
    assert written["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert (written["additional_special_tokens"], "extra_special_tokens" in written) == (["<|im_start|>"], False)
    assert (written["add_bos_token"], written["add_eos_token"]) == (add_bos, False)
    assert (type(after), after.chat_template) == (type(before), template)
    assert after.all_special_tokens == before.all_special_tokens
    assert after.backend_tokenizer.to_str() == before.backend_tokenizer.to_str()


def test_a_trained_model_and_its_checkpoints_have_them(sft_recipe):
    prepared = prepare(sft_recipe("lora.enabled=false", "train.max_steps=1"))
    training = prepared.train()
    checkpoint = all_checkpoints(prepared.run.checkpoints)[-1]
    for folder in (prepared.run.model, checkpoint):
        assert read(folder / "config.json")["rope_theta"] == 10000
        assert read(folder / "tokenizer_config.json")["chat_template"] == CHATML
    assert is_whole(checkpoint)
    assert training.model_hash == folder_hash(prepared.run.model)


def test_a_run_of_the_first_release_is_exported_and_pushed_with_them_and_stays_as_it_is(tmp_path, tuneyard):
    adapter = shutil.copytree(STORED / "runs/colours/d13abb3ac2/model", tmp_path / "adapter")
    config = read(adapter / "adapter_config.json") | {"base_model_name_or_path": str(STORED / "base")}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    template, before = (adapter / "chat_template.jinja").read_text(), folder_hash(adapter)
    merged = Path(tuneyard("export", adapter, "--json").json["model_dir"])
    assert read(merged / "config.json")["rope_theta"] == 10000
    assert read(merged / "tokenizer_config.json")["chat_template"] == template
    assert json.loads(public_files(adapter)["tokenizer_config.json"])["chat_template"] == template
    assert json.loads(public_files(STORED / "base")["config.json"])["torch_dtype"] == "float32"
    assert folder_hash(adapter) == before


def test_an_export_holds_the_parser_of_its_tool_calls(tmp_path, sft_recipe):
    make_tokenizer(parsing.CHATML.read_text()).save_pretrained(tmp_path / "model")
    export(sft_recipe(), ModelSource(commit="built in"), tmp_path / "model", tmp_path / "out")
    written = '<tool_call>\n{"name": "paint", "arguments": {"colour": "blue"}}\n</tool_call>'
    parsed = AutoTokenizer.from_pretrained(tmp_path / "out").parse_response(written, prefix="")
    assert parsed["tool_calls"][0]["function"] == {"name": "paint", "arguments": {"colour": "blue"}}
