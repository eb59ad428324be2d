"""Two real ranks, under DDP and FSDP, held to one process. Run as a script, this file is one of the ranks."""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from support.tiny import make_model
from tuneyard.models.sampling import Sampling, sample, sample_seed
from tuneyard.models.sampling.probe import decoder_of
from tuneyard.models.sharding import Sharder, is_sharded

PROMPTS = [[*range(20, 60), 100 + row // 3] for row in range(9)]
# The rows of each rank in two calls, as in two turns of a rollout. In the second, a rank has none.
CALLS = [([0, 1, 2, 3], [4]), ([], [5, 6, 7, 8])]
BOTH_RANKS = """
import subprocess, sys
ranks = [subprocess.Popen([sys.executable, sys.argv[1], str(rank)]) for rank in range(2)]
print([rank.wait() for rank in ranks])
"""


def policy(wrapping, lora):
    model = make_model()
    if wrapping == "fsdp":
        Sharder(torch.device("cpu"), None if lora else torch.float32, ()).finish(model)
    if lora:
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    return DistributedDataParallel(model) if wrapping == "ddp" else model


def answers(model, rows, share_prefixes=True):
    prompts, seeds = [PROMPTS[row] for row in rows], [sample_seed(0, 0, row) for row in rows]
    limits, sampling = [36 - 4 * row for row in rows], Sampling(stop_tokens=[7])
    samples = sample(model, prompts, seeds, limits, sampling, 64, share_prefixes)
    return {str(row): one.tokens for row, one in zip(rows, samples, strict=True)}


def test_rows_split_over_wrapped_and_sharded_ranks_get_the_answers_of_one_process(tmp_path, warm_python):
    ended = warm_python.run("-c", BOTH_RANKS, __file__, cwd=tmp_path, preludes=["support.ranks:as_a_rank"])
    assert ended.out.splitlines()[-1:] == ["[0, 0]"], ended.err
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    adapted, full = (answers(policy(None, lora), range(9)) for lora in (True, False))
    assert [one | other for one, other in zip(first, second, strict=True)] == [adapted, adapted, full, full]


def run_rank(rank, folder):
    distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    found = []
    for wrapping, lora, shares in (
        ("ddp", True, True),
        ("fsdp", True, True),
        ("fsdp", False, True),
        ("fsdp", False, False),
    ):
        model = policy(wrapping, lora)
        found.append(answers(model, CALLS[0][rank], shares) | answers(model, CALLS[1][rank], shares))
        if wrapping == "fsdp" and shares:
            assert is_sharded(model)
            assert decoder_of(model.get_base_model() if lora else model)
        # Training goes on afterwards.
        model(input_ids=torch.tensor(PROMPTS[:1])).logits.sum().backward()
    (folder / f"{rank}.json").write_text(json.dumps(found))
    distributed.destroy_process_group()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path.cwd())
