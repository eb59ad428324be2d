"""The frozen reference: loads it, and computes its log-probabilities once for each model and data set."""

import gc
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list, gather_object
from numpy.typing import NDArray

from ...errors import TuneyardError, UserError
from ...evaluation.likelihood import Likelihood, likelihoods, prepare_for_scoring
from ...models.adapters import load_adapter
from ...models.cpu.layers import speed_up_layers
from ...models.devices import compute_dtype, current_device
from ...models.loading import weights_dtype
from ...models.lockstep import lockstep
from ...models.sharding import shard_count
from ...models.sharing.forward import Sharing
from ...models.sources import ADAPTER_CONFIG
from ...models.tokenizers import load_tokenizer
from ...recipes import DPORecipe
from ...recipes.dpo import REFERENCE
from ...recipes.user_code import code_identity
from ...store.cache import REFERENCE_TABLE, reference_folder
from ...store.files import locked, new_folder, value_hash
from ...store.records import ModelSource, Progress, StartingModel
from ...training.order import StepLoader
from ...training.trainer import StepTrainer
from ..chat.encoding import sequences_of
from ..loading import base_model

logger = logging.getLogger(__name__)

Table = NDArray[np.float32]  # (rows, 2): chosen and rejected, by a record's `index`; NaN where not computed
Pair = tuple[Likelihood, Likelihood]  # chosen, rejected
Records = Sequence[dict[str, Any]]
Report = Callable[[int, int], None]  # sequences done, and all
ScorePairs = Callable[[Records, Report], list[Pair]]

_PAIRS_AT_ONCE = 128


def pair_likelihoods(model: Any, sharing: Sharing, records: Records, budget: int, progress: Report) -> list[Pair]:
    sequences = [sequence for record in records for sequence in sequences_of(record)]
    results = likelihoods(model, sharing, sequences, budget, progress)
    return list(zip(results[::2], results[1::2], strict=True))


def _in_lockstep(model: Any, sharing: Sharing, records: Records, budget: int, progress: Report) -> list[Pair]:
    with lockstep(model):
        return pair_likelihoods(model, sharing, records, budget, progress)


@contextmanager
def named_reference(recipe: DPORecipe, start: StartingModel, tokenizer: Any, budget: int) -> Iterator[ScorePairs]:
    """Scores pairs with `dpo.reference`, which is in memory only inside the block."""
    _check_vocabulary(recipe, start, tokenizer)
    base, adapter = _sources(start)
    model = base_model(recipe, base.path, tokenizer, sharded=shard_count() > 1)
    model = (load_adapter(model, adapter.path) if adapter and adapter.path else model).eval()
    speed_up_layers(model)
    with lockstep(model):
        sharing = prepare_for_scoring(model, recipe)
    try:
        yield lambda records, progress: _in_lockstep(model, sharing, records, budget, progress)
    finally:
        # Its patched `forward` refers back to it, so only the collector frees it.
        model = None
        gc.collect()
        torch.cuda.empty_cache()


def reference_table(trainer: StepTrainer) -> Table:
    """The reference's log-probabilities for every pair that the run will see. Every rank calls this before training."""
    setup, main = trainer.setup, trainer.is_world_process_zero()
    cached = reference_folder(setup.recipe, _cache_key(setup.recipe, setup.start, setup.data.training_key))
    # The run keeps a copy, so that it resumes with the same numbers whatever has become of the cache.
    own = setup.run.reference
    rows = 1 + max(max(split["index"][:], default=0) for split in (setup.train_rows, setup.validation_rows))
    table = broadcast_object_list([_read([own, cached], rows) if main else None])[0]
    missing = _missing_rows(trainer, table)
    if count := sum(map(len, missing)):
        logger.info(f"Computing the reference log-probabilities of {count:,} pairs.")
        _compute(trainer, missing, table)
    else:
        logger.info("The reference log-probabilities are cached.")
    if main:
        for folder in (cached, own) if count else (own,):
            with locked(cached.with_suffix(".lock"), "the same reference"), new_folder(folder) as partial:
                np.save(partial / REFERENCE_TABLE, table)
    return table


