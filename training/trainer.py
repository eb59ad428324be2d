"""What every trainer adds to transformers' Trainer: whole steps, cut into micro-batches.

Every private name of the Trainer and of TRL's trainers that training relies on is used here or in saving.py.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from transformers import PrinterCallback

from ..errors import UserError
from ..evaluation.heartbeat import beat
from ..models.cpu.layers import speed_up_layers
from ..models.micro_batches import BatchItem, cut, cut_packed, unshared_tokens
from ..models.sharing.forward import LAYOUT, Sharing
from ..models.transfer import to_device
from ..patches import without_gathering
from ..store.checkpoints import TrainingCost
from .collation import CollatingLoader, MicroBatch, in_background
from .notes import Notes, Unread
from .order import StepLoader, StepRows
from .saving import SavingTrainer
from .setup import TrainingSetup

_VALIDATION_ROWS_AT_ONCE = 256


def validation_blocks(rows: int) -> list[range]:
    """The validation rows that go to `step_items` together."""
    return [range(rows)[first : first + _VALIDATION_ROWS_AT_ONCE] for first in range(0, rows, _VALIDATION_ROWS_AT_ONCE)]


class StepTrainer(SavingTrainer):
    """Goes before a TRL trainer among a class's bases. A subclass says how rows become items and items a batch.

    `compute_loss` must give the mean over one micro-batch. It is weighted here by the micro-batch's share of the step,
    so the gradient is the same however a step is cut and on however many processes.
    """

    # Whether the last step's weights are saved too, as last_model/ beside model/.
    saves_last_model = False
    # Whether the model runs a micro-batch's rows end to end, without their padding.
    packs_rows = False
    # Whether `step_items` needs the step's own weights or the other ranks. Nothing is then collated ahead.
    steps_need_the_model = False

    def __init__(self, setup: TrainingSetup[Any], **options: Any) -> None:
        # TRL casts a quantised model's adapter to bfloat16, and PEFT leaves modules_to_save in the base's precision.
        trained = [(weights, weights.data.float()) for weights in setup.model.parameters() if weights.requires_grad]
        super().__init__(data_collator=self.collate, **options)
        for weights, values in trained:
            weights.data = values.to(weights.device)
        speed_up_layers(self.model)
        self.setup = setup
        self.sharing: Sharing | None = None
        self.cost = TrainingCost()
        self._share = 1.0
        self._noted: dict[str, Any] = {}
        self._notes = Notes()
        self._steps_summed = 0
        self.remove_callback(PrinterCallback)

    @property
    def collates_ahead(self) -> bool:
        """On a CPU there is no device to keep busy, and a second thread would take cores from the first."""
        return self.args.device.type != "cpu" and not self.steps_need_the_model

    @staticmethod
    def items_of(record: dict[str, Any]) -> list[BatchItem]:
        """Static, so that `tuneyard check` can tell a record's cost without a trainer."""
        raise NotImplementedError

    def batch_items(self, record: dict[str, Any], epoch: int | None) -> list[BatchItem]:
        """For a trainer whose items change from epoch to epoch. `epoch` is None in validation."""
        return self.items_of(record)

    def step_items(self, rows: StepRows, epoch: int | None) -> list[BatchItem]:
        """Work on a whole step before it is cut, such as rollouts. In validation, `rows` are a block of rows.

        Every rank gets all the rows, and must return the same items: at least one.
        """
        return [item for record in rows for item in self.batch_items(record, epoch)]

    def collate(self, items: list[BatchItem]) -> dict[str, Any]:
        """It may run ahead, in another thread. So it uses neither the model, the device nor a global random state."""
        raise NotImplementedError

    def finish_batch(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The part of collation that needs the model. It runs just before the micro-batch does."""
        return inputs

    def labelled_rows(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The padded rows and labels of a collated batch, as a model with `sharing` will be given them."""
        return inputs

    def note(self, name: str, value: float | torch.Tensor) -> None:
        """Log a mean over the current micro-batch beside the loss. A tensor is read when the step ends."""
        self._noted[name] = value

    def note_step(self, metrics: dict[str, float]) -> None:
        """Log values of the whole training step beside the loss. Every rank gives the same."""
        self._notes.add(metrics, 1 / self.args.world_size)

    def validation_metrics(self) -> dict[str, float]:
        """Further metrics for each validation. Every rank is asked."""
        return {}

    def micro_batches(self, rows: StepRows, epoch: int | None = 0) -> Iterator[MicroBatch]:
        """All the host's work for this rank's part of a step."""
        items = self.step_items(rows, epoch)
        total, batches = sum(item.weight for item in items) or 1, self._my_batches(items)
        for number, (batch, weight) in enumerate(batches, 1):
            inputs = self.collate(batch)
            if self.sharing:
                inputs[LAYOUT] = self.sharing.lay_out(self.labelled_rows(inputs))
            yield MicroBatch(batch, inputs, weight, weight / total, is_last=number == len(batches))

    def get_train_dataloader(self) -> CollatingLoader:
        return CollatingLoader(StepLoader(self.train_dataset, self.setup.recipe), self._collated)

    def get_resumed_dataloader(self, dataloader: CollatingLoader, num_batches: int) -> CollatingLoader:
        return replace(dataloader, steps=replace(dataloader.steps, skipped=num_batches))

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any) -> tuple[list[Any], None]:
        """The Trainer would look into the step, to count its labels."""
        return [next(epoch_iterator)], None

    def create_optimizer(self, model: Any = None) -> Any:
        try:
            return super().create_optimizer(model)
        except (TypeError, ValueError) as error:
            raise UserError(f"train.optim: {error}. Check train.optim_args.") from error

    def training_step(
        self, model: Any, step: StepRows | Iterator[MicroBatch], num_items_in_batch: Any = None
    ) -> torch.Tensor:
        """Takes a step's micro-batches, or its rows. The host waits for the device once, at the end."""
        if isinstance(step, list):
            step = self.micro_batches(step, self.state.global_step // len(self.get_train_dataloader()))
        loss = torch.zeros((), device=self.args.device)
        for batch in step:
            # Ranks average their gradients, hence the factor.
            self._share = batch.share * self.args.world_size
            with self._counting(batch), nullcontext() if batch.is_last else self.accelerator.no_sync(model):
                loss += super().training_step(model, self.finish_batch(batch.inputs), None)
            self._notes.add(self._take_notes("train"), batch.share)
            beat()
        self._share, self._steps_summed = 1.0, self._steps_summed + 1
        (over_ranks,) = self._notes.read(self.accelerator.reduce(loss.clone(), "sum"))
        if not math.isfinite(over_ranks):
            raise self._diverged("loss", self.state.global_step + 1)
        return loss

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **options: Any) -> torch.Tensor:
        return self.micro_batch_loss(model, inputs) * self._share

    def micro_batch_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        # TRL's metrics stay on the device. They are summed over the ranks when they are logged.
        with without_gathering(self, Unread) if hasattr(self, "_metrics") else nullcontext():
            return super().compute_loss(model, inputs)

    def evaluate(self, *args: Any, **options: Any) -> dict[str, float]:
        model, notes, total = self.model_wrapped, Notes(), 0.0
        model.eval()
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()
        blocks = validation_blocks(len(self.eval_dataset))
        for batch in self._collated(map(self.eval_dataset.__getitems__, blocks), None):
            with torch.no_grad(), self.compute_loss_context_manager():
                loss = self.compute_loss(model, self._prepare_inputs(self.finish_batch(batch.inputs)))
            notes.add({"loss": loss} | self._take_notes("eval"), batch.weight)
            total += batch.weight
            if batch.is_last:
                notes.read()
            beat()
        sums = self._over_ranks({"loss": 0.0, "weight": total} | notes.sums)
        total = sums.pop("weight") or 1
        values = {name: value / total for name, value in sums.items()}
        metrics = {f"eval_{name}": value for name, value in (values | self.validation_metrics()).items()}
        self.log(dict(metrics))
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._steps_summed:
            logs |= {name: value / self._steps_summed for name, value in self._over_ranks(self._notes.sums).items()}
            self._notes, self._steps_summed = Notes(), 0
        super().log(logs, start_time)

    def floating_point_ops(self, inputs: Any) -> int:
        return 0

    def create_model_card(self, *args: Any, **options: Any) -> None:
        """TRL writes a card of its own at every save. Ours is written when the model is published."""

    def _prepare_input(self, data: Any) -> Any:
        return to_device(data, self.args.device) if isinstance(data, torch.Tensor) else super()._prepare_input(data)

    def _collated(self, steps: Iterable[StepRows], epoch: int | None) -> Iterator[MicroBatch]:
        batches = (batch for rows in steps for batch in self.micro_batches(rows, epoch))
        return in_background(batches) if self.collates_ahead else batches

    def _my_batches(self, items: list[BatchItem]) -> list[tuple[list[BatchItem], float]]:
        """This rank's micro-batches and their weights."""
        shareable = self.sharing.covers if self.sharing else lambda length: False
        budget, ranks = self.setup.memory.micro_batch_tokens, self.args.world_size
        batches = cut_packed(items, budget, ranks) if self.packs_rows else cut(items, budget, shareable, ranks)
        # Ranks wait for each other on every pass, so one without rows runs the shortest item at weight 0.
        idle = [min(items, key=lambda item: item.length)]
        mine = batches[self.args.process_index :: ranks]
        return [(batch or idle, sum(item.weight for item in batch)) for batch in mine]

    @contextmanager
    def _counting(self, batch: MicroBatch) -> Iterator[None]:
        before = self.sharing.computed_tokens if self.sharing else 0
        yield
        if batch.weight:
            self.cost.tokens += sum(len(sequence) for item in batch.items for sequence in item.sequences)
            unshared = unshared_tokens(batch.items, self.packs_rows)
            self.cost.computed_tokens += self.sharing.computed_tokens - before if self.sharing else unshared

    def _take_notes(self, mode: str) -> dict[str, Any]:
        """TRL would average its metrics over micro-batches of any size alike, so they are taken from it here."""
        theirs = getattr(self, "_metrics", {}).get(mode, {})
        noted = self._noted | {name: values[-1] for name, values in theirs.items() if name != "num_tokens"}
        theirs.clear()
        self._noted = {}
        return noted
