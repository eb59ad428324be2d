"""TRL's DPOTrainer on whole steps, with each prompt computed once and no reference model in memory.

Every private name of DPOTrainer that we rely on is used here or in chat/reference_trainer.py.
"""

from typing import Any

import numpy as np
import torch
from trl import DPOConfig, DPOTrainer

from ...models.micro_batches import BatchItem, pad_sequences
from ...models.sharing.forward import IGNORED
from ...recipes.dpo import DPORecipe, DPOSettings
from ...training.notes import Unread
from ...training.setup import TrainingSetup
from ..chat.encoding import sequences_of
from ..chat.reference import Table
from ..chat.reference_trainer import ReferenceTrainer
from .reference import pairs_table


class SharedDPOTrainer(ReferenceTrainer, DPOTrainer):
    def __init__(self, setup: TrainingSetup[DPORecipe]) -> None:
        # ld_alpha assumes a reference that TRL computes itself. Given here, it is refused in train.extra.
        super().__init__(setup, DPOConfig, ld_alpha=None, **_loss_arguments(setup.recipe.dpo))

    def reference_pass(self) -> Table:
        return pairs_table(self)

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

    def micro_batch_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        def forward(**arguments: Any) -> Any:
            output = model(**arguments)
            output.mean_logits = Unread(output.mean_logits)  # which only a metric reads
            return output

        return super().micro_batch_loss(forward, inputs)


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
