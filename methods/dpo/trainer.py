"""TRL's DPOTrainer on whole steps, with each prompt computed once and no reference model in memory.

Every private name of DPOTrainer that we rely on is used here.
"""

from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import set_seed
from trl import DPOConfig, DPOTrainer

from ...errors import UserError
from ...models.micro_batches import BatchItem, pad_sequences
from ...models.sharing.forward import IGNORED, share_prefixes
from ...recipes.dpo import DPORecipe, DPOSettings
from ...training.arguments import trainer_options
from ...training.notes import Unread
from ...training.setup import TrainingSetup
from ...training.trainer import StepTrainer
from ..chat.encoding import sequences_of
from .reference import reference_table

# Given here, they are also refused in train.extra: each assumes a reference that TRL computes itself.
_OUR_REFERENCE = {
    "precompute_ref_log_probs": False,
    "precompute_ref_batch_size": None,
    "sync_ref_model": False,
    "ld_alpha": None,
}


class SharedDPOTrainer(StepTrainer, DPOTrainer):
    def __init__(self, setup: TrainingSetup[DPORecipe]) -> None:
        arguments = _loss_arguments(setup.recipe.dpo) | _OUR_REFERENCE
        options = trainer_options(setup, DPOConfig, max_length=None, disable_dropout=False, **arguments)
        optimizer = options.pop("optimizer_cls_and_kwargs")  # DPOTrainer does not pass this on to the Trainer
        try:
            super().__init__(setup, ref_model=_NoReference(setup.model.config), **options)
        except ValueError as error:
            raise UserError(f"TRL's DPOTrainer refuses the recipe: {error}") from error
        self.optimizer_cls_and_kwargs = optimizer
        self.ref_model, self.precompute_ref_logps = None, True
        _turn_off_own_dropout(self.model)
        with self.accelerator.autocast():
            self.sharing = share_prefixes(self.model, setup.recipe.compute.share_prefixes)
        self.reference = reference_table(self)
        # Loading a reference draws random numbers, and a run that finds it cached must come out the same.
        set_seed(self.args.seed)

    @staticmethod
    def items_of(record: dict[str, Any]) -> list[BatchItem]:
        return [BatchItem([np.array(ids, dtype=np.int64) for ids in record["ids"]], 1, record)]

    def collate(self, items: list[BatchItem]) -> dict[str, Any]:
        """All chosen rows, then all rejected rows."""
        chosen, rejected = zip(*(sequences_of(item.payload) for item in items), strict=True)
        batch = pad_sequences(chosen + rejected, self.processing_class.pad_token_id)
        batch["completion_mask"] = (batch.pop("labels") != IGNORED).long()
        reference = torch.from_numpy(self.reference[[item.payload["index"] for item in items]])  # (pairs, 2)
        return batch | {"ref_chosen_logps": reference[:, 0], "ref_rejected_logps": reference[:, 1]}

    def labelled_rows(self, inputs: dict[str, Any]) -> dict[str, Any]:
        labels = inputs["input_ids"].masked_fill(inputs["completion_mask"] == 0, IGNORED)
        return {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"], "labels": labels}

    def micro_batch_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        def forward(**arguments: Any) -> Any:
            output = model(**arguments)
            output.mean_logits = Unread(output.mean_logits)  # which only a metric reads
            return output

        return super().micro_batch_loss(forward, inputs)

    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        """The rows are tokens already."""
        return dataset


class _NoReference(nn.Module):
    """Without a reference model, DPOTrainer would load one or add a second adapter, which would be saved too."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config


def _loss_arguments(settings: DPOSettings) -> dict[str, Any]:
    smoothing = settings.label_smoothing
    losses: dict[str, float] = {settings.loss_type: 1.0}
    if settings.loss_type == "sigmoid" and smoothing:
        # TRL's sigmoid loss L ignores the smoothing ε. This mixture is exactly (1 - ε) L(margin) + ε L(-margin).
        losses = {"sigmoid": 2 - 2 * smoothing, "robust": 2 * smoothing - 1}
    return {
        "beta": settings.beta,
        "label_smoothing": smoothing,
        "loss_type": list(losses),
        "loss_weights": list(losses.values()),
    }


def _turn_off_own_dropout(model: nn.Module) -> None:
    """Its noise would count as a difference from the reference. TRL's switch would silence `lora.dropout` too."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
