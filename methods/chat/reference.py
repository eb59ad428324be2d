"""The reference pass: a frozen model's log-probabilities of two answers to a prompt, computed once and cached."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import broadcast_object_list, gather_object
from numpy.typing import NDArray

from ...errors import TuneyardError
from ...evaluation.likelihood import Likelihood, likelihoods
from ...models.devices import compute_dtype, current_device
from ...models.loading import weights_dtype
from ...models.lockstep import lockstep
from ...models.sharing.forward import Sharing
from ...recipes import Recipe
from ...recipes.user_code import code_identity
from ...store.cache import REFERENCE_TABLE, reference_folder
from ...store.files import locked, new_folder, value_hash
from ...store.records import ModelSource, Progress
from ...training.trainer import StepTrainer
from .encoding import sequences_of

logger = logging.getLogger(__name__)

Table = NDArray[np.float32]  # (pairs, 2), by a record's `index`; NaN where not computed
Pair = tuple[Likelihood, Likelihood]
Records = Sequence[dict[str, Any]]  # each with two sequences
Report = Callable[[int, int], None]  # sequences done, and all
ScorePairs = Callable[[Records, Report], list[Pair]]

_PAIRS_AT_ONCE = 128


@dataclass(frozen=True)
class Pairs:
    """What the reference must score."""

    key: str  # a hash of the pairs and their places in the table
    count: int  # the table's rows
    # Given which rows of the table are empty: the records of those that the run needs, as data sets.
    missing: Callable[[NDArray[np.bool_]], list[Any]]


def pair_likelihoods(model: Any, sharing: Sharing, records: Records, budget: int, progress: Report) -> list[Pair]:
    sequences = [sequence for record in records for sequence in sequences_of(record)]
    results = likelihoods(model, sharing, sequences, budget, progress)
    return list(zip(results[::2], results[1::2], strict=True))


def in_lockstep(model: Any, sharing: Sharing, records: Records, budget: int, progress: Report) -> list[Pair]:
    with lockstep(model):
        return pair_likelihoods(model, sharing, records, budget, progress)


@contextmanager
def starting_reference(trainer: StepTrainer) -> Iterator[ScorePairs]:
    """No step has been taken and no checkpoint loaded, so the policy is still the starting model."""
    sharing, budget = trainer.sharing, trainer.setup.memory.micro_batch_tokens
    assert sharing
    yield lambda records, progress: in_lockstep(trainer.model.eval(), sharing, records, budget, progress)


def reference_table(
    trainer: StepTrainer,
    pairs: Pairs,
    sources: Sequence[ModelSource | None],
    reference: AbstractContextManager[ScorePairs],
) -> Table:
    """Every rank calls this before training. `reference` is entered only if the cache lacks a pair.

    `sources` are the reference's weights and its adapter.
    """
    setup, main = trainer.setup, trainer.is_world_process_zero()
    cached = reference_folder(setup.recipe, _cache_key(setup.recipe, sources, pairs.key))
    # The run keeps a copy, so that it resumes with the same numbers whatever has become of the cache.
    own = setup.run.reference
    table = broadcast_object_list([_read([own, cached], pairs.count) if main else None])[0]
    missing = pairs.missing(np.isnan(table[:, 0]))
    if count := sum(map(len, missing)):
        logger.info(f"Computing the reference log-probabilities of {count:,} rows.")
        with reference as score_pairs, trainer.accelerator.autocast():
            _compute(trainer, score_pairs, missing, table)
    else:
        logger.info("The reference log-probabilities are cached.")
    if main:
        for folder in (cached, own) if count else (own,):
            with locked(cached.with_suffix(".lock"), "the same reference"), new_folder(folder) as partial:
                np.save(partial / REFERENCE_TABLE, table)
    return table


def _cache_key(recipe: Recipe, sources: Sequence[ModelSource | None], data_key: str) -> str:
    settings = recipe.model
    return value_hash(
        data_key,
        [source and source.commit for source in sources],
        [settings.quantization, settings.quantization != "none" and recipe.lora.modules_to_save],
        [str(weights_dtype(recipe)), str(compute_dtype(settings, current_device()))],
        [
            settings.attention,
            settings.trust_remote_code,
            settings.config,
            settings.class_ and code_identity(settings.class_),
        ],
        # Either of these may bring weights that start at random.
        recipe.seed if settings.config or settings.class_ else None,
    )


def _compute(trainer: StepTrainer, score_pairs: ScorePairs, splits: list[Any], table: Table) -> None:
    """Fill in the table, each rank taking its share of every block of rows."""
    rank, ranks = trainer.args.process_index, trainer.args.world_size
    done, total, began = 0, sum(map(len, splits)), time.monotonic()

    def report(sequences: int, _: int) -> None:
        pairs = min(done + sequences * ranks // 2, total)
        trainer.setup.progress(Progress(label="Scoring the reference", done=pairs, total=total))

    for rows in splits:
        for first in range(0, len(rows), _PAIRS_AT_ONCE * ranks):
            mine = range(first + rank, min(first + _PAIRS_AT_ONCE * ranks, len(rows)), ranks)
            records = rows.__getitems__(list(mine)) if mine else []
            results = [
                (record["index"], [side.log_probability for side in pair])
                for record, pair in zip(records, score_pairs(records, report), strict=True)
            ]
            for index, values in gather_object(results):
                if not np.isfinite(values).all():
                    raise TuneyardError(
                        "The reference model gave a log-probability that is NaN or infinite, so nothing is "
                        "trained. In float16, try model.dtype: bfloat16 or float32."
                    )
                table[index], done = values, done + 1
    trainer.cost.train_seconds += time.monotonic() - began


def _read(folders: list[Path], rows: int) -> Table:
    for folder in folders:
        try:
            table = np.load(folder / REFERENCE_TABLE)
        except (OSError, ValueError, EOFError):
            continue
        if table.shape[1:] == (2,) and len(table) >= rows:
            return table
    return np.full((rows, 2), np.nan, dtype=np.float32)
