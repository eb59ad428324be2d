import pytest
import torch

from support.sharing import random_rows, with_lora, with_sharing
from support.tiny import make_model
from tuneyard.evaluation.likelihood import likelihoods
from tuneyard.models import inference


def test_scoring_takes_smaller_micro_batches_when_memory_is_short(monkeypatch):
    model, rows, passes = make_model().eval(), random_rows(0), []
    sharing = with_sharing(model)
    model.model.register_forward_hook(lambda *args: passes.append(1))
    roomy = likelihoods(model, sharing, rows, budget=1000)
    assert len(passes) == 1
    monkeypatch.setattr(inference, "free_bytes", lambda model: 0)
    short = likelihoods(model, sharing, rows, budget=1000)
    assert len(passes) == 1 + len(rows)
    assert [one.log_probability for one in short] == pytest.approx([one.log_probability for one in roomy], rel=1e-5)


def test_a_16_bit_model_is_scored_under_autocast_as_it_is_trained():
    model, seen = with_lora(make_model().bfloat16()).eval(), []
    sharing = with_sharing(model)
    model.get_base_model().model.register_forward_hook(lambda *args: seen.append(torch.is_autocast_enabled("cpu")))
    likelihoods(model, sharing, random_rows(0), budget=1000)
    assert seen == [True]
