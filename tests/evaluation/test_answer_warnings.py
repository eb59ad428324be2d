"""A lower loss does not hide that a model answers nothing, or nothing right."""

import pytest

from tuneyard.evaluation.answer_warnings import answer_warnings
from tuneyard.store.records import RowScore, Scores


@pytest.mark.parametrize(
    ("answers", "reference", "classes", "said"),
    [
        (["", " \n", "", "red", None], "red", [], "is empty on 3 of 4 test rows"),
        (["", "", "red", "red"], "red", ["red"], None),
        (["", "", "", ""], "", [], None),
        (["blue", "a", "b"], "red", ["red", "blue"], "right on none of the 3 test rows"),
        (["It is red.", "Red, I think.", "A warm red."], "The colour is red.", [], None),
        ([None, None, None], "red", ["red"], None),
    ],
)
def test_only_answers_that_are_wrong_for_any_task_are_warned_of(answers, reference, classes, said):
    rows = [RowScore(index=at, values={}, reference=reference, answer=answer) for at, answer in enumerate(answers)]
    scores = Scores(metrics={"exact_match": answers.count(reference) / len(answers)}, classes=classes, rows=rows)
    assert [said in warning for warning in answer_warnings(scores)] == ([True] if said else [])


def test_a_run_that_learnt_no_label_says_so(sft_recipe, plain_flows):
    from tuneyard.flows import sft_flow

    result = sft_flow(sft_recipe("train.max_steps=1", "train.learning_rate=1e-9", "evaluate.metrics=[exact_match]"))
    assert sum("trained too little" in warning for warning in result.warnings) == 1
