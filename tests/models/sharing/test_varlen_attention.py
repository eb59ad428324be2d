"""The kernel runs on CUDA alone. Elsewhere a stand-in answers what is asked of it, sequence by sequence."""

import copy
from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from trl.trainer.utils import add_fused_lm_head

from support.benchmarks import benchmark
from support.steps import relative_error
from support.tiny import make_model
from tuneyard.data.chat.tokens import TokenSequence
from tuneyard.models.micro_batches import pad_sequences
from tuneyard.models.sharing import sequences, tree_attention, varlen_attention
from tuneyard.models.sharing.forward import share_prefixes
from tuneyard.models.sharing.trie import build_trie

CPU = torch.device("cpu")
ON_GPU = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
stand_in = benchmark("flash_on_cpu")


def under(prompt, count, random, longest=12):
    return [np.append(prompt, random.integers(0, 5, random.integers(1, longest))) for _ in range(count)]


def rows_of(shape, seed=0):
    random = np.random.default_rng(seed)
    first, second = random.integers(5, 99, (2, 90))
    return {
        "unshared": lambda: [np.full(random.integers(1, 60), row) for row in range(5)],
        "branching": lambda: [np.append(random.integers(0, 2, 6).repeat(5), [9 + row] * 30) for row in range(7)],
        "long prompt": lambda: under(first, 24, random),
        "two prompts": lambda: [
            *under(np.append([7, 7], first), 20, random),
            *under(np.append([7, 7], second), 20, random),
            np.array([7, 7, 3, 4]),
            first[:30],
        ],
    }[shape]()


def row_by_row(trie, query, key, value, sinks, window, softcap):
    """What each row gives alone, in plain PyTorch."""
    output = torch.zeros_like(query[0])
    for path in trie.paths:
        keys, values = (states[0, :, path].repeat_interleave(3, dim=0) for states in (key, value))
        scores = query[0, :, path] @ keys.mT * 0.3
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        visible = torch.ones(len(path), len(path)).tril().triu(1 - (window or len(path)))
        weights = scores.exp() * visible
        total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        output[:, path] = weights / total @ values
    return output.transpose(0, 1)[None]


def errors(trie, window=None, with_sinks=False, softcap=None, device="cpu"):
    """Of the output and of each gradient."""
    torch.manual_seed(0)
    states = [torch.randn(1, heads, len(trie.tokens), 16, device=device).requires_grad_() for heads in (6, 2, 2)]
    sinks = (2 + torch.randn(6, device=device)).requires_grad_() if with_sinks else None
    options = {"scaling": 0.3, "sliding_window": window, "s_aux": sinks, "softcap": softcap}
    found = tree_attention.tree_attention(None, *states, None, tree_attention.Tree(trie), **options)[0].float()
    with torch.autocast(device, enabled=False), torch.device(device):
        expected = row_by_row(trie, *states, sinks, window, softcap)
        slope, inputs = torch.randn_like(expected), [*states, *([sinks] if with_sinks else [])]
        results = [(output, *torch.autograd.grad(output, inputs, slope)) for output in (found, expected)]
    return [((ours - due).norm() / due.norm()).item() for ours, due in zip(*results, strict=True)]


@pytest.mark.parametrize(("window", "with_sinks"), [(None, False), (None, True), (7, True)])
@pytest.mark.parametrize("shape", ["unshared", "branching", "long prompt", "two prompts"])
def test_one_call_gives_the_output_and_gradients_of_each_row_alone(shape, window, with_sinks, monkeypatch):
    monkeypatch.setattr(tree_attention, "_gather", None)  # so the blocks cannot answer
    trie, device = build_trie(rows_of(shape)), "cuda" if ON_GPU else "cpu"
    assert (sequences.lay_out(trie, window).queries is not None) == ("prompt" in shape and not window)
    with nullcontext() if ON_GPU else stand_in.flash_on_cpu(), torch.autocast(device, torch.float16):
        assert max(errors(trie, window, with_sinks, device=device)) < 0.004


@pytest.mark.parametrize(("window", "with_sinks", "softcap"), [(7, False, None), (None, False, 2.0), (7, True, None)])
@pytest.mark.parametrize("shape", ["branching", "two prompts"])
def test_blocks_give_the_output_and_gradients_of_each_row_alone(shape, window, with_sinks, softcap, monkeypatch):
    monkeypatch.setattr(tree_attention, "_BLOCK_QUERIES", {"cpu": 20})
    monkeypatch.setattr(tree_attention, "_MASKED_QUERIES", 25)
    assert max(errors(build_trie(rows_of(shape)), window, with_sinks, softcap)) < 1e-5


@pytest.mark.parametrize(
    ("family", "config"), [("llama", {}), ("gpt_oss", {"head_dim": 16, "sliding_window": 9, "num_local_experts": 4})]
)
def test_a_checkpointed_model_on_the_kernel_has_the_gradients_of_the_padded_batch(family, config, monkeypatch):
    stock = make_model(family, **config).train()
    ours = copy.deepcopy(stock)
    add_fused_lm_head(ours)
    share_prefixes(ours, setting=True)
    ours.activation_checkpointing_enable()
    batch = pad_sequences([TokenSequence(row.tolist(), [(80, len(row))]) for row in rows_of("long prompt")], 0)
    expected = stock(**batch).loss
    expected.backward()
    monkeypatch.setattr(tree_attention, "_gather", None)
    # Only attention rounds, so that the comparison can be tight.
    monkeypatch.setattr(varlen_attention, "precision_of", lambda states: torch.float16)
    attend = tree_attention.varlen_attention
    monkeypatch.setattr(tree_attention, "varlen_attention", lambda *arguments: attend(*arguments).float())
    with stand_in.flash_on_cpu():
        loss = ours(**batch, fused_lm_head=True).loss
        loss.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    gradients = [{name: weights.grad for name, weights in model.named_parameters()} for model in (ours, stock)]
    assert relative_error(*gradients) < 0.005


