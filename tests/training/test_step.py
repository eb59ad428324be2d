import threading

import pytest
import torch
import trl.trainer.utils
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from trl import DPOTrainer, SFTTrainer

from support.steps import prepare, relative_error
from support.tiny import colour_rows
from tuneyard.errors import Interrupted, UserError
from tuneyard.methods.sft.trainer import SharedSFTTrainer
from tuneyard.training.trainer import StepTrainer

NO_SPLITS = ("data.test_fraction=0", "data.validation_fraction=0")
PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "No."} for row in colour_rows(8)]
ROWS = {"sft": colour_rows(8), "dpo": PAIRS}


class ShapeReads(TorchDispatchMode):
    """Lists the operations that would make the host wait for a GPU."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_dispatch__(self, operation, types, args=(), options=None):
        name = operation.overloadpacket.__name__
        by_mask = name in ("index", "index_put", "index_put_") and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if by_mask or name in ("_local_scalar_dense", "nonzero", "masked_select", "equal") or "unique" in name:
            self.waits.append(name)
        return operation(*args, **options or {})


class ValueReads(TorchFunctionMode):
    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, function, types, args=(), options=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy):
            self.waits.append(function.__name__)
        return function(*args, **options or {})


def make_trainer(sft_recipe, method, *settings):
    trainer = prepare(sft_recipe(f"method={method}", *NO_SPLITS, *settings, rows=ROWS[method])).trainer()
    trainer.current_gradient_accumulation_steps = 1
    return trainer


@pytest.mark.parametrize("method", ROWS)
def test_the_host_waits_for_the_device_once_a_step_and_asks_no_other_rank(sft_recipe, monkeypatch, method):
    # As on a GPU: TRL's own head, which would look for the labels on the device.
    monkeypatch.setattr(trl.trainer.utils, "_use_triton", lambda device: True)
    trainer = make_trainer(sft_recipe, method, "lora.enabled=false", "compute.micro_batch_tokens=90")
    for name in ("gather", "gather_for_metrics"):
        monkeypatch.setattr(trainer.accelerator, name, lambda values: pytest.fail("a metric was gathered"))
    batches, waits = list(trainer.micro_batches(list(trainer.train_dataset))), []
    with ShapeReads(waits), ValueReads(waits):
        trainer.training_step(trainer.model, iter(batches))
    assert len(batches) > 1
    assert waits == ["tolist"]


@pytest.mark.parametrize(("method", "stock"), [("sft", SFTTrainer), ("dpo", DPOTrainer)])
def test_the_logged_metrics_are_trls_own(sft_recipe, method, stock):
    trainer = make_trainer(sft_recipe, method, "lora.enabled=false")
    optimizer, rows = torch.optim.Adam(trainer.model.parameters(), lr=0.01), list(trainer.train_dataset)
    for _ in range(2):
        trainer.training_step(trainer.model, rows)
        optimizer.step()
    trainer.log({"loss": 0.0})

    trainer.training_step(trainer.model, rows)
    trainer.log({"loss": 0.0})
    stock.compute_loss(trainer, trainer.model, trainer.collate([one for row in rows for one in trainer.items_of(row)]))
    expected = {name: values[-1] for name, values in trainer._metrics["train"].items() if name != "num_tokens"}
    assert expected["mean_token_accuracy"] > 0
    assert {name: trainer.state.log_history[-1][name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.fixture
def collating_ahead(monkeypatch):
    """Call it to have trainers collate as they do beside a GPU."""
    return lambda: monkeypatch.setattr(StepTrainer, "collates_ahead", property(lambda trainer: True))


def test_collating_ahead_in_a_thread_changes_no_bit_even_over_a_resume(sft_recipe, collating_ahead, monkeypatch):
    settings = ("train.num_train_epochs=2", "lora.dropout=0.1", "compute.micro_batch_tokens=90", "train.eval_steps=2")
    plain, ahead = (prepare(sft_recipe(*settings, f"name={name}", rows=colour_rows(40))) for name in "ab")
    plain.train()

    threads, collate = set(), SharedSFTTrainer.collate
    monkeypatch.setattr(SharedSFTTrainer, "collate", lambda *args: threads.add(threading.get_ident()) or collate(*args))
    collating_ahead()
    with pytest.raises(Interrupted):
        ahead.train(stop_after=2)
    ahead.train()
    assert threads and threading.get_ident() not in threads
    assert relative_error(ahead.weights(), plain.weights()) == 0


def test_the_next_step_is_collated_meanwhile_and_its_error_waits_for_its_turn(sft_recipe, collating_ahead):
    collating_ahead()
    trainer = make_trainer(sft_recipe, "sft", "train.batch_size=4")
    asked, second_asked, collate = [], threading.Event(), trainer.collate

    def failing_second(items):
        asked.append(items)
        if len(asked) == 2:
            second_asked.set()
            raise UserError("An image vanished.")
        return collate(items)

    trainer.collate = failing_second
    steps = iter(trainer.get_train_dataloader())
    assert trainer.training_step(trainer.model, next(steps)) > 0
    assert second_asked.wait(30)
    with pytest.raises(UserError, match="vanished"):
        trainer.training_step(trainer.model, next(steps))
