"""transformers' Trainer on whole steps of masked rows."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from transformers import TrainingArguments

from ...errors import UserError
from ...evaluation.scoring import with_perplexity
from ...models.encoder import EncoderForMaskedLM
from ...models.micro_batches import BatchItem
from ...models.sharing.forward import IGNORED
from ...recipes import MLMRecipe
from ...recipes.mlm import RANGER21
from ...training.arguments import trainer_options
from ...training.setup import TrainingSetup
from ...training.trainer import StepTrainer
from .forward import MaskedForward
from .fused_encoder import LONGEST_ROW, Layout, collate_fused, fuse_encoder
from .masking import Masker
from .packing import can_pack, pack_rows


class MLMTrainer(StepTrainer):
    saves_last_model = True

    def __init__(self, setup: TrainingSetup[MLMRecipe]) -> None:
        if setup.memory.activation_checkpointing and not setup.model.supports_gradient_checkpointing:
            raise UserError(
                "This model cannot recompute its activations. Set compute.activation_checkpointing to false, "
                "and lower data.max_length if memory is short."
            )
        setup = replace(setup, train_rows=_with_parts(setup.train_rows))
        self.uses_ranger = setup.recipe.train.optim == RANGER21
        super().__init__(setup, **(_ranger_trainer_options(setup) if self.uses_ranger else _trainer_options(setup)))
        self.packs_rows = can_pack(self.model)
        if self.packs_rows:
            pack_rows(self.model)
        on_plain_cpu = self.args.device.type == "cpu" and not self.args.bf16
        self.fuses_layers = on_plain_cpu and type(self.model) is EncoderForMaskedLM
        if self.fuses_layers:
            fuse_encoder(self.model.base_model)
        self.masker = Masker(setup.processor, setup.recipe.masking)
        with self.accelerator.autocast():
            self.masked_forward = MaskedForward(self.model, setup.processor)

    @staticmethod
    def items_of(record: dict[str, Any]) -> list[BatchItem]:
        return [BatchItem([record["ids"]], 1, None)]

    def batch_items(self, record: dict[str, Any], epoch: int | None) -> list[BatchItem]:
        if epoch is None:
            return [self.masker.for_scoring(record["ids"]).item()]
        place = record["index"], record.get("part", 0)
        return [self.masker.for_training(record["ids"], self.args.seed, epoch, *place).item()]

    def collate(self, items: list[BatchItem]) -> dict[str, Any]:
        rows = [item.payload for item in items]
        if self.fuses_layers and all(len(row.inputs) <= LONGEST_ROW for row in rows):
            return collate_fused(rows, self.model.config, self.masked_forward.global_ids.numpy())
        return self.masked_forward.collate(rows)

    def micro_batch_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        labels, predicted = inputs["labels"], inputs["labels"] != IGNORED
        if isinstance(inputs["attention_mask"], Layout):
            logits = model(inputs["input_ids"], inputs["attention_mask"]).logits
        else:
            logits, labels = self.masked_forward.logits(model, inputs), labels[predicted]
        count = predicted.sum().clamp(min=1)
        self.note("masked_accuracy", (logits.argmax(dim=-1) == labels).sum() / count)
        return cross_entropy(logits, labels, reduction="sum") / count

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "eval_loss" in logs:
            logs["eval_perplexity"] = with_perplexity({"loss": logs["eval_loss"]})["perplexity"]
        if "learning_rate" in logs and self.uses_ranger:
            logs["learning_rate"] = self.optimizer.optimizer.current_lr
        super().log(logs, start_time)


def _with_parts(rows: Any) -> Any:
    """Numbers the rows that have one index, so that each gets masks of its own. The indexes are in order."""
    indexes = rows.data.column("index").to_numpy()
    parts = np.arange(len(indexes)) - indexes.searchsorted(indexes)
    return rows.add_column("part", parts) if parts.any() else rows


def _trainer_options(setup: TrainingSetup[MLMRecipe]) -> dict[str, Any]:
    # Some masked LMs carry heads that their forward never calls, as ESM does for contacts.
    spare = not isinstance(setup.model, EncoderForMaskedLM)
    return trainer_options(setup, TrainingArguments, ddp_find_unused_parameters=spare)


def _ranger_trainer_options(setup: TrainingSetup[MLMRecipe]) -> dict[str, Any]:
    """Ranger21 schedules its own rate, so the Trainer's stays constant."""
    # Imported here, since the package loads matplotlib.
    from .ranger import ResumableRanger21, ranger_options

    recipe = setup.recipe.model_copy(deep=True)
    train = recipe.train
    train.weight_decay = train.optim_args.get("weight_decay", train.weight_decay)
    train.optim, train.optim_args, train.lr_scheduler_type, train.warmup_steps = None, {}, "constant", 0
    options = _trainer_options(replace(setup, recipe=recipe))
    optimizer = ResumableRanger21, ranger_options(setup.recipe, options["args"].max_steps)
    return options | {"optimizer_cls_and_kwargs": optimizer}
