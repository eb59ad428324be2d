"""Hands a finished run's work to the stock script: the same tokens, in the same order."""

import json
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..methods import encoding
from ..methods.chat.encoding import sequences_of
from ..methods.loading import starting_model
from ..methods.mlm.masking import Masker
from ..models.devices import current_device
from ..models.micro_batches import pad_sequences
from ..store.cache import prepared_files
from ..store.prepared import PreparedData
from ..store.runs import Run
from ..training.order import StepLoader

Values = dict[str, Any]
# On a CPU, TRL's variants are compared on rows of about this many tokens in all; on a GPU, on every step.
_SEARCH_TOKENS = {"sft": 1_700, "dpo": 1_700, "mlm": 20_000}


def stock_job(run: Run) -> Values:
    recipe, info, training = run.recipe(), run.info(), run.finished_training()
    data = PreparedData.find(prepared_files(recipe, info.prepared_name).folder)
    assert data
    processor, model = encoding(recipe.method).load_processor(data.processor, recipe), info.start.base.path
    steps = list(islice(StepLoader(data.split("train"), recipe), training.steps))
    records = [record for step in steps for record in step]
    if recipe.method == "mlm":
        masker, model = Masker(processor, recipe.masking), run.folder / "start"  # type: ignore[attr-defined]
        masked = [masker.for_training(record["ids"], recipe.seed, 0, record["index"]) for record in records]
        rows = [{"input_ids": row.inputs.tolist(), "labels": row.labels.tolist()} for row in masked]
        rows = [row | {"attention_mask": [1] * len(row["labels"])} for row in rows]
        starting_model(recipe, info.start, processor).save_pretrained(model)
    else:
        rows = [row for record in records for row in _causal_rows(record, recipe.method)]
    if len(rows) != training.steps * recipe.train.batch_size:
        raise UserError("TRL needs full steps of one sequence a row. Lower train.max_steps or train.batch_size.")
    fitting = _SEARCH_TOKENS[recipe.method] * len(rows) / training.tokens
    search_rows = min(len(rows), 2 ** max(1, int(fitting).bit_length() - 1))
    batch_size, config = recipe.train.batch_size, json.loads((Path(str(model)) / "config.json").read_bytes())
    return {
        "method": recipe.method,
        "model": str(model),
        "device": current_device().type,
        "dtype": training.precision,
        "lora": {"r": recipe.lora.r, "lora_alpha": recipe.lora.alpha} if recipe.lora.enabled else None,
        "settings": {"learning_rate": recipe.learning_rate, "seed": recipe.seed, "optim": "adamw_torch_fused"},
        "batch_size": batch_size,
        "search_rows": len(rows) if current_device().type != "cpu" else search_rows,
        "flops": _flops(run, config, rows, training.computed_tokens),
        "stock_flops": _flops(run, config, rows, training.tokens),
        "rows": rows,
    }


def _causal_rows(record: Values, method: str) -> list[Values]:
    sequences = sequences_of(record)
    if method == "dpo":
        (chosen, rejected), cut = sequences, sequences[0].spans[0][0]
        return [{"prompt_ids": chosen.ids[:cut], "chosen_ids": chosen.ids[cut:], "rejected_ids": rejected.ids[cut:]}]
    return [{"input_ids": one.ids, "labels": pad_sequences([one], 0)["labels"][0].tolist()} for one in sequences]


def _flops(run: Run, config: Values, rows: list[Values], computed_tokens: int) -> float:
    """Of the products with weights, on the tokens that were computed. Attention is not counted."""
    training, head = run.finished_training(), config["vocab_size"] * config["hidden_size"]
    tables = head * (1 if config.get("tie_word_embeddings", True) else 2)
    is_dpo, trains_all = "chosen_ids" in rows[0], training.trainable_parameters == training.total_parameters
    labels = sum(
        len(row["chosen_ids"] + row["rejected_ids"]) if is_dpo else sum(label != -100 for label in row["labels"])
        for row in rows
    )
    # Two operations a weight in each of: the forward pass, the inputs' gradient, and the reference or the weights'.
    passes = 2 * (2 + is_dpo + trains_all)
    computed = min(computed_tokens, training.tokens)  # padding is no work of the model's
    adapter = 0 if trains_all else 2 * training.trainable_parameters
    return (passes * (training.total_parameters - tables) + adapter) * computed + passes * head * labels
