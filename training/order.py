"""Which rows make up each optimizer step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..recipes import Recipe
from ..recipes.base import TrainSettings

StepRows = list[dict[str, Any]]


@dataclass
class StepLoader:
    """An item is a whole step, the same on every rank; the last may be short."""

    dataset: Any
    recipe: Recipe
    epoch: int = 0
    skipped: int = 0

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.recipe.train.batch_size) - self.skipped

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[StepRows]:
        order, size = self._order(), self.recipe.train.batch_size
        for first in range(self.skipped * size, len(order), size):
            yield self.dataset.__getitems__(order[first : first + size].tolist())

    def _order(self) -> torch.Tensor:
        """By row, this is the order that transformers' own sampler gives the seed."""
        generator = torch.Generator().manual_seed(self.recipe.seed + self.epoch)
        if self.recipe.train.shuffle_by == "row":
            return torch.randperm(len(self.dataset), generator=generator, dtype=torch.int32)
        groups, group_of_row = np.unique(self.dataset.data.column("group").to_numpy(), return_inverse=True)
        return torch.randperm(len(groups), generator=generator)[torch.from_numpy(group_of_row)].argsort(stable=True)


def total_steps(train: TrainSettings, rows: int) -> int:
    return train.max_steps or math.ceil(train.num_train_epochs * math.ceil(rows / train.batch_size))


def validation_interval(train: TrainSettings, steps: int) -> int:
    return train.eval_steps or min(max(math.ceil(steps / 4), 10), 500)
