"""Matrix products on the faster of the two CPU libraries that PyTorch ships."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor


@cache
def _onednn_is_faster() -> bool:
    """PyTorch sends float32 products to MKL, which runs at half the speed of oneDNN on AMD's processors.

    Decided by the vendor and not by timing, so that a resumed run rounds as it did before.
    """
    cpuinfo = Path("/proc/cpuinfo")
    on_amd = cpuinfo.exists() and "AuthenticAMD" in cpuinfo.read_text()
    return on_amd and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def is_plain_cpu(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter)
    return plain and tensor.is_cpu and tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias` for matrices, without a gradient. `weight` may be a transposed view."""
    if _onednn_is_faster() and is_plain_cpu(inputs) and inputs.numel():
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return torch.nn.functional.linear(inputs, weight, bias)
