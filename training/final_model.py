"""Makes an ordinary transformers folder of a fully trained model's checkpoint, in the dtype that it computed in."""

import json
import shutil
from collections.abc import Callable, Iterator
from copy import deepcopy
from fnmatch import fnmatch
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..evaluation.heartbeat import beat
from ..models.sharding import unsharded_class
from ..store import checkpoints
from ..store.portable import make_portable
from .sharded_state import read_weights, weights_of

# What is in memory at once.
BYTES_A_FILE = 5 * 10**9

DtypeOf = Callable[[str, Tensor], torch.dtype]


def write_model(model: Any, checkpoint: Path, dtype: torch.dtype, folder: Path) -> None:
    """`model` gives the names and shapes, and `checkpoint` the values. No other rank takes part."""
    dtype_of = _dtypes(model, dtype)
    sharded = checkpoints.is_sharded(checkpoint)
    files = list((_assembled if sharded else _converted)(model, checkpoint, dtype_of, folder))
    _name_and_index(files, folder)
    for path in checkpoints.model_files(checkpoint):
        if not fnmatch(path.name, "model*.safetensors*"):
            (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / path.name)
    config = deepcopy(model.config)
    config.architectures = [unsharded_class(model).__name__]
    for part in filter(None, (config, *(getattr(config, name, None) for name in config.sub_configs))):
        part.dtype = dtype
    config.save_pretrained(folder)
    make_portable(folder)


def _dtypes(model: Any, dtype: torch.dtype) -> DtypeOf:
    """Buffers stay as they are, and so do the weights that transformers would load in float32 whatever it is asked."""
    # By its last word, which a name keeps in the family's own files.
    buffers = tuple({f".{name.rpartition('.')[2]}" for name, _ in model.named_buffers()})
    precise = model._get_dtype_plan(dtype)

    def dtype_of(name: str, values: Tensor) -> torch.dtype:
        kept = name.endswith(buffers) or any(fnmatch(name, f"*{key}*") for key in precise)
        return dtype if values.is_floating_point() and not kept else values.dtype

    return dtype_of


def _converted(model: Any, checkpoint: Path, dtype_of: DtypeOf, folder: Path) -> Iterator[Path]:
    for number, file in enumerate(sorted(checkpoint.glob("model*.safetensors"))):
        weights = {name: values.to(dtype_of(name, values)) for name, values in load_file(file).items()}
        save_file(weights, part := folder / f"part-{number}", {"format": "pt"})
        beat()
        yield part


def _assembled(model: Any, checkpoint: Path, dtype_of: DtypeOf, folder: Path) -> Iterator[Path]:
    # Under its own class, so that a model with its own code is saved with it.
    plain = object.__new__(unsharded_class(model))
    vars(plain).update(vars(model))
    for number, shapes in enumerate(_parts(weights_of(model), dtype_of)):
        weights = {name: torch.empty(like.shape, dtype=dtype_of(name, like)) for name, like in shapes.items()}
        read_weights(checkpoint, weights)
        # This gives the weights the names and layout of the family's own files.
        plain.save_pretrained(folder, state_dict=weights, max_shard_size=2**62)
        beat()
        yield (folder / SAFE_WEIGHTS_NAME).rename(folder / f"part-{number}")


def _parts(weights: dict[str, Tensor], dtype_of: DtypeOf) -> Iterator[dict[str, Tensor]]:
    """A layer stays in one file, since transformers may join several of its weights as it saves."""
    part, size = dict[str, Tensor](), 0
    for _, names in groupby(weights, _layer_of):
        layer = {name: weights[name] for name in names}
        own = sum(values.numel() * dtype_of(name, values).itemsize for name, values in layer.items())
        if part and size + own > BYTES_A_FILE:
            yield part
            part, size = {}, 0
        part, size = part | layer, size + own
    yield part


def _layer_of(name: str) -> list[str]:
    words = name.split(".")
    return next((words[: at + 1] for at, word in enumerate(words) if word.isdecimal()), [])


def _name_and_index(files: list[Path], folder: Path) -> None:
    if len(files) == 1:
        files[0].rename(folder / SAFE_WEIGHTS_NAME)
        return
    places, size = dict[str, str](), sum(file.stat().st_size for file in files)
    for number, file in enumerate(files, 1):
        named = file.rename(folder / f"model-{number:05}-of-{len(files):05}.safetensors")
        with safe_open(named, "pt") as stored:
            places |= dict.fromkeys(stored.keys(), named.name)
    index = {"metadata": {"total_size": size}, "weight_map": places}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True), encoding="utf-8")
