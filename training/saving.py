"""What every trainer changes in how transformers' Trainer saves: a checkpoint is checked, and appears whole."""

from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import Trainer

from ..errors import TuneyardError
from ..models.adapters import name_the_base
from ..store.checkpoints import TrainingCost, checkpoint_folder, prune, staging_folder
from ..store.files import file_sizes, move_into_place, remove_folder
from ..store.portable import make_portable
from .setup import TrainingSetup


class SavingTrainer(Trainer):
    setup: TrainingSetup[Any]
    cost: TrainingCost

    def _over_ranks(self, sums: dict[str, float]) -> dict[str, float]:
        parts = gather_object([sums])
        return {name: sum(part.get(name, 0.0) for part in parts) for part in parts for name in part}

    def _diverged(self, what: str, step: int) -> TuneyardError:
        return TuneyardError(
            f"The {what} became NaN or infinite at step {step}, so training stopped and nothing is published. "
            "Lower train.learning_rate; in float16, try model.dtype: bfloat16 or float32."
        )

    def _get_output_dir(self, trial: Any) -> str:
        """The Trainer writes a checkpoint in place, so it is pointed at a folder that a resume never reads."""
        return str(staging_folder(self.setup.run.checkpoints))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step, checkpoints = self.state.global_step, self.setup.run.checkpoints
        finite = all(_local(weights).isfinite().all() for weights in self.model.parameters() if weights.requires_grad)
        if not all(gather_object([finite])):
            raise self._diverged("weights", step)
        super()._save_checkpoint(model, trial)
        counts = self._over_ranks({"tokens": self.cost.tokens, "computed_tokens": self.cost.computed_tokens})
        if self.args.should_save:
            staged = checkpoint_folder(Path(self._get_output_dir(trial)), step)
            unwrapped = self.accelerator.unwrap_model(self.model)
            # PEFT saves no generation settings, and they hold the stop tokens.
            if getattr(unwrapped, "generation_config", None):
                unwrapped.generation_config.to_json_file(staged / "generation_config.json")
            name_the_base(staged, self.setup.start.base)
            make_portable(staged)
            self.cost.model_copy(update=counts | {"files": file_sizes(staged)}).save_in(staged)
            move_into_place(staged, checkpoint_folder(checkpoints, step))
            remove_folder(staged.parent)
            prune(checkpoints, self.setup.recipe.train.save_total_limit, self.state.log_history)
        self.accelerator.wait_for_everyone()


def _local(weights: Any) -> torch.Tensor:
    return weights.to_local() if hasattr(weights, "to_local") else weights
