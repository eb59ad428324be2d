"""Loads a method's models: the starting one, the one to train, and a saved one."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from transformers import set_seed

from ..data.chat.template import tokenizer_of
from ..errors import UserError
from ..models.adapters import load_adapter, targets_in, train_on_text
from ..models.devices import compute_dtype, current_device
from ..models.loading import Loading, weights_dtype
from ..models.references import LocalModel
from ..models.sharding import shard_count
from ..models.sources import ADAPTER_CONFIG, SCORING_ADAPTER, adapter_config, on_this_machine
from ..models.text_class import TEXT_CLASS, was_trained_as_text
from ..models.vocabulary import untrained_tokens
from ..recipes import Recipe
from ..store.checkpoints import require_model
from ..store.mirror import fetched
from ..store.records import ModelSource, StartingModel
from . import encoding, load_method

logger = logging.getLogger(__name__)


def base_model(recipe: Recipe, folder: Path | None, processor: Any, **changes: Any) -> Any:
    """The model without an adapter. `changes` are fields of `Loading` that differ from the recipe."""
    # Seeded, so that weights which start at random are the same in training and when the start is scored.
    set_seed(recipe.seed)
    loading = Loading.of(recipe, folder, **changes)
    model = load_method(recipe.method).load_model(loading, recipe, processor)
    if loading.sharder:
        loading.sharder.finish(model)
    return model


def starting_model(recipe: Recipe, start: StartingModel, processor: Any, **changes: Any) -> Any:
    model = base_model(recipe, start.base.path, processor, **changes)
    return (_with_starting_adapter(model, recipe, start.adapter) if start.adapter else model).eval()


def trainable_model(recipe: Recipe, start: StartingModel, processor: Any, resumed: Path | None = None) -> Any:
    """With the starting weights. It has the class and the adapter's layers of the checkpoint that will be `resumed`."""
    make_trainable, own_class = load_method(recipe.method).make_trainable, recipe.model.class_
    if resumed and start.base.path and make_trainable is train_on_text:
        make_trainable = partial(train_on_text, **targets_in(resumed, recipe))
        own_class = own_class or (TEXT_CLASS if was_trained_as_text(resumed, start.base.path) else None)
    trained_in = None if recipe.lora.enabled else compute_dtype(recipe.model, current_device())
    how = {"dtype": weights_dtype(recipe), "sharded": shard_count() > 1, "trained_in": trained_in}
    model = base_model(recipe, start.base.path, processor, own_class=own_class, **how)
    tokens = _tokens_to_learn(model, recipe, start, processor) if recipe.lora.enabled else []
    names = ", ".join(tokenizer_of(processor).convert_ids_to_tokens(tokens[:8]))
    if start.adapter is None or start.adapter.path is None:
        if tokens:
            logger.info("The model has not learned %s, so their embeddings are trained too.", names)
        return make_trainable(model, recipe, tokens)
    model = _with_starting_adapter(model, recipe, start.adapter, trainable=True, dropout=recipe.lora.dropout)
    config = model.peft_config["default"]
    rows = config.trainable_token_indices or []
    covered = {token for indices in rows.values() for token in indices} if isinstance(rows, dict) else set(rows)
    # PEFT adds these to the modules of every adapter that gives a score.
    if set(tokens) - covered and not set(config.modules_to_save or ()) - {"classifier", "score"}:
        assert start.tokenizer.path
        earlier = encoding(recipe.method).load_processor(start.tokenizer.path, recipe)
        message = f"model.adapter does not train the embeddings of {names}, which the model has not learned."
        if len(tokenizer_of(processor)) > len(tokenizer_of(earlier)):
            raise UserError(f"{message} Merge it with `tuneyard export`, and name the result in model.name.")
        logger.warning(message)
    return model


def saved_model(recipe: Recipe, base: ModelSource, folder: Path, **changes: Any) -> tuple[Any, Any]:
    """The model in a run's model folder or a checkpoint, quantised as it was trained, and its processor."""
    require_model(fetched(folder))
    processor = encoding(recipe.method).load_processor(folder, recipe)
    if (folder / ADAPTER_CONFIG).is_file():
        model = base_model(recipe, on_this_machine(base, recipe), processor, **changes)
        return load_adapter(model, folder).eval(), processor
    return base_model(recipe, folder, processor, **changes).eval(), processor


def local_model(model: LocalModel, rows: Sequence[dict[str, Any]] = (), **changes: Any) -> tuple[Any, Any]:
    """A run's model as it was trained, or any other as a recipe would start from it on these rows."""
    recipe, start = model.recipe, model.start
    if model.trained:
        return saved_model(recipe, start.base, model.trained, **changes)
    processor, _ = encoding(recipe.method).build_processor(recipe, start, lambda: iter(rows))
    return starting_model(recipe, start, processor, **changes), processor


def _with_starting_adapter(model: Any, recipe: Recipe, adapter: ModelSource, **options: Any) -> Any:
    if adapter.path is None:
        return model
    convert = load_method(recipe.method).load_starting_adapter
    if convert is None and adapter_config(adapter).get("task_type") == SCORING_ADAPTER:
        raise UserError(
            f"model.adapter gives a score and writes no text, so {recipe.method} cannot continue from it. To train "
            "against a reward model, name it in grpo.rewards, as reward-model:NAME."
        )
    return (convert or load_adapter)(model, adapter.path, **options)


def _tokens_to_learn(model: Any, recipe: Recipe, start: StartingModel, processor: Any) -> list[int]:
    for source in (start.base, start.tokenizer):
        # A model's folder may lack a tokenizer, which `model.tokenizer` then supplies.
        if source.path and any(source.path.glob("tokenizer*")):
            return untrained_tokens(model, processor, encoding(recipe.method).load_processor(source.path, recipe))
    return []
