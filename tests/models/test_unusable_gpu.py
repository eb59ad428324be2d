"""A GPU that the driver lists and CUDA cannot use, on a stand-in for nvidia-smi."""

import pytest
import torch

from support.steps import prepare
from tuneyard.errors import UserError
from tuneyard.models import devices, gpus

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA works here")


@pytest.fixture(autouse=True)
def driver_says(monkeypatch, tmp_path):
    def say(text):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{text}'")
        (tmp_path / "nvidia-smi").chmod(0o755)

    say("GPU 0: NVIDIA H100 (UUID: GPU-a)")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(gpus, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(devices, "_warn_of_an_unused_gpu", devices.cache(devices._warn_of_an_unused_gpu.__wrapped__))
    for name in ("CUDA_VISIBLE_DEVICES", "ACCELERATE_USE_CPU"):
        monkeypatch.delenv(name, raising=False)
    return say


def test_training_stops_with_the_fix_and_takes_no_step_on_the_cpu(sft_recipe):
    prepared = prepare(sft_recipe("train.max_steps=1"))
    with pytest.raises(UserError, match=r'does not start.*driver to 580.*CUDA_VISIBLE_DEVICES=""'):
        prepared.train()
    assert not prepared.run.model.exists()


def test_a_build_without_cuda_is_named(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(UserError, match="built without CUDA"):
        devices.join_processes()


def test_a_broken_driver_counts_only_where_the_gpus_device_file_is_ours(driver_says, tmp_path):
    driver_says("Failed to initialize NVML: Driver/library version mismatch")
    assert devices.join_processes().device.type == "cpu"
    (tmp_path / "nvidia0").touch()
    with pytest.raises(UserError, match="has a GPU"):
        devices.join_processes()


@pytest.mark.parametrize(
    "setting", [("CUDA_VISIBLE_DEVICES", ""), ("CUDA_VISIBLE_DEVICES", "-1"), ("ACCELERATE_USE_CPU", "true")]
)
def test_the_cpu_can_be_asked_for(monkeypatch, caplog, setting):
    monkeypatch.setenv(*setting)
    assert devices.join_processes().device.type == "cpu"
    assert "GPU" not in caplog.text


def test_a_command_that_trains_nothing_warns_once_and_goes_on(caplog):
    assert [devices.current_device().type for _ in range(2)] == ["cpu", "cpu"]
    assert caplog.text.count("GPU is not used") == 1
