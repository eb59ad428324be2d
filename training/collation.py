"""Hands the Trainer its steps as micro-batches that were collated ahead, while the device worked."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ..models.micro_batches import BatchItem
from .order import StepLoader, StepRows

# Counted in micro-batches, since a whole step's images may not fit in memory.
_AHEAD = 2


@dataclass(frozen=True)
class MicroBatch:
    items: list[BatchItem]
    inputs: dict[str, Any]  # on the host
    weight: float  # 0 where a rank has no rows, and runs one only to keep in step with the others
    share: float  # of its step's weight, over all ranks
    is_last: bool  # of its step, on this rank


@dataclass
class CollatingLoader:
    """The Trainer's data loader. An item yields one step's micro-batches, and must be used up before the next."""

    steps: StepLoader
    collated: Callable[[Iterable[StepRows], int], Iterator[MicroBatch]]  # steps, and their epoch

    def __len__(self) -> int:
        return len(self.steps)

    def set_epoch(self, epoch: int) -> None:
        self.steps.set_epoch(epoch)

    def __iter__(self) -> Iterator[Iterator[MicroBatch]]:
        batches = self.collated(self.steps, self.steps.epoch)
        return (_one_step(batches) for _ in range(len(self)))


def _one_step(batches: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
    for batch in batches:
        yield batch
        if batch.is_last:
            return


def in_background(batches: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
    """The same micro-batches in the same order. An error is raised when its micro-batch is asked for."""
    thread = ThreadPoolExecutor(1, thread_name_prefix="collation")
    try:
        coming = deque(thread.submit(next, batches, None) for _ in range(_AHEAD))
        while batch := coming.popleft().result():
            coming.append(thread.submit(next, batches, None))
            yield batch
    finally:
        thread.shutdown(wait=False, cancel_futures=True)
