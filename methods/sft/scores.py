"""Scores an SFT model on each test row: the loss of every answer, and what it generates for the last one."""

from typing import Any

from ...data.chat.template import ChatTemplate
from ...data.chat.tokens import length_limit, limited_ids
from ...evaluation.answers import prompt_text
from ...evaluation.likelihood import loss_scores, prepare_for_scoring
from ...evaluation.scoring import Scoring
from ...models.generation import generate
from ...recipes import SFTRecipe
from ...store.records import RowScore
from ..chat.encoding import sequences_of
from ..chat.scores import add_answer, answer_limit, parse_answer


def score(scoring: Scoring[SFTRecipe]) -> list[RowScore]:
    sharing = prepare_for_scoring(scoring.model, scoring.recipe)
    scores = loss_scores(scoring, sharing, sequences_of, lambda done, total: scoring.progress(done, 3 * total))
    add_answers(scoring, scores, share_prefix=sharing.obstacle is None)
    return scores


def add_answers(scoring: Scoring[Any], scores: list[RowScore], share_prefix: bool) -> None:
    tokenizer = scoring.processor
    dialogues = [
        (row.content, score)
        for row, score in zip(scoring.rows, scores, strict=True)
        if "messages" in row.content and scoring.is_answered(row)
    ]
    if not dialogues:
        return
    template, max_length = ChatTemplate(tokenizer), length_limit(tokenizer, scoring.recipe.data.max_length)
    turns = [template.turn(template.dialogue(content["messages"], content)) for content, _ in dialogues]
    ids = [limited_ids(tokenizer, turn.prompt, max_length) for turn in turns]
    fitting = [index for index, prompt in enumerate(ids) if len(prompt) < max_length]
    answers = generate(
        scoring.model,
        tokenizer,
        [ids[index] for index in fitting],
        answer_limit(scoring),
        scoring.micro_batch_tokens,
        share_prefix,
        lambda done, total: scoring.progress(total + 2 * done, 3 * total),
    )
    for index, answer in zip(fitting, answers, strict=True):
        content, row_score = dialogues[index]
        row_score.prompt = prompt_text(content["messages"][:-1])
        add_answer(row_score, answer, turns[index].answer)
        parse_answer(row_score, template, turns[index].prompt, content)
