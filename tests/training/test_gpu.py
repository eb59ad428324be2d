"""The CUDA paths, against float32 on one device. They need no Prefect, and are skipped without a GPU."""

import csv
import os

import pytest
import torch

from support.steps import prepare, relative_error
from tuneyard.doctor.checks import CHECKS
from tuneyard.doctor.supervision import supervise
from tuneyard.models.gpus import visible_gpus

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# Plain SGD without clipping, since Adam would hide a wrongly scaled gradient.
SETTINGS = ("train.max_steps=4", "train.optim=sgd", "train.max_grad_norm=0", "train.learning_rate=0.1")
PLAIN = ("name=plain", "model.dtype=float32", "compute.share_prefixes=false", "compute.processes=1")


def column(prepared, name):
    with prepared.run.metrics.open() as file:
        return [float(row[name]) for row in csv.DictReader(file)]


@pytest.mark.parametrize("way", ["lora.enabled=true", "lora.enabled=false", "lora.modules_to_save=[lm_head]"])
def test_sharing_in_16_bits_follows_the_padded_batch_in_float32(sft_recipe, way):
    plain = prepare(sft_recipe(*SETTINGS, way, *PLAIN))
    shared = prepare(sft_recipe(*SETTINGS, way, "compute.share_prefixes=true", "compute.processes=1"))
    plain.train_in_subprocess()
    assert "16" in shared.train_in_subprocess().precision
    for name in ("loss", "grad_norm"):
        assert column(shared, name) == pytest.approx(column(plain, name), rel=0.05)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_gpus_end_at_the_weights_of_one(sft_recipe, strategy, lora):
    settings = (*SETTINGS, f"lora.enabled={lora}", "train.batch_size=7", "model.dtype=float32")
    one = prepare(sft_recipe(*settings, *PLAIN))
    two = prepare(sft_recipe(*settings, "compute.processes=2", f"compute.strategy={strategy}"))
    one.train_in_subprocess()
    assert two.train_in_subprocess().hardware.startswith("2 ×")
    assert column(two, "grad_norm") == pytest.approx(column(one, "grad_norm"), rel=1e-4)
    assert relative_error(two.weights(), one.weights()) < 1e-4


def test_no_check_of_the_doctor_fails(tmp_path):
    checks = [check for check in CHECKS if not check.name.startswith("race")]
    outcomes = supervise(checks, tmp_path, list(visible_gpus(os.environ)), seconds=1800)
    assert [outcome for outcome in outcomes if outcome.finding.status == "failed"] == []
