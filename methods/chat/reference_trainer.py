"""What the trainers of DPO and KTO share: TRL's loss reads the reference's log-probabilities from a table."""

from typing import Any

from torch import nn
from transformers import set_seed

from ...errors import UserError
from ...models.dropout import turn_off_own_dropout
from ...models.sharing.forward import IGNORED, share_prefixes
from ...training.arguments import trainer_options
from ...training.setup import TrainingSetup
from ...training.trainer import StepTrainer
from .reference import Table

# Given here, they are also refused in train.extra: each assumes a reference that TRL computes itself.
_OUR_REFERENCE = {"precompute_ref_log_probs": False, "precompute_ref_batch_size": None, "sync_ref_model": False}


class ReferenceTrainer(StepTrainer):
    """No reference model is in memory during training. `arguments` go to TRL's `config_class`."""

    def __init__(self, setup: TrainingSetup[Any], config_class: Any, **arguments: Any) -> None:
        arguments |= _OUR_REFERENCE
        options = trainer_options(setup, config_class, max_length=None, disable_dropout=False, **arguments)
        optimizer = options.pop("optimizer_cls_and_kwargs")  # TRL does not pass this on to the Trainer
        try:
            super().__init__(setup, ref_model=_NoReference(setup.model.config), **options)
        except ValueError as error:
            raise UserError(f"TRL's {setup.recipe.method.upper()}Trainer refuses the recipe: {error}") from error
        self.optimizer_cls_and_kwargs = optimizer
        self.ref_model, self.precompute_ref_logps = None, True
        turn_off_own_dropout(self.model)
        self.prepare_head()
        with self.accelerator.autocast():
            self.sharing = share_prefixes(self.model, setup.recipe.compute.share_prefixes)
        self.reference = self.reference_pass()
        # Loading a reference draws random numbers, and a run that finds it cached must come out the same.
        set_seed(self.args.seed)

    def prepare_head(self) -> None:
        """For a trainer whose output head lacks a field that the reference pass reads."""

    def reference_pass(self) -> Table:
        raise NotImplementedError

    def labelled_rows(self, inputs: dict[str, Any]) -> dict[str, Any]:
        labels = inputs["input_ids"].masked_fill(inputs["completion_mask"] == 0, IGNORED)
        return {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"], "labels": labels}

    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        """The rows are tokens already."""
        return dataset


class _NoReference(nn.Module):
    """Without a reference model, TRL would load one or add a second adapter, which would be saved too."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
