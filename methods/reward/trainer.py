"""TRL's RewardTrainer on whole steps, with each prompt computed once.

Every private name of RewardTrainer that we rely on is used here.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from trl import RewardConfig, RewardTrainer

from ...errors import UserError
from ...models.dropout import turn_off_own_dropout
from ...models.micro_batches import BatchItem
from ...models.sharing.scores import rows_to_score, scores_of, share_prefixes_of_scores
from ...recipes import RewardRecipe
from ...training.arguments import trainer_options
from ...training.setup import TrainingSetup
from ...training.trainer import StepTrainer

# A step's values are means over its micro-batches, so these would depend on how it is cut.
_NOT_LOGGED = ("min_reward", "max_reward")


class SharedRewardTrainer(StepTrainer, RewardTrainer):
    def __init__(self, setup: TrainingSetup[RewardRecipe]) -> None:
        options = trainer_options(setup, RewardConfig, max_length=None, disable_dropout=False, chat_template_path=None)
        try:
            super().__init__(setup, **options)
        except ValueError as error:
            raise UserError(f"TRL's RewardTrainer refuses the recipe: {error}") from error
        turn_off_own_dropout(self.model)
        with self.accelerator.autocast():
            self.sharing = share_prefixes_of_scores(self.model, setup.recipe.compute.share_prefixes)

    @staticmethod
    def items_of(record: dict[str, Any]) -> list[BatchItem]:
        return [BatchItem([np.array(ids, dtype=np.int64) for ids in record["ids"]], 1, None)]

    def collate(self, items: list[BatchItem]) -> dict[str, Any]:
        """All chosen rows, then all rejected rows."""
        rows = [item.sequences[side].tolist() for side in (0, 1) for item in items]
        return rows_to_score(rows, self.processing_class.pad_token_id)

    def micro_batch_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        loss = super().micro_batch_loss(lambda **batch: SimpleNamespace(logits=scores_of(model, batch)), inputs)
        for logged in self._metrics.values():
            for name in _NOT_LOGGED:
                logged.pop(name, None)
        return loss

    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        """The rows are tokens already."""
        return dataset
