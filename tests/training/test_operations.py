"""The limits of benchmarks/operations.py, on a quarter of its layers."""

import numpy as np
import torch

from support.benchmarks import benchmark
from tuneyard.models.transfer import to_device


def test_a_micro_batch_and_a_decoded_token_stay_within_their_counts(tmp_path):
    figures = benchmark("operations").measure(tmp_path, prompt=130, layers=8, steps=3)
    ours, stock = ({name: pair[side] for name, pair in figures.items()} for side in (0, 1))
    assert ours["operations a micro-batch"] <= 0.85 * stock["operations a micro-batch"]
    assert ours["casts among them"] <= 0.6 * stock["casts among them"]
    assert ours["host syncs"] <= 3 < stock["host syncs"]
    assert ours["attention calls a layer"] == 1
    assert ours["shapes for cuDNN to plan"] == 0 < stock["shapes for cuDNN to plan"]
    assert 0 < ours["operations a decoded token"] <= 1550 / 4


def test_the_counter_sees_each_way_to_wait():
    values, cpu = torch.arange(4.0), torch.device("cpu")
    ways = [values.tolist, values.cpu, values.nonzero, values.unique, values[0].item, lambda: values[values > 1]]
    ways += [lambda: torch.from_numpy(np.ones(2)).to(cpu), lambda: torch.tensor([1], device=cpu)]
    for way, syncs in [*((way, 1) for way in ways), (values.sum, 0), (lambda: to_device(np.ones(2), cpu), 0)]:
        with benchmark("counter").counting() as counts:
            way()
        assert counts.syncs == syncs