def _sources(start: StartingModel) -> tuple[ModelSource, ModelSource | None]:
    """The reference's weights, and its adapter."""
    named = start.others.get(REFERENCE)
    if named is None:
        return start.base, start.adapter
    return (start.base, named) if named.path and (named.path / ADAPTER_CONFIG).is_file() else (named, None)


def _check_vocabulary(recipe: DPORecipe, start: StartingModel, tokenizer: Any) -> None:
    folder = start.others[REFERENCE].path
    assert folder and start.tokenizer.path
    if not any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG)):
        raise UserError(f"{REFERENCE}: {recipe.dpo.reference} holds no model. Name a model, an adapter or a run.")
    if (folder / ADAPTER_CONFIG).is_file() and not any(folder.glob("tokenizer*")):
        return
    theirs = load_tokenizer(folder, recipe).get_vocab()
    # Tokens that this recipe adds are added to the reference just as they are to the starting model.
    if theirs != tokenizer.get_vocab() and theirs != load_tokenizer(start.tokenizer.path, recipe).get_vocab():
        raise UserError(
            f"{REFERENCE}: {recipe.dpo.reference} has another vocabulary than the model, so their log-probabilities "
            "cannot be compared. Name a model with the same tokenizer."
        )


def _cache_key(recipe: DPORecipe, start: StartingModel, data_key: str) -> str:
    settings = recipe.model
    return value_hash(
        data_key,
        [source and source.commit for source in _sources(start)],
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


def _missing_rows(trainer: StepTrainer, table: Table) -> list[Any]:
    """Of each split, the rows that the run will see and the table lacks."""
    setup, wanted = trainer.setup, np.isnan(table[:, 0])
    steps = StepLoader(setup.train_rows.select_columns(["index", "group"]), setup.recipe)
    if trainer.args.max_steps < len(steps):
        used = [record["index"] for step in islice(steps, trainer.args.max_steps) for record in step]
        wanted[np.setdiff1d(setup.train_rows["index"][:], used)] = False
    splits = [rows for rows in (setup.train_rows, setup.validation_rows) if len(rows)]
    return [rows.select(np.flatnonzero(wanted[rows["index"][:]]), keep_in_memory=True) for rows in splits]


def _compute(trainer: StepTrainer, splits: list[Any], table: Table) -> None:
    """Fill in the table, each rank taking its share of every block of rows."""
    rank, ranks = trainer.args.process_index, trainer.args.world_size
    done, total = 0, sum(map(len, splits))

    def report(sequences: int, _: int) -> None:
        pairs = min(done + sequences * ranks // 2, total)
        trainer.setup.progress(Progress(label="Scoring the reference", done=pairs, total=total))

    with _reference_of(trainer) as score_pairs, trainer.accelerator.autocast():
        began = time.monotonic()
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


@contextmanager
def _reference_of(trainer: StepTrainer) -> Iterator[ScorePairs]:
    setup, sharing = trainer.setup, trainer.sharing
    budget = setup.memory.micro_batch_tokens
    if setup.recipe.dpo.reference:
        with named_reference(setup.recipe, setup.start, setup.processor, budget) as score_pairs:
            yield score_pairs
    else:
        # No step has been taken and no checkpoint loaded, so the policy is still the starting model.
        assert sharing
        yield lambda records, progress: _in_lockstep(trainer.model.eval(), sharing, records, budget, progress)


def _read(folders: list[Path], rows: int) -> Table:
    for folder in folders:
        try:
            table = np.load(folder / REFERENCE_TABLE)
        except (OSError, ValueError, EOFError):
            continue
        if table.shape[1:] == (2,) and len(table) >= rows:
            return table
    return np.full((rows, 2), np.nan, dtype=np.float32)
