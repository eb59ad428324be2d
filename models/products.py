"""Matrix products on the faster of the two CPU libraries that PyTorch ships."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_COLUMNS_AT_ONCE = 2048
# oneDNN compiles a kernel for each new shape. With fewer multiplications than this, that never pays.
_SMALLEST_PRODUCT = 2**22


@cache
def _vendor() -> str | None:
    """Of an x86 processor, where PyTorch has oneDNN."""
    cpuinfo = Path("/proc/cpuinfo")
    usable = (
        cpuinfo.exists() and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )
    return next((name for name in ("AuthenticAMD", "GenuineIntel") if usable and name in cpuinfo.read_text()), None)


def mkl_is_slow() -> bool:
    return _vendor() == "AuthenticAMD"


def _onednn_is_faster(inputs: Tensor, weight: Tensor) -> bool:
    """PyTorch sends float32 products to MKL. oneDNN is twice as fast on AMD, and on Intel for generation's few rows.

    Decided by vendor and shape and not by timing, so that a resumed run rounds as it did before.
    """
    few_rows = 4 <= len(inputs) <= 64 and min(weight.shape) >= 128 and weight.is_contiguous()
    large = len(inputs) * weight.numel() >= _SMALLEST_PRODUCT
    return (mkl_is_slow() and large) or (_vendor() is not None and few_rows)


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
