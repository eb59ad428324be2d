import copy

import pytest
import torch

from support.families import make_family
from support.sharing import loss_and_gradients, random_rows, with_sharing
from support.steps import relative_error
from tuneyard.data.chat.tokens import TokenSequence
from tuneyard.models.llama4 import expose_body
from tuneyard.models.micro_batches import pad_sequences
from tuneyard.models.sharing import stateful

EXPERTS = ("qwen3_moe", "mixtral", "gpt_oss")
HYBRIDS = ("qwen3_5", "qwen3_next", "granitemoehybrid", "lfm2")


def with_long_memory(model):
    """At random weights a state fades within a few tokens, which would hide one that is handed on wrongly."""
    with torch.no_grad():
        for name, weights in model.named_parameters():
            if name.endswith("A_log"):
                weights.fill_(-4)
    return model


def reached(model, batch, **options):
    """The loss, and the gradient of each weight that text reaches."""
    model.zero_grad()
    loss = model(**batch, **options, use_cache=False).loss
    loss.backward()
    return loss.item(), {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("family", [*EXPERTS, "qwen3_next", "granitemoehybrid"])
def test_the_balancing_loss_and_its_gradient_are_those_of_the_padded_batch(family):
    stock = make_family(family, router_aux_loss_coef=1.0).train()
    ours = copy.deepcopy(stock)
    sharing, tokens = with_sharing(ours, setting=True), 0
    for seed in range(3):
        # Most of these rows go on after their last label.
        batch = pad_sequences(random_rows(seed), pad_id=0) | {"output_router_logits": True}
        tokens += int(batch["attention_mask"].sum())
        expected, found = stock(**batch, use_cache=False), ours(**batch, fused_lm_head=True)
        assert found.loss.item() == pytest.approx(expected.loss.item(), rel=1e-5)
        assert found.aux_loss.item() == pytest.approx(expected.aux_loss.item(), rel=1e-5)
        gradients = [
            dict(enumerate(torch.autograd.grad(output.aux_loss, list(model.parameters()), materialize_grads=True)))
            for model, output in ((ours, found), (stock, expected))
        ]
        assert relative_error(*gradients) < 1e-4
    assert sharing.computed_tokens < 0.85 * tokens


@pytest.mark.parametrize("family", EXPERTS + HYBRIDS)
def test_sharing_gives_the_loss_and_gradients_of_the_padded_batch(family, monkeypatch):
    stock = with_long_memory(make_family(family)).train()
    ours = copy.deepcopy(stock)
    sharing, tokens = with_sharing(ours, setting=True), 0
    for seed, chunk in enumerate((64, 1, 3, 8)):
        # With small chunks, these short rows hand their states on over several levels.
        monkeypatch.setattr(stateful, "CHUNK", chunk)
        if seed == 3:
            ours.activation_checkpointing_enable()
        batch = pad_sequences(random_rows(seed), pad_id=0)
        tokens += int(batch["attention_mask"].sum())
        (expected_loss, expected), (loss, gradients) = reached(stock, batch), reached(ours, batch, fused_lm_head=True)
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert relative_error(gradients, expected) < 2e-5
    assert sharing.computed_tokens < 0.85 * tokens


def test_a_floor_under_mambas_time_step_does_not_let_padding_move_the_state(monkeypatch):
    monkeypatch.setattr(stateful, "CHUNK", 3)
    stock = with_long_memory(make_family("granitemoehybrid", time_step_limit=(1.2, 1.5))).train()
    ours = copy.deepcopy(stock)
    with_sharing(ours, setting=True)
    for seed in range(4):
        batch = pad_sequences(random_rows(seed), pad_id=0)
        gradients = loss_and_gradients(ours, batch, fused_lm_head=True)[1]
        assert relative_error(gradients, loss_and_gradients(stock, batch, use_cache=False)[1]) < 2e-5


def test_mambas_whole_layer_kernel_never_gets_a_trie(monkeypatch):
    """It runs only in training and on a GPU, so neither the probe nor the tests above would meet it."""
    model, calls = make_family("granitemoehybrid").train(), []
    monkeypatch.setattr(stateful._modeling(model.config), stateful._FUSED_MAMBA, lambda *_, **__: calls.append(1))
    with_sharing(model, setting=True)
    batch = pad_sequences(random_rows(0), pad_id=0)
    model(**batch, fused_lm_head=True)
    assert not calls
    model(**batch, use_cache=False)
    assert calls


def test_the_probe_catches_a_stateful_layer_that_is_not_told_of_the_trie_even_in_16_bits():
    def forget(module, args, options):
        return args, {name: value for name, value in options.items() if name != stateful.KEYWORD}

    model = make_family("lfm2").bfloat16()
    model.model.layers[0].conv.register_forward_pre_hook(forget, with_kwargs=True)
    assert "layers of the model that do not take a tree" in with_sharing(model).obstacle


@pytest.mark.parametrize(("length", "shared"), [(19, True), (30, False)])
def test_llama_4_scales_a_query_by_its_position_and_not_by_its_place_in_the_trie(length, shared):
    stock = make_family("llama4", floor_scale=20, attn_scale=1.0).train()
    ours = copy.deepcopy(stock)
    expose_body(ours)
    sharing = with_sharing(ours, setting=True)
    ours.activation_checkpointing_enable()
    batch = pad_sequences([TokenSequence([1, 2, *range(row, row + length - 2)], [(2, length)]) for row in (9, 50)], 0)
    assert relative_error(reached(ours, batch, fused_lm_head=True)[1], reached(stock, batch)[1]) < 1e-5
    assert (sharing.computed_tokens < 2 * length) == shared
