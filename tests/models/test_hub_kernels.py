"""The Hub's kernels need a GPU. These stand in for them, through the `kernels` library itself."""

import logging
from dataclasses import dataclass
from itertools import count

import pytest
import torch
from kernels import LayerRepository
from transformers.integrations import hub_kernels

from support.hub_server import HubServer
from support.tiny import make_model
from tuneyard.models.hub_kernels import _trusted_kernels, try_hub_kernels

IDS = torch.arange(20)[None]


@dataclass(frozen=True)
class Repository:
    kernel: object
    name: str = "kernels-community/activation"

    def load(self):
        return type("Layer", (torch.nn.Module,), {"forward": lambda layer, input: self.kernel(input)})


def offer(monkeypatch, repository):
    monkeypatch.setattr(hub_kernels, "get_kernel_mapping_transformers", lambda: {"SiLU": {"cpu": repository}})


def test_a_sound_kernel_runs_in_training_and_validation_alike(monkeypatch):
    calls = []
    offer(monkeypatch, Repository(lambda x: calls.append(1) or x * x.sigmoid()))
    model = make_model(attention_dropout=0.2).eval()
    expected, random_state = model(IDS).logits, torch.get_rng_state()
    assert try_hub_kernels(model, may_fetch=False) == ["SiLU"]
    assert torch.equal(random_state, torch.get_rng_state()) and not model.training
    assert all(weights.grad is None for weights in model.parameters())
    calls.clear()
    model.train()(IDS)
    torch.testing.assert_close(model.eval()(IDS).logits, expected)
    assert len(calls) == 4


def unsteady(x, calls=count()):  # noqa: B008
    return x * x.sigmoid() * (1 + next(calls) * 1e-6)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (torch.relu, "other outputs or gradients"),
        (lambda x: x * x.sigmoid().detach(), "other outputs or gradients"),
        (unsteady, "when it was repeated"),
        (lambda x: x.no_such_method(), "AttributeError"),
    ],
    ids=["wrong", "wrong gradient", "unsteady", "broken"],
)
def test_an_unsound_kernel_is_taken_out_again(kernel, reason, monkeypatch, caplog):
    offer(monkeypatch, Repository(kernel))
    model = make_model().eval()
    expected = model(IDS).logits
    with caplog.at_level(logging.INFO, "tuneyard"):
        assert try_hub_kernels(model, may_fetch=False) == []
    assert reason in caplog.text
    assert torch.equal(model(IDS).logits, expected)


@pytest.mark.parametrize(("takes", "used"), [(torch.bfloat16, ["SiLU"]), (torch.float32, [])])
def test_float32_weights_are_probed_in_the_precision_that_they_will_train_in(takes, used, monkeypatch):
    def kernel(x):
        assert x.dtype == takes
        return x * x.sigmoid()

    offer(monkeypatch, Repository(kernel))
    assert try_hub_kernels(make_model(), may_fetch=False, computes_in=torch.bfloat16) == used


@pytest.mark.parametrize("may_fetch", [False, True])
def test_the_hub_is_asked_only_if_it_may_be(may_fetch, monkeypatch):
    from huggingface_hub import constants, get_session

    offer(monkeypatch, LayerRepository("kernels-community/activation", layer_name="Silu", version=2))
    asked, model = [], make_model()
    with HubServer() as hub:
        hub.connect(monkeypatch)
        monkeypatch.setitem(get_session().event_hooks, "response", [asked.append])
        assert try_hub_kernels(model, may_fetch) == []
        assert bool(asked) == may_fetch and not constants.HF_HUB_OFFLINE
        asked.clear()
        model.eval().train()
        assert not asked


def test_transformers_own_choice_is_kept_but_for_other_publishers_code_and_what_would_skip_an_adapter():
    kinds = _trusted_kernels().keys()
    assert {"RMSNorm", "rotary_pos_emb", "chunk_gated_delta_rule"} <= kinds
    left_out = hub_kernels.get_kernel_mapping_transformers().keys() - kinds
    assert left_out == {"Qwen3_5GatedDeltaNet", "mamba_split_conv1d_scan_combined", "mamba_inner_fn"}
