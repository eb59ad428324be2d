"""Signs that a trained model's answers are of no use, which a lower loss does not rule out."""

from ..store.records import Scores

_FEWEST_ANSWERS = 3
_REMEDY = (
    "It has probably trained too little. Raise train.learning_rate or train.num_train_epochs. To keep such a model "
    "from being released, set gate.floors."
)


def answer_warnings(scores: Scores | None) -> list[str]:
    """Only what is wrong for any task: a free text seldom equals its reference, but a label should."""
    if scores is None:
        return []
    answers = [row.answer for row in scores.rows if row.answer is not None and (row.reference or "").strip()]
    if len(answers) < _FEWEST_ANSWERS:
        return []
    if (empty := sum(not answer.strip() for answer in answers)) > len(answers) / 2:
        return [f"The trained model's answer is empty on {empty:,} of {len(answers):,} test rows. {_REMEDY}"]
    if scores.classes and scores.metrics.get("exact_match") == 0:
        return [f"The trained model is right on none of the {len(answers):,} test rows. {_REMEDY}"]
    return []
