import pytest
import torch

from tuneyard.models import memory
from tuneyard.models.devices import compute_dtype
from tuneyard.models.memory import Footprint, plan_memory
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


@pytest.mark.parametrize(("longest_row", "tokens", "checkpointing"), [(500, 700, False), (800, 1400, True)])
def test_activations_are_recomputed_only_when_the_longest_row_would_not_fit(
    sft_recipe, monkeypatch, longest_row, tokens, checkpointing
):
    # Four fifths of 10,000 bytes, less the fixed 1,000, leave 7,000.
    monkeypatch.setattr(memory, "memory_bytes", lambda device: 10_000)
    plan = plan_memory(Footprint(fixed=1000, per_token=10, per_token_checkpointed=5), sft_recipe(), longest_row)
    assert (plan.micro_batch_tokens, plan.activation_checkpointing) == (tokens, checkpointing)
