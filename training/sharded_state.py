"""Writes and reads the weights and optimizer state of a sharded model, with torch.distributed.checkpoint.

Everything is stored under its parameter's name, so any number of processes can read it, sharded or not.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import checkpoint as dcp

from ..models.sharding import placed_like
from ..store.checkpoints import shards_folder

_WEIGHTS, _STATE, _GROUPS = "weights/", "optimizer/", "parameter_groups"
_AS_GIVEN = {"flatten_state_dict": False, "flatten_sharded_tensors": False}


def weights_of(model: Any) -> dict[str, Tensor]:
    """The state dict, with a tied weight under its first name alone."""
    names: dict[Tensor, str] = {}
    for name, weights in model.state_dict(keep_vars=True).items():
        names.setdefault(weights, name)
    return {name: weights.detach() for weights, name in names.items()}


def start_writing(checkpoint: Path, model: Any, optimizer: Any) -> Callable[[], None]:
    """Copies this rank's shards to main memory. Returns a function that waits until all ranks have written theirs."""
    state: dict[str, Any] = {_WEIGHTS + name: weights for name, weights in weights_of(model).items()}
    names = {weights: name for name, weights in model.named_parameters()}
    for weights, values in optimizer.state.items():
        state |= {f"{_STATE}{names[weights]}/{key}": value for key, value in values.items()}
    groups = [group | {"params": [names[weights] for weights in group["params"]]} for group in optimizer.param_groups]
    state[_GROUPS] = deepcopy(groups)
    written: Any = dcp.async_save(
        state,
        storage_writer=dcp.FileSystemWriter(shards_folder(checkpoint)),
        planner=dcp.DefaultSavePlanner(**_AS_GIVEN),
        process_group=_background_group(),
    )

    def wait() -> None:
        with _plain_errors():
            written.result()

    return wait


def read_weights(checkpoint: Path, weights: dict[str, Tensor]) -> None:
    """Fills these tensors, in their own dtype. No other rank takes part."""
    _read(checkpoint, {_WEIGHTS + name: values for name, values in weights.items()})


def read_optimizer(checkpoint: Path, model: Any) -> dict[str, Any]:
    """An optimizer's state dict, with parameters' names in place of their numbers."""
    parameters, stored = dict(model.named_parameters()), dict[str, Any]({_GROUPS: None})
    for key, entry in dcp.FileSystemReader(shards_folder(checkpoint)).read_metadata().state_dict_metadata.items():
        if key.startswith(_STATE) and isinstance(entry, dcp.TensorStorageMetadata):
            weights, dtype = parameters[key.split("/")[1]], entry.properties.dtype
            same = entry.size == weights.shape
            stored[key] = torch.empty_like(weights, dtype=dtype) if same else torch.empty(entry.size, dtype=dtype)
        elif key.startswith(_STATE):
            stored[key] = None
    _read(checkpoint, stored)
    groups, state = stored.pop(_GROUPS), dict[str, dict[str, Any]]()
    for key, value in stored.items():
        _, name, field = key.split("/", 2)
        state.setdefault(name, {})[field] = value
    return {"state": state, "param_groups": groups}


def load_named_state(optimizer: Any, model: Any, named: dict[str, Any]) -> None:
    """Takes what `read_optimizer` gives. Values that are whole are sharded as their parameters are."""
    names = {weights: name for name, weights in model.named_parameters()}
    settings = {name: group for group in named["param_groups"] for name in group["params"]}
    numbered = optimizer.state_dict()
    for group, numbers in zip(optimizer.param_groups, numbered["param_groups"], strict=True):
        for weights, number in zip(group["params"], numbers["params"], strict=True):
            numbers |= {key: value for key, value in settings[names[weights]].items() if key != "params"}
            if values := named["state"].get(names[weights]):
                numbered["state"][number] = {key: _own_copy(value, weights) for key, value in values.items()}
    optimizer.load_state_dict(numbered)


def _own_copy(value: Any, weights: Tensor) -> Any:
    return placed_like(value, weights) if isinstance(value, Tensor) else value


def _read(checkpoint: Path, state: dict[str, Any]) -> None:
    reader, planner = dcp.FileSystemReader(shards_folder(checkpoint)), dcp.DefaultLoadPlanner(**_AS_GIVEN)
    with _plain_errors(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(state, storage_reader=reader, planner=planner, no_dist=True)


@cache
def _background_group() -> Any:
    """The writing threads' collectives must not fall between those of training."""
    return distributed.new_group(backend="gloo")


@contextmanager
def _plain_errors() -> Iterator[None]:
    """torch wraps each rank's error, such as a full disk, in one that is no `Exception`."""
    try:
        yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise cause from None
