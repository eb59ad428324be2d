from itertools import groupby

from datasets import Dataset

from tuneyard.recipes import SFTRecipe
from tuneyard.training.order import StepLoader

GROUPS = [number % 7 for number in range(30)]


def order(epoch, skipped=0):
    recipe = SFTRecipe(model={"name": "x"}, data={"train": "x"}, train={"batch_size": 4, "shuffle_by": "group"})
    loader = StepLoader(Dataset.from_dict({"index": range(30), "group": GROUPS}), recipe, epoch, skipped)
    return [row["index"] for step in loader for row in step]


def test_shuffling_by_group_keeps_each_groups_rows_together_and_changes_with_the_epoch():
    assert sorted(order(0)) == list(range(30))
    assert len(list(groupby(order(0), GROUPS.__getitem__))) == 7
    assert order(0) != order(1)
    assert order(1, skipped=2) == order(1)[8:]
