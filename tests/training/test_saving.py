"""When checkpoints are taken, what a resume reads, and what is released."""

import json
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from support.steps import prepare, relative_error, weights_in
from tuneyard.errors import Interrupted
from tuneyard.store.checkpoints import all_checkpoints
from tuneyard.training import schedule


def saved_steps(recipe, step_seconds, save_seconds, monkeypatch, best=()):
    """The steps that a run of 1,000 saves, on a made-up clock. Those in `best` lower the validation loss."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: clock.now))
    trainer = SimpleNamespace(
        setup=SimpleNamespace(recipe=recipe, progress=lambda progress: None),
        accelerator=SimpleNamespace(reduce=lambda values, how: values),
        cost=SimpleNamespace(train_seconds=0.0),
        eval_dataset=[None],
        seconds_to_save=0.0,
        is_saving=lambda: False,
    )
    callback, saved = schedule.Schedule(trainer, lambda: False, foreign=False), []
    state = SimpleNamespace(max_steps=1000, log_history=[], is_world_process_zero=True)
    for step in range(1, 1001):
        state.global_step, clock.now = step, clock.now + step_seconds
        event = SimpleNamespace(device="cpu"), state, (control := SimpleNamespace())
        callback.on_step_end(*event)
        if control.should_evaluate:
            state.log_history.append({"step": step, "eval_loss": -step if step in best else 0.0})
            callback.on_evaluate(*event)
        if control.should_save:
            clock.now, trainer.seconds_to_save = clock.now + save_seconds, save_seconds
            callback.on_save(*event)
            saved.append(step)
    return saved


def test_slow_saves_take_under_a_twentieth_of_the_time_and_the_best_step_is_among_them(sft_recipe, monkeypatch):
    saved = saved_steps(sft_recipe("train.eval_steps=10"), 60, 100, monkeypatch, best=[10, 500])
    assert {10, 500, 1000} <= set(saved)
    assert 0.03 < 100 * len(saved) / (60 * 1000 + 100 * len(saved)) < 0.05


def test_quick_saves_come_every_five_minutes_and_those_that_were_asked_for_always(sft_recipe, monkeypatch):
    assert saved_steps(sft_recipe(), 70, 1, monkeypatch) == list(range(5, 1001, 5))
    assert set(range(7, 1001, 7)) <= set(saved_steps(sft_recipe("train.save_steps=7"), 60, 100, monkeypatch))


def test_a_full_model_is_released_in_the_16_bits_that_it_computed_in(sft_recipe):
    prepared = prepare(sft_recipe("lora.enabled=false", "model.dtype=bfloat16", "train.max_steps=1"))
    prepared.train()
    trained, released = weights_in(all_checkpoints(prepared.run.checkpoints)[-1]), prepared.weights()
    assert {values.dtype for values in trained.values()} == {torch.float32}
    torch.testing.assert_close(released, {name: values.bfloat16() for name, values in trained.items()}, rtol=0, atol=0)
    config = json.loads((prepared.run.model / "config.json").read_text())
    assert config["dtype"] == config["torch_dtype"] == "bfloat16"


def test_a_resumed_adapter_is_not_read_onto_the_first_gpu(sft_recipe, monkeypatch):
    prepared, load, read_onto = prepare(sft_recipe("train.max_steps=2")), PeftModel.load_adapter, []
    with pytest.raises(Interrupted):
        prepared.train(stop_after=1)

    def load_adapter(*arguments, **options):
        read_onto.append(options.get("torch_device"))
        return load(*arguments, **options)

    monkeypatch.setattr(PeftModel, "load_adapter", load_adapter)
    prepared.train()
    assert read_onto == ["cpu"]


def test_a_quantised_run_that_began_with_8_bit_adamw_goes_on_with_it(sft_recipe):
    settings = ("model.quantization=4bit", "train.max_steps=2", "train.save_steps=1")
    earlier = prepare(sft_recipe(*settings, "train.optim=paged_adamw_8bit"))
    earlier.train()
    first = all_checkpoints(earlier.run.checkpoints)[0]
    resumed = prepare(sft_recipe(*settings, f"train.resume_from_checkpoint={first}"))
    resumed.train()
    assert relative_error(resumed.weights(), earlier.weights()) == 0
    assert relative_error(load_file(first / "adapter_model.safetensors"), earlier.weights()) > 0
