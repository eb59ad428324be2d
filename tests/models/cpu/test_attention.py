import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tuneyard.models.cpu import attention as cpu_attention
from tuneyard.models.cpu import products


@pytest.mark.parametrize("window", [None, 90])
@pytest.mark.parametrize(("earlier", "key_heads", "value_size"), [(0, 6, 64), (250, 2, 64), (37, 1, 48)])
def test_tiles_give_the_output_and_gradients_of_pytorchs_attention(earlier, key_heads, value_size, window):
    torch.manual_seed(0)
    shapes = (1, 6, 300, 64), (1, key_heads, earlier + 300, 64), (1, key_heads, earlier + 300, value_size)
    states = [torch.randn(shape, requires_grad=True) for shape in shapes]
    distance = torch.arange(earlier, earlier + 300)[:, None] - torch.arange(earlier + 300)
    mask = torch.where((distance >= 0) & (distance < (window or 1000)), 0, -1e30)[None, None]
    expected = scaled_dot_product_attention(*states, mask, scale=0.2, enable_gqa=True).transpose(1, 2)
    found = cpu_attention.tiled_attention(*states, mask if window else None, 0.2)
    slope = torch.randn_like(expected)
    results = [(output, *torch.autograd.grad(output, states, slope)) for output in (found, expected)]
    torch.testing.assert_close(*results, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("cpuinfo", "capability", "queries", "keys", "tiled"),
    [
        ("AuthenticAMD", "AVX512", 560, 560, True),
        ("AuthenticAMD", "AVX512", 200, 200, False),
        ("AuthenticAMD", "AVX512", 20, 420, False),
        ("AuthenticAMD", "AVX2", 560, 560, False),
        ("GenuineIntel", "AVX512", 560, 560, False),
    ],
)
def test_only_large_blocks_are_tiled_and_only_where_mkl_is_slow(
    monkeypatch, tmp_path, cpuinfo, capability, queries, keys, tiled
):
    (tmp_path / "cpuinfo").write_text(f"vendor_id\t: {cpuinfo}\n")
    monkeypatch.setattr(products, "Path", lambda _: tmp_path / "cpuinfo")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(products, "has_onednn", lambda: True)
    monkeypatch.setattr(products, "_mkl_is_slow", products._mkl_is_slow.__wrapped__)
    assert cpu_attention.is_faster_tiled(torch.empty(1, 9, queries, 64), torch.empty(1, 3, keys, 64)) == tiled


def test_a_wide_product_with_a_bias_fills_the_memory_that_it_is_given():
    torch.manual_seed(0)
    inputs, weight, bias, out = torch.randn(8, 128), torch.randn(5000, 128), torch.randn(5000), torch.empty(8, 5000)
    products.linear(inputs, weight, bias, out)
    torch.testing.assert_close(out, inputs @ weight.T + bias, atol=1e-4, rtol=1e-4)
