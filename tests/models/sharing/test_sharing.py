import copy

import pytest
import torch

from support.sharing import loss_and_gradients, random_rows, with_lora, with_sharing
from support.steps import relative_error
from support.tiny import make_model
from tuneyard.data.chat.tokens import TokenSequence
from tuneyard.errors import UserError
from tuneyard.models.cpu import attention as cpu_attention
from tuneyard.models.cpu import products
from tuneyard.models.micro_batches import pad_sequences
from tuneyard.models.sharing import head, tree_attention

MODELS = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {}),
    "gpt2": ("gpt2", {}),
    "mistral, window of 5": ("mistral", {"sliding_window": 5}),
    "qwen2, one windowed layer": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "llama, eager": ("llama", {"attn_implementation": "eager"}),
    "gemma2, eager": ("gemma2", {"attn_implementation": "eager", "sliding_window": 5, "attn_logit_softcapping": 2.0}),
    "granite, scaled logits": ("granite", {"logits_scaling": 4.0}),
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_sharing_gives_the_loss_and_gradients_of_the_padded_batch(name, lora, checkpointing, device, monkeypatch):
    family, config = MODELS[name]
    stock = make_model(family, **config)
    stock = (with_lora(stock) if lora else stock).to(device).train()
    ours = copy.deepcopy(stock)
    sharing = with_sharing(ours, setting=True)
    if checkpointing:
        ours.activation_checkpointing_enable()
    tokens = 0
    monkeypatch.setattr(cpu_attention, "_FEWEST_KEYS", 0)
    monkeypatch.setattr(cpu_attention, "_QUERIES_AT_ONCE", 7)
    monkeypatch.setattr(products, "_COLUMNS_AT_ONCE", 128)
    monkeypatch.setattr(products, "_SMALLEST_PRODUCT", 0)
    for seed in range(6):
        monkeypatch.setattr(products, "_mkl_is_slow", lambda seed=seed: seed % 2 == 1)
        # With small blocks and both libraries, these short rows take every path through the attention.
        monkeypatch.setattr(tree_attention, "_BLOCK_QUERIES", {device: [128, 20, 1][seed % 3]})
        batch = {key: value.to(device) for key, value in pad_sequences(random_rows(seed), pad_id=0).items()}
        tokens += int(batch["attention_mask"].sum())
        expected_loss, expected = loss_and_gradients(stock, batch)
        loss, gradients = loss_and_gradients(ours, batch, fused_lm_head=True)
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert relative_error(gradients, expected) < 1e-5
    assert sharing.max_length is None
    assert sharing.computed_tokens < 0.8 * tokens


@pytest.mark.parametrize("setting", [True, False])
@pytest.mark.parametrize("lora", [False, True])
def test_every_per_token_field_is_what_the_full_logits_give(lora, setting):
    model = (with_lora(make_model()) if lora else make_model()).eval()
    batch = pad_sequences(random_rows(1), pad_id=0)
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1].detach()
    mask = batch["labels"][:, 1:] != -100
    # Some labels are the model's first choice, so that is_top1 has both values.
    batch["labels"][0, 1:] = logits[0].argmax(-1).masked_fill(~mask[0], -100)
    labels, log_probs = batch["labels"][:, 1:].clamp(min=0), logits.log_softmax(-1)
    with_sharing(model, setting)
    output = model(**batch, fused_lm_head=True)
    expected = {
        "log_probs": log_probs.gather(-1, labels[..., None])[..., 0],
        "entropy": -(log_probs.exp() * log_probs).sum(-1),
        "mean_logits": logits.mean(-1),
        "log_sum_sq_probs": (2 * log_probs).logsumexp(-1),
        "is_top1": logits.argmax(-1) == labels,
    }
    for name, values in expected.items():
        torch.testing.assert_close(getattr(output, name), values * mask, atol=2e-5, rtol=1e-5)
    assert output.is_top1.any()


def test_changing_one_row_changes_no_other_rows_log_probabilities():
    model = make_model().eval()
    with_sharing(model, setting=True)
    rows = [TokenSequence([1, 2, 3, *range(10 * row, 10 * row + 6)], [(3, 9)]) for row in range(1, 5)]
    before = model(**pad_sequences(rows, 0), fused_lm_head=True).log_probs
    rows[1].ids[4:7] = [200, 201, 202]
    after = model(**pad_sequences(rows, 0), fused_lm_head=True).log_probs
    assert torch.equal(before[[0, 2, 3]], after[[0, 2, 3]])
    assert not torch.allclose(before[1], after[1])


