import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch._subclasses import FakeTensorMode
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from support.benchmarks import benchmark
from support.steps import relative_error
from support.tiny import make_model
from tuneyard.models.cpu.layers import speed_up_layers
from tuneyard.models.fused_layers import avoid_planned_attention, norm_forward
from tuneyard.models.loading import Loading, load_pretrained

IDS = torch.randint(0, 400, (3, 20), generator=torch.Generator().manual_seed(0))


def with_lora(model, **options):
    return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False, r=4, **options))


def gradients(model, dtype, seed=0):
    model.zero_grad()
    torch.manual_seed(seed)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        model(IDS, labels=IDS).loss.backward()
    return {name: weights.grad for name, weights in model.named_parameters() if weights.requires_grad}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("qwen2", {"lora_dropout": 0.3}), ("gpt2", {}), ("llama", {"use_dora": True})],
    ids=str,
)
def test_in_16_bits_the_gradients_are_as_near_to_float32s_as_pefts_are(family, options):
    stock = with_lora(make_model(family).half(), lora_alpha=3, **options).train()
    exact, ours = copy.deepcopy(stock).float(), copy.deepcopy(stock)
    speed_up_layers(ours)
    expected, found = gradients(exact, torch.float32), gradients(ours, torch.float16)
    assert {slope.dtype for slope in found.values()} == {torch.float32}
    assert 0 < relative_error(found, expected) < 1.3 * relative_error(gradients(stock, torch.float16), expected) < 0.02


def test_a_disabled_adapter_adds_nothing():
    base = make_model().half()
    model = with_lora(copy.deepcopy(base))
    speed_up_layers(base), speed_up_layers(model)
    with model.disable_adapter():
        assert torch.equal(model(IDS).logits, base(IDS).logits)
    assert not torch.equal(model(IDS).logits, base(IDS).logits)


def test_on_a_4_bit_base_the_gradients_are_pefts(tmp_path):
    make_model().save_pretrained(tmp_path)
    loading = Loading(tmp_path, torch.device("cpu"), torch.bfloat16, "4bit")
    model = with_lora(load_pretrained(AutoModelForCausalLM, loading)).train()
    expected = gradients(model, torch.bfloat16)
    speed_up_layers(model)
    assert 0 < relative_error(gradients(model, torch.bfloat16), expected) < 0.06


def test_on_cuda_a_norm_is_one_operation_and_cudnn_plans_no_attention():
    with (
        FakeTensorMode(),
        torch.no_grad(),
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION),
    ):
        norm, states = LlamaRMSNorm(64), torch.empty(3, 64, dtype=torch.bfloat16, device="cuda")
        avoid_planned_attention(norm)
        assert torch.backends.cuda.cudnn_sdp_enabled()
        norm.weight = torch.nn.Parameter(torch.empty(64, dtype=torch.bfloat16, device="cuda"), requires_grad=False)
        avoid_planned_attention(norm)
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        with benchmark("counter").counting() as counts:
            norm_forward(norm, states)
    assert counts.by_name == {"_fused_rms_norm": 1}
