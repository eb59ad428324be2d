"""Scores a vision-language model on each row: the loss of every answer, and what it generates for the last one."""

from collections.abc import Callable, Sequence
from typing import Any

from ...data.chat.tokens import decode
from ...data.images import load_image, thumbnail_uri
from ...evaluation.answers import prompt_text
from ...evaluation.grading import add_metrics
from ...evaluation.heartbeat import beat
from ...evaluation.likelihood import loss_scores, prepare_for_scoring
from ...evaluation.metrics import answer_metrics
from ...evaluation.scoring import Scoring
from ...models.lockstep import lockstep
from ...recipes import VLMRecipe
from ...recipes.vlm import can_render_svg
from ...store.records import RowScore
from ..chat.scores import add_answer, answer_limit, parse_answer
from .answers import generate_answers
from .batches import NO_SHARING, Batcher
from .encoding import VLMEncoder, sequences_of
from .svg import render
from .vision import vision_side

_ROWS_WITH_PICTURES = 500
_PICTURES_IN_A_PROMPT = 4

Asked = tuple[dict[str, Any], RowScore]  # a row's content, and its score


def score(scoring: Scoring[VLMRecipe]) -> list[RowScore]:
    recipe, model, budget = scoring.recipe, scoring.model, scoring.micro_batch_tokens
    # A frozen norm rounds differently, and the features that one model leaves in the cache must be the next one's own.
    for tower in vision_side(model).values():
        tower.requires_grad_(False)
    sharing, batcher = prepare_for_scoring(model, recipe, NO_SHARING), Batcher(model, scoring.processor)
    scores = loss_scores(
        scoring, sharing, sequences_of, lambda done, total: scoring.progress(done, 2 * total), batcher.labelled
    )

    answered = [
        (row.content, row_score)
        for row, row_score in zip(scoring.rows, scores, strict=True)
        if scoring.is_answered(row)
    ]
    limit = answer_limit(scoring)
    _generate(
        recipe, model, batcher, answered, budget, limit, lambda done, total: scoring.progress(total + done, 2 * total)
    )
    for content, row_score in answered:
        if row_score.index < _ROWS_WITH_PICTURES:
            _add_pictures(row_score, content)
            beat()
    return scores


def add_answers(
    recipe: VLMRecipe, model: Any, batcher: Batcher, rows: Sequence[Asked], budget: int, limit: int
) -> None:
    """For validation: generate the last answer of each row's content, and add it and its metrics to the row's score."""
    with lockstep(model):
        _generate(recipe, model, batcher, rows, budget, limit, lambda done, total: None)
    add_metrics([(row_score, content) for content, row_score in rows], answer_metrics(recipe, recipe.evaluate.metrics))


def _generate(
    recipe: VLMRecipe,
    model: Any,
    batcher: Batcher,
    rows: Sequence[Asked],
    budget: int,
    limit: int,
    progress: Callable[[int, int], None],
) -> None:
    encoder, prompts, asked = VLMEncoder(recipe, batcher.processor), [], []
    for content, row_score in rows:
        prompt, reference = encoder.last_turn(content)
        if len(prompt.ids) < encoder.max_length:
            prompts.append(prompt)
            asked.append((content, row_score, reference.removeprefix(" ")))
    answers = generate_answers(model, batcher, prompts, limit, budget, progress)
    for (content, row_score, reference), prompt, answer in zip(asked, prompts, answers, strict=True):
        row_score.prompt = prompt_text(content["messages"][:-1]) or None
        add_answer(row_score, answer, reference)
        parse_answer(row_score, encoder.template, decode(encoder.tokenizer, prompt.ids), content)


def _add_pictures(row_score: RowScore, content: dict[str, Any]) -> None:
    row_score.prompt_images = [thumbnail_uri(load_image(at)) for at in content["images"][:_PICTURES_IN_A_PROMPT]]
    if can_render_svg():
        drawn = [render(text or "") for text in (row_score.reference, row_score.answer)]
        row_score.reference_image, row_score.answer_image = (thumbnail_uri(one) if one else None for one in drawn)