def test_stems_show_every_node_each_of_its_ancestors_once(monkeypatch):
    monkeypatch.setattr(sequences, "_READERS_AT_ONCE", 1)
    for seed in range(60):
        random = np.random.default_rng(seed)
        rows = [random.integers(0, 3, 30)]
        for _ in range(random.integers(1, 30)):
            parent = rows[random.integers(len(rows))]
            rows += under(parent[: random.integers(len(parent) + 1)], random.integers(1, 6), random, 8)
        trie = build_trie(rows)
        at, nodes = sequences.with_stems(trie), np.arange(len(trie.tokens))
        seen = np.zeros((len(nodes), len(nodes)), dtype=int)
        for node, place in [
            *enumerate(at.places[0]),
            *zip(nodes[~at.stemless], at.places[1, ~at.stemless], strict=True),
        ]:
            after = np.searchsorted(at.query_starts, place, side="right")
            first = max(at.key_starts[after - 1], at.key_starts[after] - (at.query_starts[after] - place))
            seen[node, at.keys[first : at.key_starts[after]]] += 1
            assert at.queries[place] == node and not at.idle[place]
        assert (seen == trie.visible(nodes, nodes)).all()
        assert (~at.idle).sum() == len(nodes) + (~at.stemless).sum()


def test_a_long_prompt_is_not_copied_for_each_short_row():
    trie = build_trie([np.array([0] * 550 + [row] * 20) for row in range(1, 129)])
    at = sequences.lay_out(trie, None)
    assert len(at.keys) < 2 * len(trie.tokens) and len(at.queries) < 3 * len(trie.tokens)


def test_capped_scores_are_not_kept_for_the_backward_pass_and_no_mask_spans_the_batch():
    trie, kept = build_trie([np.full(3000, row) for row in range(2)]), []
    with torch.device("meta"):
        states = [torch.randn(1, heads, 6000, 16, requires_grad=True) for heads in (6, 2, 2)]
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved.numel()) or saved, lambda same: same):
        tree_attention.tree_attention(None, *states, None, tree_attention.Tree(trie), softcap=50.0)
    assert 0 < max(kept) <= 1024 * 3000


@pytest.mark.parametrize("shape", ["branching", "long prompt"])
def test_pytorch_takes_the_arguments_of_both_passes(shape):
    trie, meta = build_trie(rows_of(shape)), torch.device("meta")
    at = varlen_attention.on_device(sequences.lay_out(trie, None), meta)
    with meta:
        states = [torch.randn(1, heads, len(trie.tokens), 64).bfloat16().requires_grad_() for heads in (6, 2, 2)]
    output = varlen_attention.varlen_attention(*states, at, 0.1)
    assert output.shape == (1, len(trie.tokens), 6, 64)
    assert [slope.shape for slope in torch.autograd.grad(output.sum(), states)] == [one.shape for one in states]


def probe():
    return varlen_attention.working_kinds.__wrapped__(CPU, torch.bfloat16, 4, 2, 16)


def test_a_kernel_that_is_absent_or_wrong_in_either_pass_is_not_used(monkeypatch):
    assert not probe()
    forward, backward = stand_in.forward, stand_in.backward

    def refuses(*arguments, **options):
        raise TypeError("unexpected keyword argument")

    def sums_in_base_two(*arguments, **options):
        output, log_sums, *rest = forward(*arguments, **options)
        return output, log_sums / np.log(2), *rest

    def has_no_windows(*arguments, scale, **options):
        return forward(*arguments, scale=scale)

    with stand_in.flash_on_cpu():
        with torch.inference_mode():
            assert probe() == {"causal", "windows", "stems"}
        for kernel, working in ((refuses, set()), (sums_in_base_two, set()), (has_no_windows, {"causal"})):
            monkeypatch.setattr(stand_in, "forward", kernel)
            assert probe() == working
        monkeypatch.setattr(stand_in, "forward", forward)
        monkeypatch.setattr(stand_in, "backward", lambda *a, **options: backward(2 * a[0], *a[1:], **options))
        assert not probe()


def test_attention_falls_back_to_blocks_where_the_kernel_is_absent(monkeypatch):
    monkeypatch.setattr(varlen_attention, "_DEVICES", ("cpu",))
    with torch.autocast("cpu", torch.bfloat16):
        assert max(errors(build_trie(rows_of("long prompt")))) < 0.03


def test_the_probe_leaves_a_checkpointed_layer_undisturbed():
    once, inputs = cache(probe), torch.tensor(3.0, requires_grad=True)
    with stand_in.flash_on_cpu():
        checkpoint(lambda value: value.square() * len(once()), inputs, use_reentrant=False).backward()
    assert inputs.grad == 18
