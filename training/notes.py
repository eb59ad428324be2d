"""The metrics that are logged beside the loss. They stay on the device until a step's are read together."""

from typing import Any

import torch
from torch import Tensor


class Unread:
    """What TRL's metric code gets in place of a tensor that it would read. It does no more than that code asks.

    Each `item()` and each `if count > 0` there would make the host wait for the device.
    """

    def __init__(self, values: "Tensor | Unread") -> None:
        tensor = values.values if isinstance(values, Unread) else values
        self.values: Tensor = tensor.detach() if tensor.requires_grad else tensor

    def __getitem__(self, index: Any) -> "Unread":
        """TRL sums what a mask picks. Picking would wait for the device, so the rest becomes zero instead."""
        return Unread(self.values * index if isinstance(index, Tensor) else self.values[index])

    def chunk(self, parts: int, dim: int) -> list["Unread"]:
        return [Unread(part) for part in self.values.chunk(parts, dim)]

    def sum(self) -> "Unread":
        return Unread(self.values.sum()) if self.values.ndim else self

    def mean(self) -> "Unread":
        return Unread(self.values.mean()) if self.values.ndim else self

    def min(self) -> "Unread":
        return Unread(self.values.min())

    def max(self) -> "Unread":
        return Unread(self.values.max())

    def item(self) -> "Unread":
        return self

    def __gt__(self, zero: int) -> bool:
        """TRL guards each division by a count. The division guards itself here."""
        return True

    def __truediv__(self, count: "Unread") -> "Unread":
        return Unread(self.values / count.values.clamp(min=1))

    def __floordiv__(self, ranks: int) -> int:
        """TRL's running count of tokens, which we do not log."""
        return 0


class Notes:
    """Weighted sums of metrics."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = {}
        self._unread: list[tuple[str, float, Tensor]] = []

    def add(self, metrics: dict[str, Any], weight: float) -> None:
        for name, value in metrics.items():
            value = value.values if isinstance(value, Unread) else value
            self.sums.setdefault(name, 0.0)
            if weight and isinstance(value, Tensor):
                self._unread.append((name, weight, value))
            elif weight:
                self.sums[name] += weight * float(value)

    def read(self, *others: Tensor) -> list[float]:
        """Bring `sums` up to date, and return the values of `others`, in one transfer from the device."""
        unread, self._unread = self._unread, []
        tensors = [*(value for _, _, value in unread), *others]
        values = torch.stack([value.float() for value in tensors]).tolist() if tensors else []
        for (name, weight, _), value in zip(unread, values, strict=False):
            self.sums[name] += weight * value
        return values[len(unread) :]
