"""Scores a GRPO model on each test row: its greedy answer, for the rewards, and the loss of any reference."""

from ...evaluation.answers import prompt_text, question_of
from ...evaluation.likelihood import prepare_for_scoring
from ...evaluation.scoring import Scoring
from ...recipes import GRPORecipe
from ...store.records import RowScore
from ..chat.prompt_encoding import prompt_ids
from ..chat.reference_loss import add_reference_loss
from .rollouts import Policy, Rollout

_ROWS_AT_ONCE = 256


def score(scoring: Scoring[GRPORecipe]) -> list[RowScore]:
    recipe, sharing = scoring.recipe, prepare_for_scoring(scoring.model, scoring.recipe)
    scores = {row.index: RowScore(index=row.index, values={}) for row in scoring.rows}
    policy = Policy(recipe, scoring.model, scoring.processor, scoring.micro_batch_tokens)
    asked = [row for row in scoring.rows if scoring.is_answered(row)]
    for first in range(0, len(asked), _ROWS_AT_ONCE):
        scoring.progress(first, len(asked))
        rows = asked[first : first + _ROWS_AT_ONCE]
        rollouts = [Rollout(prompt_ids(row.record), row.content) for row in rows]
        policy.answer(rollouts, recipe.answer_limit)
        for row, rollout in zip(rows, rollouts, strict=True):
            scores[row.index] = policy.as_score(row.index, rollout, row.record["reference"])
            scores[row.index].prompt = prompt_text(question_of(row.content) or [])
    add_reference_loss(scores, scoring, sharing)
    return list(scores.values())
