"""What a check is, and what it finds."""

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["ok", "warning", "failed", "skipped"]


@dataclass(frozen=True)
class Finding:
    status: Status
    detail: str
    fix: str = ""
    figures: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Check:
    name: str
    function: str  # as module:function. It takes the scratch folder and `arguments`, and returns a Finding
    arguments: tuple[str, ...] = ()
    fix: str = ""  # for when it raises, crashes or hangs
    seconds: float = 120
    least_gpus: int = 0
    # Checks in a row that agree on these two share a process, and so its imports.
    one_gpu: bool = True  # transformers' Trainer would spread over all that it sees
    stock: bool = False  # it is about stock TRL, in a process that our trainers have not touched
