from itertools import combinations, pairwise

import numpy as np
import pytest

from tuneyard.models.micro_batches import BatchItem, cut, cut_packed


def items_of(seed, count, prompt, shortest=20, longest=400):
    random = np.random.default_rng(seed)
    common = random.integers(0, 50_000, prompt)
    rows = [np.append(common, random.integers(0, 50_000, n)) for n in random.integers(shortest, longest, count)]
    return [BatchItem([row], 1, index) for index, row in enumerate(rows)]


def tokens_in(batch, prompt):
    """Past the prompt, random rows part at once."""
    return prompt + sum(item.length - prompt for item in batch) if batch else 0


def balance(costs, ranks):
    """Each pass takes as long as its slowest rank."""
    passes = np.reshape(costs, (-1, ranks))
    return passes.mean(axis=1).sum() / passes.max(axis=1).sum()


@pytest.mark.parametrize(
    ("count", "prompt", "longest", "least"), [(128, 0, 400, 0.9), (128, 550, 60, 0.9), (16, 550, 60, 0.75)]
)
@pytest.mark.parametrize("seed", range(10))
def test_eight_ranks_get_like_numbers_of_tokens(seed, count, prompt, longest, least):
    batches = cut(items_of(seed, count, prompt, longest=longest), 16384, lambda length: True, ranks=8)
    assert len(batches) == 8
    assert sorted(item.payload for batch in batches for item in batch) == list(range(count))
    assert balance([tokens_in(batch, prompt) for batch in batches], 8) >= least


@pytest.mark.parametrize("seed", range(5))
def test_several_passes_stay_within_the_budget_and_are_balanced_each(seed):
    batches = cut(items_of(seed, 512, 0), 4096, lambda length: True, ranks=8)
    costs = [tokens_in(batch, 0) for batch in batches]
    assert len(batches) == 32 and max(costs) <= 4096
    assert balance(costs, 8) >= 0.9


@pytest.mark.parametrize("seed", range(5))
def test_no_other_cut_along_the_trie_has_a_smaller_largest_part(seed):
    items = sorted(items_of(seed, 10, 50), key=lambda item: item.sequences[0].tolist())
    best = min(
        max(tokens_in(items[start:end], 50) for start, end in pairwise((0, *cuts, 10)))
        for cuts in combinations(range(1, 10), 2)
    )
    assert max(tokens_in(batch, 50) for batch in cut(items, 16384, lambda length: True, ranks=3)) == best


@pytest.mark.parametrize("seed", range(5))
def test_padded_and_packed_rows_are_balanced_too(seed):
    items = items_of(seed, 128, 0)
    padded = cut(items, 16384, lambda length: False, ranks=8)
    assert balance([len(batch) * max(item.length for item in batch) for batch in padded], 8) >= 0.8
    assert balance([tokens_in(batch, 0) for batch in cut_packed(items, 16384, ranks=8)], 8) >= 0.9


def test_ranks_past_the_rows_get_an_empty_micro_batch():
    batches = cut(items_of(0, 3, 10), 16384, lambda length: True, ranks=8)
    assert sorted(map(len, batches)) == [0] * 5 + [1] * 3
