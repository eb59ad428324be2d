"""Each patch against the real library: first what the library does by itself, then what it does when patched."""

import json
import socket
import subprocess
import sys
from contextlib import suppress

import pytest
import torch

from support.steps import prepare
from support.tiny import make_model
from tuneyard import patches

IDS = torch.tensor([[5, 6, 7, 8]])


@pytest.fixture
def silent_server():
    """The URL of a socket that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def hub_session():
    from huggingface_hub import close_session, get_session

    close_session()
    yield get_session()
    close_session()


def test_replaced_forward_serves_one_module_and_saves_nothing():
    patched, other, inputs = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.ones(2)
    patches.replace_forward(patched, lambda layer, inputs: layer.bias)
    assert patched(inputs) is patched.bias
    torch.testing.assert_close(other(inputs), other.weight.sum(dim=1) + other.bias)
    assert list(patched.state_dict()) == ["weight", "bias"]


def test_loaded_model_switches_its_attention_at_once():
    model = make_model().eval()
    assert patches.attention_of(model.config) == "sdpa"
    assert not model(IDS, output_attentions=True).attentions  # only eager attention has weights to show
    patches.set_attention(model.config, "eager")
    assert patches.attention_of(model.config) == "eager"
    assert [weights.shape for weights in model(IDS, output_attentions=True).attentions] == [(1, 4, 4, 4)] * 2


def test_saved_stop_tokens_are_not_marked_as_a_copy_of_the_config(tmp_path):
    model = make_model(eos_token_id=1)
    model.generation_config.eos_token_id = [1, 2]

    def is_marked():
        model.save_pretrained(tmp_path)
        return json.loads((tmp_path / "generation_config.json").read_bytes()).get("_from_model_config")

    assert is_marked()
    patches.keep_stop_tokens(model.generation_config)
    assert not is_marked()
    assert type(model).from_pretrained(tmp_path).generation_config.eos_token_id == [1, 2]


def test_dpo_loss_asks_no_other_rank(sft_recipe, tmp_path, monkeypatch):
    from trl import DPOTrainer

    from tuneyard.recipes import load_recipe

    rows = [{"prompt": f"Colour {number}?", "chosen": "red", "rejected": "blue"} for number in range(4)]
    sft_recipe(rows=rows)
    trainer = prepare(load_recipe(tmp_path / "colours.yaml", ["method=dpo"])).trainer()
    batch = trainer.collate(trainer.batch_items(trainer.train_dataset[0], 0))
    accelerator, gathered = trainer.accelerator, []
    for name in ("gather", "gather_for_metrics"):
        monkeypatch.setattr(accelerator, name, lambda values: gathered.append(values) or values)

    stock = DPOTrainer.compute_loss(trainer, trainer.model, dict(batch))
    assert gathered
    gathered.clear()
    with patches.without_gathering(trainer):
        patched = DPOTrainer.compute_loss(trainer, trainer.model, dict(batch))
    assert not gathered
    assert patched == stock
    assert trainer.accelerator is accelerator


def test_trls_head_works_with_trainable_tokens():
    from peft import LoraConfig, get_peft_model
    from trl.trainer.utils import add_fused_lm_head

    model = make_model()
    expected = model(IDS, labels=IDS).loss
    add_fused_lm_head(model)
    get_peft_model(model, LoraConfig(target_modules=["q_proj"], trainable_token_indices={"lm_head": [5]}))
    with pytest.raises(AttributeError, match="bias"):
        model(IDS, labels=IDS, fused_lm_head=True)
    patches.expose_head_bias(model.get_output_embeddings())
    torch.testing.assert_close(model(IDS, labels=IDS, fused_lm_head=True).loss, expected)


@pytest.mark.parametrize("patched", [False, True])
def test_evaluating_a_4_bit_layer_leaves_its_weights_alone(patched, monkeypatch):
    patches.import_bitsandbytes()
    from bitsandbytes.nn import Linear4bit, modules

    monkeypatch.setattr(modules, "has_avx512bf16", lambda: True)
    layer = Linear4bit(64, 64, quant_type="nf4").to("cpu").eval()
    before = layer.weight.data.clone()
    if patched:
        patches.keep_trainable_layout(layer)
    # Without the patch, a CPU that only claims to have the kernel may fail after the repacking.
    with suppress(*() if patched else (Exception,)):
        layer(torch.ones(2, 64))
    assert torch.equal(layer.weight.data, before) == patched


# Only a new process has yet to import bitsandbytes. Its CPU claims bfloat16, and a stand-in notes each download.
IMPORTS = """
import ctypes, sys, types
from tuneyard.patches import import_bitsandbytes
import torch

ctypes.CDLL.has_avx512bf16_cpu = staticmethod(lambda: True)
kernels = sys.modules["kernels"] = types.ModuleType("kernels")
kernels.get_kernel = lambda name, **options: print("download")
import_bitsandbytes()
assert sys.modules["kernels"] is kernels
assert "torch._inductor.compile_fx" not in sys.modules and torch.compile.__module__ == "torch"
print("unpatched")
torch.library.register_kernel = lambda *arguments, **options: lambda function: function
sys.modules["bitsandbytes._ops"].register_kernel = torch.library.register_kernel
import importlib
importlib.reload(sys.modules["bitsandbytes.backends.cpu.ops"])
"""


@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="the kernel is for x86")
def test_importing_bitsandbytes_downloads_no_kernel_and_loads_no_compiler():
    done = subprocess.run([sys.executable, "-c", IMPORTS], capture_output=True, text=True)
    assert done.stdout.split() == ["unpatched", "download"], done.stderr
    assert "Failed to load" not in done.stderr


def test_hub_client_gives_up_on_a_silent_server(hub_session, silent_server):
    from huggingface_hub import HfApi
    from huggingface_hub.utils import httpx

    assert hub_session.timeout.read is None
    patches.limit_hub_silence(0.05)
    patches.limit_hub_silence(3600)  # a limit that is set already stays
    assert hub_session.timeout.read == 0.05
    with pytest.raises(httpx.ReadTimeout):
        HfApi(endpoint=silent_server).whoami(token="stand-in")


def test_loading_a_data_set_pings_no_counter(monkeypatch):
    from datasets import config, load

    pings = []
    monkeypatch.setattr(config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr(config, "S3_DATASETS_BUCKET_PREFIX", "counter")
    monkeypatch.setattr(type(load.get_session()), "head", lambda session, url, **options: pings.append(url))
    load.increase_load_count("before")
    patches.stop_download_counts()
    load.increase_load_count("after")
    assert pings == ["counter/before/before.py"]


# Prefect sets its logging up once for the whole process.
LOGS = """
from prefect._internal.concurrency import logger
from prefect.logging.configuration import setup_logging
from tuneyard.patches import quiet_prefect_internals

setup_logging()
logger.error("before the patch")
quiet_prefect_internals()
logger.error("after the patch")
"""


def test_prefects_internal_log_stays_off_the_terminal():
    done = subprocess.run([sys.executable, "-c", LOGS], capture_output=True, text=True, check=True)
    assert "before the patch" in done.stderr
    assert "after the patch" not in done.stdout + done.stderr


def test_a_function_is_compiled_once_with_its_options_when_it_is_first_called(monkeypatch):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda function, **options: compiled.append(options) or function)
    with patches._compiling_at_first_call():
        double = torch.compile(dynamic=False)(lambda value: 2 * value)
    assert compiled == []
    assert (double(2), double(value=3), compiled) == (4, 6, [{"dynamic": False}])
