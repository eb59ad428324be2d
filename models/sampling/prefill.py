"""Computes sorted prompts as tries, each distinct prefix once, however many passes and batches they take."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..sharing.tree_attention import Tree, tree_attention
from ..sharing.trie import Ids, build_trie, common_length
from ..transfer import to_device
from .attention import logits_with
from .cache import BatchCache


class Prefill:
    """In sorted order, a prompt shares with no earlier one more than with the last. Only that much is carried over."""

    def __init__(self, model: Any, budget: int, beat: Callable[[], None]) -> None:
        self._model, self._budget, self._beat = model, budget, beat
        self._known = 0
        self._carried: dict[int, list[Tensor]] = {}  # each layer's keys and values of the known tokens

    def __call__(self, prompts: Sequence[Ids], cache: BatchCache, following: Ids | None = None) -> Tensor:
        """The logits after each prompt. `following` is the first prompt of the next call."""
        logits, first = [], 0
        while first < len(prompts):
            last, tokens = first + 1, len(prompts[first]) - self._known
            while last < len(prompts):
                tokens += len(prompts[last]) - common_length(prompts[last - 1], prompts[last])
                if tokens > self._budget:
                    break
                last += 1
            after = prompts[last] if last < len(prompts) else following
            # The last token is computed in any case, for its logits.
            carried = 0 if after is None else common_length(prompts[last - 1], after[:-1])
            logits.append(self._pass(prompts[first:last], first, cache, carried))
            self._beat()
            first = last
        return torch.cat(logits)

    def _pass(self, prompts: Sequence[Ids], first: int, cache: BatchCache, carried: int) -> Tensor:
        trie, known, device = build_trie(prompts), self._known, self._model.device
        tree, places = Tree(trie), cache.places(dict(enumerate(trie.paths, first)))
        onward = to_device(trie.paths[-1][:carried], device)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
            if known:
                key, value = (torch.cat(pair, dim=2) for pair in zip(self._carried[layer], (key, value), strict=True))
                query = pad(query, (0, 0, known, 0))
            cache.store(layer, places, key, value)
            self._carried[layer] = [states.index_select(2, onward) for states in (key, value)]
            return tree_attention(self._model, query, key, value, None, tree, **options)[0][:, known:]

        tokens, positions = (to_device(values[None, known:], device) for values in (trie.tokens, trie.depths))
        ends = to_device(np.array([path[-1] - known for path in trie.paths]), device)
        logits = logits_with(attend, self._model, tokens, positions, ends)
        self._known = carried
        return logits
