"""What holds of every split, on seeded random data."""

import random

import numpy as np
import pytest

from tuneyard.data.splits import LEFT_OUT, TEST, TRAIN, VALIDATION, assign_splits, text_hash
from tuneyard.recipes.base import DataSettings


def splits_of(groups, seed=0, **settings):
    hashes = np.array([text_hash(group) for group in groups], dtype=np.uint64)
    return assign_splits(hashes, np.zeros(len(groups), np.uint8), DataSettings(train="a", **settings), seed)[0]


def test_a_groups_hash_is_the_start_of_its_sha_256():
    assert text_hash("abc") == 0xBA7816BF8F01CFEA  # the example in FIPS 180


@pytest.mark.parametrize("seed", range(20))
def test_a_group_keeps_one_split_whatever_the_order_the_seed_and_the_other_rows(seed):
    rng = random.Random(seed)
    shares = {"test_fraction": rng.uniform(0, 0.4), "validation_fraction": rng.uniform(0, 0.4)}
    seen = {}
    for _ in range(3):
        groups = [str(rng.randrange(200)) for _ in range(rng.randrange(50, 400))]
        for group, split in zip(groups, splits_of(groups, rng.randrange(99), **shares), strict=True):
            assert seen.setdefault(group, split) == split


@pytest.mark.parametrize("seed", range(10))
def test_shares_are_met_within_chance_and_neither_moves_the_other(seed):
    rng, groups = random.Random(seed), [f"{seed} {number}" for number in range(2000)]
    test, validation = rng.uniform(0.02, 0.4), rng.uniform(0.02, 0.4)
    both = splits_of(groups, test_fraction=test, validation_fraction=validation)
    for split, share, other in ((TEST, test, "validation_fraction"), (VALIDATION, validation, "test_fraction")):
        assert abs((both == split).mean() - share) < 4 * (share * (1 - share) / 2000) ** 0.5
        alone = splits_of(groups, **{"test_fraction": test, "validation_fraction": validation, other: 0})
        assert ((alone == split) == (both == split)).all()


@pytest.mark.parametrize("seed", range(20))
def test_some_row_always_trains_and_max_rows_takes_only_from_training(seed):
    rng = random.Random(seed)
    groups, most = [str(rng.random()) for _ in range(rng.choice([1, 2, 5, 100]))], rng.randrange(1, 20)
    whole, capped = (splits_of(groups, seed, test_fraction=0.6, max_rows=rows) for rows in (None, most))
    assert 0 < (capped == TRAIN).sum() == min(most, (whole == TRAIN).sum())
    assert (np.where(capped == LEFT_OUT, TRAIN, capped) == whole).all()
