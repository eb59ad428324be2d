"""Each of the doctor's checks passes on a sound host, and fails when its subject is broken."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator
from transformers import LlamaForCausalLM, Trainer

from support.benchmarks import benchmark
from tuneyard.doctor import decoding, device, equality, host, race, stock
from tuneyard.doctor.random_models import SHAPES, shape_for
from tuneyard.methods.loading import starting_model


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("doctor")


@pytest.fixture
def nvidia_smi(monkeypatch, tmp_path):
    def install(gpus, answer):
        listing = "".join(f"GPU {index}: H100 (UUID: GPU-{index})\\n" for index in range(gpus))
        (tmp_path / "nvidia-smi").write_text(
            f"#!/bin/sh\n[ $1 = --list-gpus ] && printf '{listing}' || printf '{answer}'"
        )
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    for name in ("CUDA_VISIBLE_DEVICES", "ACCELERATE_USE_CPU"):
        monkeypatch.delenv(name, raising=False)
    return install


@pytest.mark.parametrize("name", ["long-prompt", "all-weights", "dpo", "qlora"])
def test_our_trainers_end_where_plain_training_does(scratch, name):
    finding = equality.against_plain_training(scratch, name)
    assert finding.status == "ok", finding.detail


def test_full_training_in_16_bits_is_not_judged_by_its_rounded_release(scratch):
    finding = equality.against_plain_training(scratch, "all-weights", "model.dtype=bfloat16")
    assert finding.status == "ok", finding.detail
    assert finding.figures["loss_error"] < finding.figures["loss_limit"] / 2


@pytest.mark.parametrize(
    ("dtype", "factor", "status"), [("float32", 1.005, "failed"), ("bfloat16", 1, "ok"), ("bfloat16", 1.2, "failed")]
)
def test_a_wrongly_scaled_gradient_is_told_from_rounding(scratch, monkeypatch, dtype, factor, status):
    backward = Accelerator.backward
    monkeypatch.setattr(Accelerator, "backward", lambda self, loss, **more: backward(self, loss * factor, **more))
    finding = equality.against_plain_training(scratch, "sharing", f"model.dtype={dtype}")
    assert finding.status == status, finding.detail


@pytest.mark.parametrize("lost", [None, "_load_rng_state"])
def test_a_resume_that_loses_state_is_beyond_even_a_gpus_limit(scratch, monkeypatch, lost):
    if lost:
        monkeypatch.setattr(Trainer, lost, lambda *arguments: None)
    finding = equality.resume(scratch)
    assert finding.status == ("failed" if lost else "ok")
    assert (finding.figures["error"] > 0.05) == bool(lost)


@pytest.mark.parametrize("with_adapter", [True, False])
def test_decoding_that_loses_the_adapter_is_told_from_rounding(scratch, monkeypatch, with_adapter):
    def load(recipe, start, processor):
        return starting_model(recipe, start if with_adapter else start.model_copy(update={"adapter": None}), processor)

    monkeypatch.setattr(decoding, "starting_model", load)
    finding = decoding.against_plain_decoding(scratch, "model.dtype=bfloat16")
    assert finding.status == ("ok" if with_adapter else "failed"), finding.detail


def test_the_driver_is_named_or_its_complaint_quoted(scratch, nvidia_smi):
    nvidia_smi(2, "580.65.06, NVIDIA H100\\n580.65.06, NVIDIA H100")
    assert host.driver(scratch).detail == "Version 580.65.06, for 2 × NVIDIA H100."
    nvidia_smi(2, "Failed to initialize NVML: Unknown Error")
    finding = host.driver(scratch)
    assert finding.status == "failed" and "initialize NVML" in finding.detail


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA works here")
def test_a_gpu_that_cuda_cannot_use_fails_with_the_fix(scratch, nvidia_smi):
    nvidia_smi(1, "535.1, NVIDIA H100")
    finding = device.cuda(scratch)
    assert finding.status == "failed" and "pytorch.org" in finding.fix


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_missing_or_broken_compiler_fails_only_beside_a_gpu(scratch, monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    for gpus, status in ((0, "skipped"), (1, "failed")):
        monkeypatch.setattr(device, "gpu_count", lambda gpus=gpus: gpus)
        finding = device.compiler(scratch)
        assert finding.status == status and compiler in finding.detail


def test_little_room_is_reported_with_what_to_change(scratch, monkeypatch, nvidia_smi, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(host, "SHARED_MEMORY", tmp_path)
    for gib, status in ((100, "ok"), (10, "warning"), (1 / 16, "failed")):
        monkeypatch.setattr(shutil, "disk_usage", lambda path, gib=gib: SimpleNamespace(free=gib * 2**30))
        finding = host.disk(scratch)
        assert (finding.status, "HF_HOME" in finding.fix) == (status, status != "ok")
    for gpus in (1, 2):
        nvidia_smi(gpus, "")
        assert ("--shm-size" in host.shared_memory(scratch).fix) == (gpus == 2)


def test_a_gpu_races_the_largest_model_that_suits_it():
    names = [shape_for(torch.device("cuda"), gib * 2**30).name for gib in (79, 39, 22, 14.5, 3.5)]
    assert names == ["8B", "8B", "3B", "1B", "tiny"]
    assert shape_for(torch.device("cpu"), 2**40).name == "tiny"
    with torch.device("meta"):
        billions = [LlamaForCausalLM(shape.config()).num_parameters() / 1e9 for shape in SHAPES[:3]]
    assert billions == pytest.approx([8.03, 3.21, 1.24], abs=0.005)
    assert [race.steps_for(race.WORKLOADS["shared"], SHAPES[0], rate) for rate in (8e14, 1e14)] == [12, 3]


def test_the_search_goes_past_sizes_that_do_not_fit_and_keeps_to_its_time(monkeypatch):
    def train(job, rows, batch_size, variant):
        size, recomputes = variant.get("per_device_train_batch_size", 1), variant["activation_checkpointing"]
        if size > 2 and not recomputes:
            raise torch.OutOfMemoryError
        return {"train_seconds": 1 + 0.1 / size + 0.3 * recomputes - 0.2 * variant.get("padding_free", False)}

    monkeypatch.setattr(stock, "train", train)
    job = {"rows": [{}] * 16, "search_rows": 16, "batch_size": 16, "device": "cuda", "method": "sft", "dtype": ""}
    found = stock.search(job)
    assert found["variant"] == {
        "activation_checkpointing": False,
        "per_device_train_batch_size": 2,
        "padding_free": True,
    }
    assert found["complete"] and found["tried"][-1][1]["activation_checkpointing"]
    hurried = stock.search(job, seconds=0)
    assert (len(hurried["tried"]), hurried["complete"]) == (1, False)


def test_a_flash_kernel_that_fails_its_probe_is_a_warning(monkeypatch):
    with benchmark("flash_on_cpu").flash_on_cpu():
        assert device.flash_kernel(torch.device("cpu"), torch.bfloat16).status == "ok"
    monkeypatch.setattr(device, "working_kinds", lambda *arguments: {"causal"})
    finding = device.flash_kernel(torch.device("cpu"), torch.bfloat16)
    assert (finding.status, finding.figures["failing"]) == ("warning", ["stems", "windows"])
