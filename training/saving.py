"""What every trainer changes in how transformers' Trainer saves: a checkpoint is checked, and appears whole."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers.trainer import SCHEDULER_NAME

from ..errors import Diverged
from ..models.adapters import name_doras_lengths, name_the_base
from ..models.sharding import local_part, reshard
from ..store.checkpoints import History, TrainingCost, checkpoint_folder, prune, staging_folder
from ..store.files import file_sizes, move_into_place, remove_folder
from ..store.portable import make_portable
from .resuming import ResumingTrainer
from .sharded_state import start_writing
from .tracking import write_metrics


class SavingTrainer(ResumingTrainer):
    cost: TrainingCost
    # Called in the main process with each checkpoint that has appeared, perhaps from another thread.
    on_checkpoint: Callable[[Path], None] | None = None
    # How long training stood still for the last checkpoint.
    seconds_to_save = 0.0
    _writing: Future[None] | None = None

    def is_saving(self) -> bool:
        """Raises the error of a checkpoint that could not be written."""
        if self._writing and self._writing.done():
            self.finish_saving()
        return self._writing is not None

    def finish_saving(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _over_ranks(self, sums: dict[str, float]) -> dict[str, float]:
        parts = gather_object([sums])
        return {name: sum(part.get(name, 0.0) for part in parts) for part in parts for name in part}

    def _diverged(self, what: str, step: int) -> Diverged:
        return Diverged(
            f"The {what} became NaN or infinite at step {step}, so training stopped and nothing is published. "
            "Lower train.learning_rate; in float16, try model.dtype: bfloat16 or float32."
        )

    def _get_output_dir(self, trial: Any) -> str:
        """The Trainer writes a checkpoint in place, so it is pointed at a folder that a resume never reads."""
        return str(staging_folder(self.setup.run.checkpoints))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        began, step = time.monotonic(), self.state.global_step
        self.finish_saving()
        reshard(self.model)
        trained = [local_part(weights) for weights in self.model.parameters() if weights.requires_grad]
        if not all(gather_object([bool(torch.stack([weights.isfinite().all() for weights in trained]).all())])):
            raise self._diverged("weights", step)
        super()._save_checkpoint(model, trial)
        counts = self._over_ranks({"tokens": self.cost.tokens, "computed_tokens": self.cost.computed_tokens})
        staged = checkpoint_folder(Path(self._get_output_dir(trial)), step)
        if self.args.should_save:
            unwrapped = self.accelerator.unwrap_model(self.model)
            # PEFT saves no generation settings, and they hold the stop tokens.
            if getattr(unwrapped, "generation_config", None):
                unwrapped.generation_config.to_json_file(staged / "generation_config.json")
            name_the_base(staged, self.setup.start.base)
            name_doras_lengths(staged)
            make_portable(staged)
            # Before the checkpoint appears: a sweep's trial that is killed here may never be resumed.
            write_metrics(self.setup.run.metrics, self.state.log_history)
        cost, history = self.cost.model_copy(update=counts), list(self.state.log_history)
        if self.trains_shards:
            wait = start_writing(staged, self.model, self.optimizer)
            background = ThreadPoolExecutor(1)
            self._writing = background.submit(self._publish, staged, cost, history, wait)
            background.shutdown(wait=False)
        else:
            self._publish(staged, cost, history, lambda: None)
            self.accelerator.wait_for_everyone()
        self.seconds_to_save = time.monotonic() - began

    def _publish(self, staged: Path, cost: TrainingCost, history: History, wait: Callable[[], None]) -> None:
        wait()
        if self.args.should_save:
            checkpoint = self.setup.run.checkpoints / staged.name
            cost.model_copy(update={"files": file_sizes(staged)}).save_in(staged)
            move_into_place(staged, checkpoint)
            remove_folder(staged.parent)
            prune(checkpoint.parent, self.setup.recipe.train.save_total_limit, history)
            if self.on_checkpoint:
                self.on_checkpoint(checkpoint)

    def save_model(self, output_dir: str, *arguments: Any, **options: Any) -> None:
        if self.args.should_save and self.trains_shards:
            self.processing_class.save_pretrained(output_dir)
            # A resume reads from it whether the weights have the names of the language model alone.
            self.model.config.save_pretrained(output_dir)
        elif self.args.should_save:
            super().save_model(output_dir, *arguments, **options)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self.trains_shards:
            super()._save_optimizer_and_scheduler(output_dir)
        elif self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))