def test_a_window_that_attention_is_not_told_about_sends_longer_rows_down_the_plain_path():
    stock = make_model("phimoe", sliding_window=30, num_local_experts=2).eval()
    ours = copy.deepcopy(stock)
    sharing = with_sharing(ours)
    assert sharing.max_length == 30
    for length, computed in ((30, 33), (31, 62)):
        rows = [TokenSequence([*range(length - 3), last, 7, 8], [(5, length)]) for last in (100, 101)]
        sharing.computed_tokens = 0
        batch = pad_sequences(rows, 0)
        assert ours(**batch, fused_lm_head=True).loss.item() == pytest.approx(stock(**batch).loss.item(), rel=1e-5)
        assert sharing.computed_tokens == computed


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("minimax", {"num_local_experts": 2, "head_dim": 16}, "linear_attention layers"),
        ("bloom", {}, "probe"),
    ],
)
def test_a_model_that_sharing_would_change_takes_the_plain_path_and_says_why(family, config, reason):
    stock = make_model(family, **config).eval()
    ours = copy.deepcopy(stock)
    assert with_sharing(ours).obstacle
    batch = pad_sequences(random_rows(0), 0)
    assert ours(**batch, fused_lm_head=True).loss.item() == pytest.approx(stock(**batch).loss.item(), rel=1e-5)
    with pytest.raises(UserError, match=reason):
        with_sharing(stock, setting=True)


@pytest.mark.parametrize(("family", "config"), [("gpt_neo", {"attention_types": [[["global"], 2]]}), ("falcon", {})])
def test_a_model_outside_the_attention_interface_trains_with_a_warning_when_sharing_is_asked_for(
    family, config, caplog
):
    stock = make_model(family, **config).eval()
    ours = copy.deepcopy(stock)
    assert with_sharing(ours, setting=True).obstacle and "do not take a tree" in caplog.text
    batch = pad_sequences(random_rows(0), 0)
    assert ours(**batch, fused_lm_head=True).loss.item() == pytest.approx(stock(**batch).loss.item(), rel=1e-5)


def test_the_probe_catches_a_model_that_ignores_positions():
    model = make_model()
    model.model.register_forward_pre_hook(lambda _, a, options: (a, options | {"position_ids": None}), with_kwargs=True)
    assert "probe" in with_sharing(model).obstacle


def test_the_probe_catches_a_learned_mask_that_changes_nothing_yet():
    # Doge scales its scores by weights that start at zero, and hides keys only past a long window.
    assert "a mask or a bias of its own" in with_sharing(make_model("doge")).obstacle


def test_a_batch_without_labels_has_a_loss_and_a_gradient_of_zero():
    model = make_model()
    with_sharing(model)
    loss, gradients = loss_and_gradients(model, pad_sequences([TokenSequence([1, 2, 3], [])], 0), fused_lm_head=True)
    assert loss == 0 and not any(gradient.any() for gradient in gradients.values())


def test_without_a_c_compiler_the_head_does_without_triton_and_says_so(monkeypatch, caplog):
    from trl.kernels import chunked_logprob

    class Unbuildable:
        def __getitem__(self, grid):
            raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    # As on a GPU, where TRL takes the kernel whenever Triton is installed.
    monkeypatch.setattr(chunked_logprob, "_TRITON_AVAILABLE", True)
    monkeypatch.setattr(chunked_logprob, "_use_triton", lambda device: chunked_logprob._TRITON_AVAILABLE)
    monkeypatch.setattr(chunked_logprob, "_forward_kernel", Unbuildable())
    head._do_without_triton_if_it_fails.cache_clear()
    stock = make_model()
    ours, batch = copy.deepcopy(stock), pad_sequences(random_rows(0), 0)
    assert with_sharing(ours).obstacle is None
    assert "Failed to find C compiler" in caplog.text and "apt install gcc" in caplog.text
    gradients = loss_and_gradients(ours, batch, fused_lm_head=True)[1]
    assert relative_error(gradients, loss_and_gradients(stock, batch)[1]) < 1e-5


def test_eager_attention_keeps_nothing_as_large_as_the_square_of_a_micro_batch():
    model = make_model("gemma2", attn_implementation="eager", head_dim=16)
    sharing, sizes = with_sharing(model, setting=True), []
    rows = [TokenSequence([1, 2, 3, *[row] * 20], [(20, 23)]) for row in range(10, 110)]
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()) or saved, lambda x: x):
        model(**pad_sequences(rows, 0), fused_lm_head=True)
    assert sharing.computed_tokens == 3 + 100 * 19
    assert max(sizes) < sharing.computed_tokens**2 / 4
