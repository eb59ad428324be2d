"""Which GPUs, ports and processes a run gets, on a stand-in for the driver's listing."""

import threading

import pytest
import yaml
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import prepare_multi_gpu_env

from tuneyard.errors import UserError
from tuneyard.launch.commands import metrics_command, scoring_command, training_command
from tuneyard.models.sharding import shard_count


@pytest.fixture(autouse=True)
def three_gpus(monkeypatch, tmp_path):
    listing = "".join(f"GPU {index}: NVIDIA H100 (UUID: GPU-{name})\\n" for index, name in enumerate("abc"))
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("TUNEYARD_LOCK_DIR", str(tmp_path / "locks"))
    for name in ("CUDA_VISIBLE_DEVICES", "ACCELERATE_USE_CPU"):
        monkeypatch.delenv(name, raising=False)


def gpus(command):
    return command.env["CUDA_VISIBLE_DEVICES"]


def as_accelerate_reads_it(command, folder):
    arguments, _, _ = _validate_launch_command(launch_command_parser().parse_args(command.arguments(folder)[3:]))
    return arguments, prepare_multi_gpu_env(arguments)


def test_each_visible_gpu_gets_a_process_and_too_many_are_refused(sft_recipe, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    with training_command(sft_recipe()) as command:
        assert (command.processes, gpus(command)) == (2, "2,0")
    with pytest.raises(UserError, match="there are 2 GPUs"), training_command(sft_recipe("compute.processes=3")):
        pass


def test_metrics_take_one_free_gpu_if_one_of_them_is_a_reward_model(sft_recipe):
    with training_command(sft_recipe("compute.processes=1")), metrics_command(sft_recipe()) as plain:
        with metrics_command(sft_recipe("evaluate.metrics=reward-model:quality")) as leased:
            assert (gpus(leased), leased.accelerate) == ("GPU-b", {})
        assert "CUDA_VISIBLE_DEVICES" not in plain.env


def test_runs_at_once_share_no_port(sft_recipe):
    recipe = sft_recipe("compute.processes=2", "compute.env.ACCELERATE_USE_CPU=1")
    with training_command(recipe) as first, training_command(recipe) as second:
        assert first.accelerate["main_process_port"] != second.accelerate["main_process_port"]


def test_runs_at_once_share_no_gpu_and_one_too_many_waits(sft_recipe):
    one, rest, late = sft_recipe("compute.env.CUDA_VISIBLE_DEVICES=1"), sft_recipe(), []

    def third():
        with scoring_command(rest) as command:
            late.append(gpus(command))

    with training_command(one) as first:
        with training_command(rest) as second:
            assert (gpus(first), gpus(second), second.processes) == ("1", "GPU-a,GPU-c", 2)
            assert (first.accelerate, first.may_fork, second.may_fork) == ({}, True, False)
            waiting = threading.Thread(target=third)
            waiting.start()
            waiting.join(0.5)
            assert late == []
        waiting.join()
    assert late == ["GPU-a,GPU-c"]


def test_fsdp_shards_training_and_scoring_over_every_gpu(sft_recipe, tmp_path, monkeypatch):
    for strategy, shards in (("fsdp", 3), ("ddp", 1)):
        for command_for in (training_command, scoring_command):
            with command_for(sft_recipe(f"compute.strategy={strategy}")) as command:
                assert "ACCELERATE_USE_FSDP" not in as_accelerate_reads_it(command, tmp_path)[1]
            monkeypatch.setenv("TUNEYARD_SHARDED", command.env["TUNEYARD_SHARDED"])
            monkeypatch.setenv("WORLD_SIZE", str(command.processes))
            assert shard_count() == shards
            monkeypatch.delenv("WORLD_SIZE")


def test_fsdp_refuses_8_bit_weights(sft_recipe):
    recipe = sft_recipe("compute.strategy=fsdp", "model.quantization=8bit")
    with pytest.raises(UserError, match="quantization to 4bit"), training_command(recipe):
        pass


def test_the_users_accelerate_config_is_followed(sft_recipe, tmp_path):
    own = {"distributed_type": "MULTI_GPU", "num_processes": 4, "num_machines": 2, "gpu_ids": "0,2"}
    own |= {"main_process_ip": "127.0.0.1", "dynamo_config": {"dynamo_backend": "INDUCTOR"}}
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(own))
    with training_command(sft_recipe(f"compute.accelerate_config={tmp_path / 'own.yaml'}")) as command:
        arguments, env = as_accelerate_reads_it(command, tmp_path)
    assert (gpus(command), command.processes, arguments.nnodes, arguments.nproc_per_node) == ("0,2", 4, "2", "2")
    assert (arguments.rdzv_endpoint.partition(":")[0], env["ACCELERATE_DYNAMO_BACKEND"]) == ("127.0.0.1", "INDUCTOR")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("distributed_type: DEEPSPEED", "DEEPSPEED"),
        ("distributed_type: FSDP", "to-fsdp2"),
        ("num_processes: many", "no accelerate config"),
        ("[", "no accelerate config"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(sft_recipe, tmp_path, text, message):
    (tmp_path / "own.yaml").write_text(text)
    recipe = sft_recipe(f"compute.accelerate_config={tmp_path / 'own.yaml'}")
    with pytest.raises(UserError, match=message), training_command(recipe):
        pass
