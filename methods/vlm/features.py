"""Runs a frozen vision tower once for each image, and keeps what it gives."""

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor

from ...models.transfer import to_device
from .inputs import ImageInputs
from .vision import vision_side

CACHE_BYTES = 2 * 2**30
# A test shows that these give the same from kept features as from pixels. Any other model is handed its pixels.
REUSING_FEATURES = (
    *("qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe", "idefics3"),
    *("gemma3", "gemma4", "llama4", "mistral3", "lfm2_vl"),
)


@dataclass(frozen=True)
class Features:
    """Of one image, in main memory."""

    kind: type  # of the tower's output
    embeddings: Tensor  # (image tokens, hidden size), or (tiles, tokens of a tile, hidden size)
    deep: list[Tensor]  # Qwen3-VL adds these to its first layers
    grid: Tensor | None  # Qwen numbers an image's tokens by it

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in (self.embeddings, *self.deep))


def feature_cache(size: int = CACHE_BYTES) -> LRUCache[tuple[str, str], Features]:
    return LRUCache(size, getsizeof=lambda features: features.nbytes)


# One for the process: the starting model and the trained one are scored in turn, and mostly have the same tower.
_cache = feature_cache()
_lock = threading.Lock()  # the thread that collates reads the cache


class FrozenTower:
    """The vision side must not change while this is in use, and it gets no gradient."""

    def __init__(self, model: Any, processor: Any) -> None:
        self.model, self.processor = model, processor

    def kept(self, image_hash: str) -> Features | None:
        key = (self.fingerprint, image_hash)
        with _lock:
            return _cache.get(key)

    def run(self, hashes: Sequence[str], inputs: ImageInputs) -> dict[str, Features]:
        """One pass for all the images. The result is by their hashes."""
        for module in vision_side(self.model).values():
            module.eval()
        with torch.no_grad():
            tensors = {name: to_device(values, self.model.device) for name, values in inputs.tensors.items()}
            output = self.model.get_image_features(**tensors, return_dict=True)
        token = self.processor.tokenizer.convert_ids_to_tokens(self.model.config.image_token_id)
        counts = [text.count(token) for text in inputs.expansions]
        levels = [_by_image(level, counts) for level in (output.pooler_output, *output.get("deepstack_features", ()))]
        grids = inputs.tensors["image_grid_thw"] if "image_grid_thw" in inputs.tensors else [None] * len(hashes)
        features = {
            image_hash: Features(type(output), embeddings, deep, grid)
            for image_hash, grid, embeddings, *deep in zip(hashes, grids, *levels, strict=True)
        }
        with _lock:
            _cache.update({(self.fingerprint, image_hash): one for image_hash, one in features.items()})
        return features

    @cached_property
    def fingerprint(self) -> str:
        settings = self.processor.image_processor.to_json_string() + self.model.config.vision_config.to_json_string()
        digest = hashlib.sha256(settings.encode())
        for module in vision_side(self.model).values():
            for weights in module.parameters():
                digest.update(weights.detach().flatten().view(torch.uint8).cpu().numpy().data)
            # An adapter's scale is no parameter.
            digest.update(repr([layer.scaling for layer in module.modules() if hasattr(layer, "lora_A")]).encode())
        return digest.hexdigest()


def as_model_inputs(features: Sequence[Features]) -> dict[str, Any]:
    first, embeddings = features[0], [one.embeddings for one in features]
    fields: dict[str, Any] = {"pooler_output": torch.cat(embeddings) if first.embeddings.ndim == 3 else embeddings}
    if first.deep:
        fields["deepstack_features"] = [list(level) for level in zip(*(one.deep for one in features), strict=True)]
    grids = [one.grid for one in features if one.grid is not None]
    return {"mm_encoder_outputs": {"image": first.kind(**fields)}} | (
        {"image_grid_thw": torch.stack(grids)} if grids else {}
    )


def _by_image(output: Tensor | Sequence[Tensor], counts: list[int]) -> list[Tensor]:
    """A tower's output is one tensor of equal tiles, or a list with an entry for each tile, image or row."""
    if isinstance(output, Tensor):
        parts = output.cpu().split([count // output.shape[1] for count in counts])
    else:
        parts = torch.cat(list(output)).cpu().split(counts)
    # A view would hold on to the memory of all, when the cache has dropped the others.
    return [part.clone() for part in parts]
