"""Faults that crashes.py can put into Tuneyard, to show that its comparison notices them."""

from typing import Any


def forget_random_state() -> None:
    """A resumed run draws other dropout masks."""
    from transformers import Trainer

    Trainer._load_rng_state = lambda *_: None


def keep_partial_files() -> None:
    """What a killed writer left is never deleted."""
    from tuneyard.store import files

    files.folder_lock = _unavailable  # type: ignore[assignment]


def forget_the_change() -> None:
    """A change of release is not recorded, so nothing finishes an interrupted one."""
    from tuneyard.store.registry import Registry
    from tuneyard.store.runs import ReleaseLine

    read = ReleaseLine.registry
    own: list[Any] = []
    for name in ("release", "roll_back"):
        setattr(Registry, name, _noting(getattr(Registry, name), own))
    ReleaseLine.registry = lambda self: read(self) if own else read(self).model_copy(update={"change": None})  # type: ignore[method-assign]


def _noting(function: Any, calls: list[Any]) -> Any:
    return lambda *arguments: calls.append(function(*arguments))


def _unavailable(*_: Any) -> Any:
    raise OSError


FAULTS = [fault.__name__ for fault in (forget_random_state, keep_partial_files, forget_the_change)]
