"""Which rows make up each optimizer step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..recipes.base import TrainSettings

Step = list[dict[str, Any]]


@dataclass
class StepLoader:
    """The Trainer's data loader. An item is a whole step, the same on every rank; the last may be short."""

    dataset: Any
    batch_size: int
    seed: int
    epoch: int = 0
    skipped: int = 0

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.batch_size) - self.skipped

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Step]:
        # The order that transformers' own sampler gives this seed.
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        order = torch.randperm(len(self.dataset), generator=generator, dtype=torch.int32)
        for first in range(self.skipped * self.batch_size, len(order), self.batch_size):
            yield self.dataset.__getitems__(order[first : first + self.batch_size].tolist())


def total_steps(train: TrainSettings, rows: int) -> int:
    return train.max_steps or math.ceil(train.num_train_epochs * math.ceil(rows / train.batch_size))


def validation_interval(train: TrainSettings, steps: int) -> int:
    return train.eval_steps or min(max(math.ceil(steps / 4), 10), 500)
