"""TRL's KTOTrainer on whole steps, with one baseline for a step however it is cut.

Every private name of KTOTrainer that we rely on is used here or in chat/reference_trainer.py.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import gather_object
from trl import KTOConfig, KTOTrainer
from trl.trainer.utils import add_fused_lm_head

from ...data.chat.tokens import TokenSequence, length_limit
from ...evaluation.heartbeat import beat
from ...evaluation.likelihood import likelihoods
from ...models.adapters import without_adapter
from ...models.lockstep import lockstep
from ...models.micro_batches import BatchItem, pad_sequences
from ...models.sharing.forward import IGNORED
from ...patches import without_gathering
from ...recipes import KTORecipe
from ...training.order import StepRows
from ...training.setup import TrainingSetup
from ..chat.encoding import sequences_of
from ..chat.reference import Table, reference_table, starting_reference
from ..chat.reference_trainer import ReferenceTrainer
from .balance import Votes, loss_weights
from .mismatches import Mismatches, mismatched


class _Answer(NamedTuple):
    sequence: TokenSequence
    label: bool
    reference: float  # the reference's log-probability
    baseline: float  # of its step
    rarity: float  # the step's rows for each with this label


class SharedKTOTrainer(ReferenceTrainer, KTOTrainer):
    steps_need_the_model = True

    def __init__(self, setup: TrainingSetup[KTORecipe]) -> None:
        settings = setup.recipe.kto
        up, down = loss_weights(settings, Votes.of(setup.train_rows))
        super().__init__(
            setup, KTOConfig, loss_type="kto", beta=settings.beta, desirable_weight=up, undesirable_weight=down
        )

    def prepare_head(self) -> None:
        add_fused_lm_head(without_adapter(self.model), outputs=("log_probs", "entropy", "mean_logits", "is_top1"))

    def reference_pass(self) -> Table:
        setup = self.setup
        max_length = length_limit(setup.processor, setup.recipe.data.max_length)
        self.mismatches = Mismatches(setup, self.args.max_steps, max_length)
        sources = (setup.start.base, setup.start.adapter)
        return reference_table(self, self.mismatches.pairs(), sources, starting_reference(self))

    @staticmethod
    def items_of(record: dict[str, Any]) -> list[BatchItem]:
        return [BatchItem([np.array(record["ids"][0], dtype=np.int64)], 1, record)]

    def step_items(self, rows: StepRows, epoch: int | None) -> list[BatchItem]:
        reference = self.reference[self.mismatches.places(rows)]  # (rows, 2): the row's own answer, and its partner's
        baseline = float(np.mean(self._mismatched_log_probabilities(rows) - reference[:, 1]))
        labels, items = [record["label"] for record in rows], []
        rarity = {label: len(rows) / labels.count(label) for label in set(labels)}
        for record, label, own in zip(rows, labels, reference[:, 0].tolist(), strict=True):
            answer = _Answer(sequences_of(record)[0], label, own, baseline, rarity[label])
            items.append(BatchItem(self.items_of(record)[0].sequences, 1, answer))
        return items

    def collate(self, items: list[BatchItem]) -> dict[str, Any]:
        sequences, *columns = zip(*(item.payload for item in items), strict=True)
        batch = pad_sequences(sequences, self.processing_class.pad_token_id)
        batch["completion_mask"] = (batch.pop("labels") != IGNORED).long()
        label, reference, baseline, rarity = map(torch.tensor, columns)
        # TRL's baseline is the mean of the policy's mismatched log-probabilities, less these. See _compute_kl_logps.
        return batch | {"label": label, "ref_logps": reference, "ref_KL_logps": -baseline[:1], "rarity": rarity}

    def micro_batch_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        inputs, outputs = dict(inputs), []
        rarity, label = inputs.pop("rarity"), inputs["label"]

        def forward(**arguments: Any) -> Any:
            outputs.append(model(**arguments))
            return outputs[0]

        with without_gathering(self):
            loss = KTOTrainer.compute_loss(self, forward, inputs)
        # TRL's metrics are means over a micro-batch's rows with one label, of which there may be none.
        for metrics in self._metrics.values():
            metrics.clear()
        rewards = self.beta * (outputs[0].log_probs.detach().sum(dim=1) - inputs["ref_logps"])
        chosen, rejected = ((rewards * rarity * side).mean() for side in (label, ~label))
        self.note("kl", -inputs["ref_KL_logps"][0].clamp(max=0))
        self.note("rewards/chosen", chosen)
        self.note("rewards/rejected", rejected)
        self.note("rewards/margins", chosen - rejected)
        # TRL's mean leaves out the rows whose loss is NaN, and training would go on with NaN weights.
        return loss + 0 * rewards.sum()

    def _compute_kl_logps(self, model: Any, batch: dict[str, Any]) -> torch.Tensor:
        """TRL would run the micro-batch's mismatched answers here. The step's are in `ref_KL_logps` already."""
        return torch.zeros_like(batch["ref_KL_logps"])

    def _mismatched_log_probabilities(self, rows: StepRows) -> np.ndarray:
        """The policy's, in the order of the rows. Each rank computes a share, and every rank gets them all."""
        assert self.sharing
        mine = range(self.args.process_index, len(rows), self.args.world_size)
        sequences = [mismatched(rows[place], rows[place - 1], self.mismatches.max_length) for place in mine]
        # Without dropout, as the reference ran. The Trainer turns it on again for each micro-batch.
        model, budget = self.model.eval(), self.setup.memory.micro_batch_tokens
        with lockstep(model), self.accelerator.autocast():
            found = likelihoods(model, self.sharing, sequences, budget, lambda done, total: beat())
        by_place = dict(gather_object([(place, one.log_probability) for place, one in zip(mine, found, strict=True)]))
        return np.array([by_place[place] for place in range(len(rows))])
