"""Finds out whether a model decodes correctly on the sampler's own cache, and up to which length."""

import logging
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ..devices import same_to_rounding
from ..fused_layers import precision_of
from ..sharing.long_rope import longest_short_row
from .attention import logits_with
from .cache import BatchCache, Layers, States
from .prefill import Prefill
from .segments import Segment, Segments

logger = logging.getLogger(__name__)

_STATELESS_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_STEM, _LENGTH = 3, 6
_found: WeakKeyDictionary[Any, "Decoder | None"] = WeakKeyDictionary()


@dataclass(frozen=True)
class Decoder:
    layers: Layers
    max_length: int | None  # a longer row meets a window or a change of positions that attention is not told of

    @property
    def token_bytes(self) -> int:
        return sum(kind.heads * kind.size * kind.dtype.itemsize for layer in self.layers for kind in layer)

    def autocast(self, model: Any) -> AbstractContextManager[Any]:
        """Mixed precision turns it on within each pass. Around all passes, it casts float32 weights only once."""
        dtype = self.layers[0][0].dtype
        return torch.autocast(model.device.type, dtype) if dtype.itemsize == 2 else nullcontext()


def decoder_of(model: Any) -> Decoder | None:
    """None for a model that must decode in transformers' way. A model is probed once."""
    if model not in _found:
        try:
            _found[model] = _probe(model)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, TypeError, LookupError, AttributeError):
            logger.debug("The sampler's probe failed", exc_info=True)
            _found[model] = None
        if _found[model] is None:
            logger.info("This model generates in padded batches, which share no prefixes.")
    return _found[model]


def _probe(model: Any) -> Decoder | None:
    config = model.config.get_text_config()
    if set(getattr(config, "layer_types", None) or ()) - _STATELESS_LAYERS:
        return None
    ids = np.random.default_rng(0).integers(10, min(config.vocab_size, 200), (2, _LENGTH + 1))
    ids[1, :_STEM], ids[:, _STEM] = ids[0, :_STEM], (10, 11)
    rows = torch.tensor(ids, device=model.device)
    layers, windows = list[tuple[States, States]](), list[int | None]()

    def note(layer: int, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        keys, values = (States(states.shape[1], states.shape[3], precision_of(value)) for states in (key, value))
        layers.append((keys, values))
        windows.append(options.get("sliding_window"))
        return value.new_zeros(1, 1, query.shape[1], value.shape[3])

    logits_with(note, model, rows[:1, :1], torch.zeros_like(rows[:1, :1]))
    if len(layers) != config.num_hidden_layers:
        return None
    own = [Segment(range(row, row + 1), _STEM, _LENGTH) for row in range(2)]
    cache = BatchCache(layers, Segments([[Segment(range(2), 0, _STEM)]], own, 2), 1, model.device)
    first = Prefill(model, 2 * _LENGTH, lambda: None)(list(ids[:, :-1]), cache)
    found = torch.stack([first, logits_with(cache.attend, model, rows[:, -1:], cache.advance([0, 1]))], dim=1)
    expected = model(input_ids=rows, use_cache=False, logits_to_keep=2).logits
    decoder = Decoder(layers, _max_length(config, windows))
    with decoder.autocast(model):
        return decoder if same_to_rounding(model, found.float(), expected.float()) else None


def _max_length(config: Any, windows: list[int | None]) -> int | None:
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    told = windows == [
        window if kind == "sliding_attention" else None for kind in kinds or ["sliding_attention"] * len(windows)
    ]
    limits = [getattr(config, name, None) for name in ("window_size", "attention_chunk_size")]
    limits += [None if told else window, longest_short_row(config)]
    if getattr(config, "attn_temperature_tuning", False):
        limits.append(config.floor_scale - 1)
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "dynamic":
        limits.append(config.max_position_embeddings)
    return min(filter(None, limits), default=None)
