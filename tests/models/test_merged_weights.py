import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from support.tiny import make_model
from tuneyard.models import merged_weights as merging
from tuneyard.models.cpu.layers import speed_up_layers
from tuneyard.models.loading import Loading, load_pretrained
from tuneyard.models.merged_weights import merged_weights

IDS = torch.arange(12)[None]


def with_lora(model, **options):
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False, r=4, **options))
    for name, weights in model.named_parameters():
        weights.data *= 1.2 if "magnitude" in name else 1
    speed_up_layers(model)
    return model.eval()


@torch.no_grad()
def run(model):
    """The logits, and the multiplications that they took."""
    with FlopCounterMode(display=False) as counter:
        return model(IDS).logits.float(), counter.get_total_flops()


def error(found, expected):
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"use_rslora": True}], ids=str)
def test_merged_layers_give_the_adapters_logits_at_the_bases_cost_and_leave_no_trace(options):
    base = make_model("qwen2").half()
    model = with_lora(copy.deepcopy(base), lora_alpha=3, **options)
    (expected, _), weights = run(model), copy.deepcopy(model.state_dict())
    with pytest.raises(KeyboardInterrupt), merged_weights(model):
        found, cost = run(model)
        raise KeyboardInterrupt
    assert error(found, expected) < 0.01 < 0.3 < error(run(base)[0], expected)
    assert cost == run(base)[1]
    assert torch.equal(run(model)[0], expected)
    assert all(torch.equal(values, weights[name]) for name, values in model.state_dict().items())


@pytest.mark.parametrize(
    ("why", "dora"), [("it would round away", False), ("memory is short", False), ("4 bits", False), ("4 bits", True)]
)
def test_an_adapter_that_cannot_be_merged_safely_still_counts_in_full(why, dora, monkeypatch, tmp_path):
    base = make_model().bfloat16()
    if why == "4 bits":
        base.save_pretrained(tmp_path)
        base = load_pretrained(AutoModelForCausalLM, Loading(tmp_path, torch.device("cpu"), torch.bfloat16, "4bit"))
    model = with_lora(base, lora_alpha=0.01 if why == "it would round away" else 4, use_dora=dora)
    if why == "memory is short":
        monkeypatch.setattr(merging, "free_bytes", lambda model: 100_000)
    with merged_weights(model):
        found, _ = run(model)
    assert torch.equal(found, run(model)[0])


def test_a_disabled_adapter_is_not_merged():
    model = with_lora(make_model().half())
    with model.disable_adapter():
        expected, _ = run(model)
        with merged_weights(model):
            assert torch.equal(run(model)[0], expected)
