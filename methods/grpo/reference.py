"""The starting policy, for the KL term. It needs no second model: its weights stand in for the trained ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from numpy.typing import NDArray

from ...data.chat.tokens import TokenSequence
from ...evaluation.heartbeat import beat
from ...models.lockstep import lockstep
from ...models.micro_batches import BatchItem, cut, pad_sequences
from ...models.sharding import local_part, reshard
from ...models.sharing.forward import LAYOUT, Sharing


class StartingPolicy:
    """Make it before a checkpoint is loaded. It keeps a copy of the trainable weights in the host's memory."""

    def __init__(self, model: Any, sharing: Sharing, budget: int) -> None:
        self._model, self._sharing, self._budget = model, sharing, budget
        self._aside = [weights.to("cpu", copy=True) for weights in self._trainable()]

    @torch.no_grad()
    def log_probabilities(self, sequences: Sequence[TokenSequence]) -> list[NDArray[np.float32]]:
        """For each token of a sequence after the first; 0 outside its spans."""
        items = [BatchItem([np.array(one.ids, dtype=np.int64)], 1, index) for index, one in enumerate(sequences)]
        found: dict[int, NDArray[np.float32]] = {}
        with self._in_place(), lockstep(self._model):
            for batch in cut(items, self._budget, self._sharing.covers):
                inputs = pad_sequences([sequences[item.payload] for item in batch], 0)
                layout = {LAYOUT: self._sharing.lay_out(inputs)}
                output = self._model(**send_to_device(inputs, self._model.device), **layout, fused_lm_head=True)
                rows = output.log_probs.float().cpu().numpy()
                found |= {item.payload: row[: item.length - 1].copy() for item, row in zip(batch, rows, strict=True)}
                beat()
        return [found[index] for index in range(len(sequences))]

    @contextmanager
    def _in_place(self) -> Iterator[None]:
        was_training = self._model.training
        self._swap()
        try:
            self._model.eval()
            yield
        finally:
            self._model.train(was_training)
            self._swap()

    def _swap(self) -> None:
        for index, weights in enumerate(self._trainable()):
            current = weights.to("cpu", copy=True)
            weights.copy_(self._aside[index])
            self._aside[index] = current

    def _trainable(self) -> list[torch.Tensor]:
        reshard(self._model)
        return [local_part(weights).detach() for weights in self._model.parameters() if weights.requires_grad]
