"""Counts on a CPU what a GPU would be asked to do, and how often the host would wait for it."""

import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from flash_on_cpu import flash_on_cpu
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tuneyard.models import fused_layers
from tuneyard.models.transfer import to_device

# These launch nothing.
_FREE = {
    "_unsafe_view",
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "lift_fresh",
    "scalar_tensor",
    "promote_types",
}
# These hand the host a value, or a tensor whose size depends on values.
_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "masked_scatter_backward", "_unique2", "equal", "bincount"}
_READS = (Tensor.cpu, Tensor.tolist)


@dataclass
class Counts:
    by_name: Counter[str] = field(default_factory=Counter)
    syncs: int = 0
    attention_calls: int = 0  # forward
    planned_shapes: set[Any] = field(default_factory=set)  # those given to SDPA, for each of which cuDNN makes a plan

    @property
    def operations(self) -> int:
        return self.by_name.total()

    @property
    def casts(self) -> int:
        return self.by_name["_to_copy"]


class _Operations(TorchDispatchMode):
    def __init__(self, counts: Counts, made_on_host: weakref.WeakValueDictionary[int, Tensor]) -> None:
        super().__init__()
        self.counts, self.made_on_host = counts, made_on_host

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        counts, name, result = self.counts, operation.overloadpacket.__name__, operation(*args, **kwargs or {})
        if name == "lift_fresh":
            self.made_on_host[id(result)] = result
        if not (operation.is_view or name in _FREE or operation.namespace in ("profiler", "prim")):
            counts.by_name[name] += 1
        by_mask = name in ("index", "index_put", "index_put_") and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        counts.syncs += name in _WAITS or by_mask
        if "attention" in name and "backward" not in name:
            counts.attention_calls += 1
            if name.startswith("_scaled_dot_product"):
                counts.planned_shapes.add((args[0].shape, args[1].shape))
        return result


class _Transfers(TorchFunctionMode):
    """On a CPU these do nothing, so no operation shows them."""

    def __init__(self, counts: Counts, made_on_host: weakref.WeakValueDictionary[int, Tensor]) -> None:
        super().__init__()
        self.counts, self.made_on_host = counts, made_on_host

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # `to_device` copies from pinned memory on CUDA, without waiting.
        waits = not kwargs.get("non_blocking") and sys._getframe(1).f_code is not to_device.__code__
        if function is Tensor.to and id(args[0]) in self.made_on_host and waits:
            self.counts.syncs += "device" in kwargs or any(isinstance(one, torch.device | str) for one in args[1:])
        self.counts.syncs += function in _READS or (function is torch.tensor and kwargs.get("device") is not None)
        return function(*args, **kwargs)


# CUDA has PyTorch's RMS norm as one kernel in each direction. A CPU would show its parts.
@torch.library.custom_op("counter::rms_norm", mutates_args=())
def _norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return torch.rms_norm(x, weight.shape, weight, epsilon)


@torch.library.custom_op("counter::rms_norm_backward", mutates_args=())
def _norm_backward(dy: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    scale = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    unit, slope = x * scale, dy.float() * weight
    return (scale * (slope - unit * (slope * unit).mean(-1, keepdim=True))).to(x.dtype)


_norm.register_autograd(
    lambda ctx, dy: (_norm_backward(dy, *ctx.inputs), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "inputs", inputs),
)


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """A 16-bit LoRA model on the CPU then takes the path that it takes on CUDA."""
    with flash_on_cpu(), patch.object(fused_layers, "rms_norm", lambda x, shape, *rest: _norm(x, *rest)):
        yield


@contextmanager
def counting() -> Iterator[Counts]:
    counts, made_on_host = Counts(), weakref.WeakValueDictionary[int, Tensor]()
    with _Operations(counts, made_on_host), _Transfers(counts, made_on_host):
        yield counts
