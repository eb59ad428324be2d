"""Matrix products on the faster of the two CPU libraries that PyTorch ships."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_COLUMNS_AT_ONCE = 2048
_SMALLEST_PRODUCT = 2**22


@cache
def has_onednn() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


@cache
def _mkl_is_slow() -> bool:
    """PyTorch sends float32 products to MKL. On AMD processors with AVX-512, oneDNN is twice as fast."""
    cpuinfo = Path("/proc/cpuinfo")
    is_amd = cpuinfo.exists() and "AuthenticAMD" in cpuinfo.read_text()
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def repays_onednn(multiplications: int) -> bool:
    """It makes a kernel for each new shape, which a small product does not repay."""
    return has_onednn() and _mkl_is_slow() and multiplications >= _SMALLEST_PRODUCT


def _onednn_is_faster(inputs: Tensor, weight: Tensor) -> bool:
    """Decided by processor and shape and not by timing, so that a resumed run rounds as it did before."""
    # Generation multiplies the same few rows' shape for every token, and there oneDNN wins on other processors too.
    fewest = 1 if _mkl_is_slow() else 4
    few_rows = fewest <= len(inputs) <= 64 and min(weight.shape) >= 128 and weight.is_contiguous()
    return repays_onednn(len(inputs) * weight.numel()) or (has_onednn() and few_rows)


def is_plain_cpu(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter)
    return plain and tensor.is_cpu and tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias` for matrices, without a gradient. `weight` may be a transposed view.

    `out` is memory to put the result in.
    """
    if not (_onednn_is_faster(inputs, weight) and is_plain_cpu(inputs) and inputs.numel()):
        return torch.mm(inputs, weight.T, out=out) if bias is None else torch.addmm(bias, inputs, weight.T, out=out)
    if out is None:
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    # oneDNN makes its own result. A narrow one is made of memory that the process holds already.
    for start in range(0, len(weight), _COLUMNS_AT_ONCE):
        columns = slice(start, start + _COLUMNS_AT_ONCE)
        out[:, columns] = linear(inputs, weight[columns], None if bias is None else bias[columns])
    return out
