"""DPO's reference: the starting model or a named one, and the pairs that it scores."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...errors import UserError
from ...evaluation.likelihood import prepare_for_scoring
from ...models.adapters import load_adapter
from ...models.cpu.layers import speed_up_layers
from ...models.lockstep import lockstep
from ...models.sharding import shard_count
from ...models.sources import ADAPTER_CONFIG
from ...models.tokenizers import load_tokenizer
from ...recipes import DPORecipe
from ...recipes.dpo import REFERENCE
from ...store.records import ModelSource, StartingModel
from ...training.order import StepLoader
from ...training.trainer import StepTrainer
from ..chat.reference import Pairs, ScorePairs, Table, in_lockstep, reference_table, starting_reference
from ..loading import base_model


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
        yield lambda records, progress: in_lockstep(model, sharing, records, budget, progress)
    finally:
        # Its patched `forward` refers back to it, so only the collector frees it.
        model = None
        gc.collect()
        torch.cuda.empty_cache()


def pairs_table(trainer: StepTrainer) -> Table:
    """The reference's log-probabilities of the chosen and the rejected answer of every pair that the run will see."""
    setup = trainer.setup
    rows = 1 + max(max(split["index"][:]) for split in (setup.train_rows, setup.validation_rows) if len(split))
    if setup.recipe.dpo.reference:
        reference = named_reference(setup.recipe, setup.start, setup.processor, setup.memory.micro_batch_tokens)
    else:
        reference = starting_reference(trainer)
    pairs = Pairs(setup.data.training_key, rows, partial(_missing_rows, trainer))
    return reference_table(trainer, pairs, _sources(setup.start), reference)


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


def _missing_rows(trainer: StepTrainer, wanted: NDArray[np.bool_]) -> list[Any]:
    """Of each split, the rows that the run will see and the table lacks."""
    setup = trainer.setup
    steps = StepLoader(setup.train_rows.select_columns(["index", "group"]), setup.recipe)
    if trainer.args.max_steps < len(steps):
        used = [record["index"] for step in islice(steps, trainer.args.max_steps) for record in step]
        wanted[np.setdiff1d(setup.train_rows["index"][:], used)] = False
    splits = [rows for rows in (setup.train_rows, setup.validation_rows) if len(rows)]
    return [rows.select(np.flatnonzero(wanted[rows["index"][:]]), keep_in_memory=True) for rows in splits]
