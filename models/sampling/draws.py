"""Chooses each row's next token, with random numbers that are the row's own."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..transfer import to_device
from .settings import Sample, Sampling

_BLOCK = 256


class Draws:
    """A token wins a race: its probability over an exponential random number is the largest.

    Blocks of the vocabulary race first, and then the tokens of the winning block, so a token takes hundreds of random
    numbers and not a whole vocabulary's. One number and a cumulative sum would be cheaper still, but there the rounding
    of another batch shifts every boundary, and changes most of the rare tokens that are drawn.
    """

    def __init__(self, sampling: Sampling, seeds: Sequence[int]) -> None:
        self._sampling = sampling
        self._streams = [np.random.default_rng(seed) for seed in seeds] if sampling.temperature else []
        self._drawn: list[tuple[Sequence[int], Tensor]] = []

    def next_tokens(self, logits: Tensor, rows: Sequence[int], sources: Tensor | None = None) -> Tensor:
        """One token for each of `rows`. `sources` names the logits of each, where several rows have the same."""
        if not self._sampling.temperature:
            best = logits.argmax(dim=-1)
            return best if sources is None else best[sources]
        logits = logits if self._sampling.temperature == 1 else logits.float() / self._sampling.temperature
        weights = logits.softmax(dim=-1, dtype=torch.float32)
        if spare := -weights.shape[1] % _BLOCK:
            weights = pad(weights, (0, spare))
        blocks = weights.unflatten(1, (-1, _BLOCK))
        count = blocks.shape[1]
        times = np.stack([self._streams[row].standard_exponential(count + _BLOCK) for row in rows])
        speeds = to_device((1 / times.clip(min=1e-30)).astype(np.float32), logits.device)
        sources = torch.arange(len(rows), device=logits.device) if sources is None else sources
        block = (blocks.sum(dim=-1)[sources] * speeds[:, :count]).argmax(dim=-1)
        within = (blocks[sources, block] * speeds[:, count:]).argmax(dim=-1)
        tokens = within.add_(block, alpha=_BLOCK)
        self._drawn.append((rows, weights[sources, tokens]))
        return tokens

    def samples(self, answers: Sequence[list[int]]) -> list[Sample]:
        """`answers` holds the tokens that each row kept, which are the first that it drew."""
        logs: list[list[float]] = [[] for _ in answers]
        if self._drawn:
            values = torch.cat([weights for _, weights in self._drawn]).log().tolist()
            for row, value in zip((row for rows, _ in self._drawn for row in rows), values, strict=True):
                logs[row].append(value)
        stops = self._sampling.stop_tokens or ()
        return [
            Sample(ids, ids[-1] in stops, sum(own[: len(ids)], 0.0)) for ids, own in zip(answers, logs, strict=True)
        ]
