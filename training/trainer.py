"""What every trainer adds to transformers' Trainer: whole steps, cut into micro-batches.

Every private name of the Trainer and of TRL's trainers that training relies on is used here or in saving.py.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from transformers import PrinterCallback

from ..errors import UserError
from ..evaluation.heartbeat import beat
from ..models.cpu.layers import speed_up_layers
from ..models.micro_batches import BatchItem, cut, cut_packed, for_ranks, unshared_tokens
from ..models.sharing.forward import Sharing
from ..store.checkpoints import TrainingCost
from .order import StepLoader, StepRows
from .saving import SavingTrainer
from .setup import TrainingSetup

_VALIDATION_ROWS_AT_ONCE = 256


class StepTrainer(SavingTrainer):
    """Goes before a TRL trainer among a class's bases. A subclass says how rows become items and items a batch.

    `compute_loss` must give the mean over one micro-batch. It is weighted here by the micro-batch's share of the step,
    so the gradient is the same however a step is cut and on however many processes.
    """

    # Whether the last step's weights are saved too, as last_model/ beside model/.
    saves_last_model = False
    # Whether the model runs a micro-batch's rows end to end, without their padding.
    packs_rows = False

    def __init__(self, setup: TrainingSetup[Any], **options: Any) -> None:
        # TRL casts a quantised model's adapter to bfloat16, and PEFT leaves modules_to_save in the base's precision.
        trained = [(weights, weights.data.float()) for weights in setup.model.parameters() if weights.requires_grad]
        super().__init__(data_collator=self.collate, **options)
        for weights, values in trained:
            weights.data = values.to(weights.device)
        head = self.model.get_output_embeddings() if self.is_fsdp_enabled and setup.recipe.lora.enabled else None
        if head is not None and any(weights.requires_grad for weights in head.parameters()):
            # TRL reads the head's weights outside its forward, where FSDP would not sum their gradient over ranks.
            raise UserError("compute.strategy: FSDP cannot train the output head beside an adapter. Set it to ddp.")
        speed_up_layers(self.model)
        self.setup = setup
        self.sharing: Sharing | None = None
        self.cost = TrainingCost()
        self._share = 1.0
        self._noted: dict[str, float] = {}
        self._sums: dict[str, float] = {}
        self._steps_summed = 0
        self.remove_callback(PrinterCallback)

    @staticmethod
    def items_of(record: dict[str, Any]) -> list[BatchItem]:
        """Static, so that `tuneyard check` can tell a record's cost without a trainer."""
        raise NotImplementedError

    def batch_items(self, record: dict[str, Any], epoch: int | None) -> list[BatchItem]:
        """For a trainer whose items change from epoch to epoch. `epoch` is None in validation."""
        return self.items_of(record)

    def collate(self, items: list[BatchItem]) -> dict[str, Any]:
        raise NotImplementedError

    def note(self, name: str, value: float) -> None:
        """Log a mean over the current micro-batch beside the loss."""
        self._noted[name] = value

    def validation_metrics(self) -> dict[str, float]:
        """Further metrics for each validation. Every rank is asked."""
        return {}

    def get_train_dataloader(self) -> StepLoader:
        return StepLoader(self.train_dataset, self.setup.recipe)

    def get_resumed_dataloader(self, dataloader: StepLoader, num_batches: int) -> StepLoader:
        return replace(dataloader, skipped=num_batches)

    def create_optimizer(self, model: Any = None) -> Any:
        try:
            return super().create_optimizer(model)
        except (TypeError, ValueError) as error:
            raise UserError(f"train.optim: {error}. Check train.optim_args.") from error

    def training_step(self, model: Any, step: StepRows, num_items_in_batch: Any = None) -> torch.Tensor:
        epoch = self.state.global_step // len(self.get_train_dataloader())
        items = [item for record in step for item in self.batch_items(record, epoch)]
        total = sum(item.weight for item in items) or 1
        batches = self._my_batches(items)
        loss = torch.zeros((), device=self.args.device)
        for number, (batch, weight) in enumerate(batches, 1):
            # Ranks average their gradients, hence the factor.
            self._share = weight / total * self.args.world_size
            # FSDP would hold whole gradients on every rank while it does not synchronise.
            sync = number == len(batches) or self.is_fsdp_enabled
            with self._counting(batch, weight), nullcontext() if sync else self.accelerator.no_sync(model):
                loss += super().training_step(model, self.collate(batch), None)
            self._add_notes(self._sums, "train", weight / total)
            beat()
        self._share, self._steps_summed = 1.0, self._steps_summed + 1
        if not self.accelerator.reduce(loss.clone(), "sum").isfinite():
            raise self._diverged("loss", self.state.global_step + 1)
        return loss

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **options: Any) -> torch.Tensor:
        return self.micro_batch_loss(model, inputs) * self._share

    def micro_batch_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        return super().compute_loss(model, inputs)

    def evaluate(self, *args: Any, **options: Any) -> dict[str, float]:
        model, sums, total = self.model_wrapped, {"loss": 0.0}, 0.0
        model.eval()
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        for start in range(0, len(self.eval_dataset), _VALIDATION_ROWS_AT_ONCE):
            rows = range(start, min(start + _VALIDATION_ROWS_AT_ONCE, len(self.eval_dataset)))
            items = [item for record in self.eval_dataset.__getitems__(rows) for item in self.batch_items(record, None)]
            total += sum(item.weight for item in items)
            for batch, weight in self._my_batches(items):
                with torch.no_grad(), self.compute_loss_context_manager():
                    sums["loss"] += weight * float(self.compute_loss(model, self._prepare_inputs(self.collate(batch))))
                self._add_notes(sums, "eval", weight)
                beat()
        values = {name: value / (total or 1) for name, value in self._over_ranks(sums).items()}
        metrics = {f"eval_{name}": value for name, value in (values | self.validation_metrics()).items()}
        self.log(dict(metrics))
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._steps_summed:
            logs |= {name: value / self._steps_summed for name, value in self._over_ranks(self._sums).items()}
            self._sums, self._steps_summed = {}, 0
        super().log(logs, start_time)

    def floating_point_ops(self, inputs: Any) -> int:
        return 0

    def create_model_card(self, *args: Any, **options: Any) -> None:
        """TRL writes a card of its own at every save. Ours is written when the model is published."""

    def _my_batches(self, items: list[BatchItem]) -> list[tuple[list[BatchItem], float]]:
        """This rank's micro-batches and their weights."""
        shareable = self.sharing.covers if self.sharing else lambda length: False
        budget = self.setup.memory.micro_batch_tokens
        batches = cut_packed(items, budget) if self.packs_rows else cut(items, budget, shareable)
        batches = for_ranks(batches, self.args.world_size)
        # Ranks wait for each other on every pass, so one without rows runs the shortest item at weight 0.
        idle = [min(items, key=lambda item: item.length)]
        mine = batches[self.args.process_index :: self.args.world_size]
        return [(batch or idle, sum(item.weight for item in batch)) for batch in mine]

    @contextmanager
    def _counting(self, batch: list[BatchItem], weight: float) -> Iterator[None]:
        before = self.sharing.computed_tokens if self.sharing else 0
        yield
        if weight:
            self.cost.tokens += sum(len(sequence) for item in batch for sequence in item.sequences)
            unshared = unshared_tokens(batch, self.packs_rows)
            self.cost.computed_tokens += self.sharing.computed_tokens - before if self.sharing else unshared

    def _add_notes(self, sums: dict[str, float], mode: str, weight: float) -> None:
        """TRL would average its metrics over micro-batches of any size alike, so they are taken from it here."""
        theirs = getattr(self, "_metrics", {}).get(mode, {})
        noted = self._noted | {name: values[-1] for name, values in theirs.items() if name != "num_tokens"}
        for name, value in noted.items():
            sums[name] = sums.get(name, 0.0) + (weight * value if weight else 0.0)
        theirs.clear()
        self._noted = {}
