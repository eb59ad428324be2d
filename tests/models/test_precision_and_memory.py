import pytest
import torch

from tuneyard.errors import UserError
from tuneyard.models.devices import compute_dtype
from tuneyard.models.footprint import Footprint
from tuneyard.models.hardware import Hardware
from tuneyard.models.memory import plan_memory, remedies, shortage
from tuneyard.recipes.base import ModelSettings


@pytest.mark.parametrize(
    ("device", "has_bf16", "expected"),
    [
        ("cuda", True, torch.bfloat16),
        ("cuda", False, torch.float16),
        ("cpu", True, torch.float32),
        ("mps", True, torch.float32),
    ],
)
def test_the_precision_suits_the_device(device, has_bf16, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    assert compute_dtype(ModelSettings(name="x"), torch.device(device)) == expected


COST = Footprint(fixed=1000, per_token=10, per_token_checkpointed=5)
SMALL_GPU = Hardware("cuda", 10_000, torch.bfloat16)


@pytest.mark.parametrize(
    ("longest_row", "tokens", "checkpointing"), [(500, 700, False), (800, 1400, True), (1700, 1700, True)]
)
def test_activations_are_recomputed_only_when_the_longest_row_would_not_fit(
    sft_recipe, longest_row, tokens, checkpointing
):
    # Four fifths of 10,000 bytes, less the fixed 1,000, leave 7,000.
    plan = plan_memory(COST, sft_recipe(), longest_row, SMALL_GPU)
    assert (plan.micro_batch_tokens, plan.activation_checkpointing) == (tokens, checkpointing)


def test_a_gpu_that_the_weights_nearly_fill_still_takes_several_rows_at_once(sft_recipe):
    heavy = Footprint(fixed=8500, per_token=10, per_token_checkpointed=5)
    # A third of the 1,500 bytes that are left.
    assert plan_memory(heavy, sft_recipe(), 10, SMALL_GPU).micro_batch_tokens == 100
    assert plan_memory(heavy, sft_recipe(), 10, Hardware("cpu", 10_000, torch.float32)).micro_batch_tokens == 10


def test_a_micro_batch_that_was_set_too_large_is_named_as_the_cause(sft_recipe):
    recipe = sft_recipe("compute.micro_batch_tokens=4096")
    assert remedies(COST, recipe, 100, SMALL_GPU).startswith("Lower compute.micro_batch_tokens")
    assert remedies(COST, recipe, 3000, SMALL_GPU).startswith("Lower data.max_length")


def test_a_row_is_refused_only_past_the_estimates_error_and_unless_the_user_insists(sft_recipe):
    assert shortage(COST, sft_recipe(), 2090, SMALL_GPU) is None
    assert "Lower data.max_length" in shortage(COST, sft_recipe(), 2110, SMALL_GPU)
    assert shortage(COST, sft_recipe("compute.micro_batch_tokens=512"), 2110, SMALL_GPU) is None
    without = sft_recipe("compute.activation_checkpointing=false")
    assert "Set compute.activation_checkpointing: auto" in shortage(COST, without, 1100, SMALL_GPU)


@pytest.mark.parametrize(
    ("text", "gigabytes", "processes", "dtype"),
    [
        ("H100", 80, 1, torch.bfloat16),
        ("8xA100-40GB", 40, 8, torch.bfloat16),
        ("2 x 24gb", 24, 2, torch.bfloat16),
        ("4×t4", 16, 4, torch.float16),
        ("RTX 4090", 24, 1, torch.bfloat16),
        ("A100 40GB", 40, 1, torch.bfloat16),
        ("L40S", 48, 1, torch.bfloat16),
    ],
)
def test_gpus_can_be_named(sft_recipe, text, gigabytes, processes, dtype):
    assert Hardware.named(text, sft_recipe()) == Hardware("cuda", gigabytes * 10**9, dtype, processes)


@pytest.mark.parametrize("text", ["", "8", "8x", "0xH100", "H1000", "0GB", "big", "Z9-40GB"])
def test_an_unknown_gpu_is_refused_with_the_known_ones(sft_recipe, text):
    with pytest.raises(UserError, match=r"--gpu.*8x80GB.*H100"):
        Hardware.named(text, sft_recipe())
