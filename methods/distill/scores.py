"""Scores a student on each test row: against the teacher's greedy answer, and against any reference."""

from typing import Any

from ...data.chat.messages import Message
from ...data.chat.tokens import TokenSequence, decode
from ...errors import BadRow, UserError
from ...evaluation.answers import prompt_text, question_of
from ...evaluation.likelihood import likelihoods, prepare_for_scoring
from ...evaluation.metrics import load_metrics
from ...evaluation.scoring import HeldOutRow, Scoring
from ...integrations.chat_endpoint import Reply
from ...models.generation import generate
from ...recipes import DistillRecipe
from ...recipes.distill import TEACHER, TEACHER_LOSS, TEACHER_MATCH
from ...store.records import RowScore
from ..chat.prompt_encoding import prompt_ids
from ..chat.reference_loss import add_reference_loss
from ..chat.scores import add_answer, parse_answer, warn_of_endless_answers
from .encoding import DistillEncoder
from .replies import replies_to
from .teacher import teacher_of

Taught = tuple[Message, TokenSequence, str]  # the teacher's answer, and the student's tokens and text for it


def score(scoring: Scoring[DistillRecipe]) -> list[RowScore]:
    encoder = DistillEncoder(scoring.recipe, scoring.processor)
    taught = _teachers_answers(scoring, encoder)
    model, budget, sharing = (
        scoring.model,
        scoring.micro_batch_tokens,
        prepare_for_scoring(scoring.model, scoring.recipe),
    )
    scores = {row.index: RowScore(index=row.index, values={}) for row in scoring.rows}
    found = likelihoods(model, sharing, [sequence for _, sequence, _ in taught.values()], budget, scoring.progress)
    for index, one in zip(taught, found, strict=True):
        scores[index].values[TEACHER_LOSS], scores[index].weights[TEACHER_LOSS] = (
            -one.log_probability / one.tokens,
            one.tokens,
        )
    add_reference_loss(scores, scoring, sharing)
    asked = [row for row in scoring.rows if scoring.is_answered(row)]
    prompts, limit = [prompt_ids(row.record) for row in asked], scoring.recipe.answer_limit
    answers = generate(model, scoring.processor, prompts, limit, budget, sharing.obstacle is None, scoring.progress)
    for row, answer in zip(asked, answers, strict=True):
        add_answer(scores[row.index], answer, row.record["reference"])
        _read_answer(scores[row.index], row, encoder, taught.get(row.index), scoring.answers == "all")
    return list(scores.values())


def warnings(after: dict[str, float], before: dict[str, float]) -> list[str]:
    found = warn_of_endless_answers(after, before)
    if "loss" in after and after["loss"] > 1.1 * before.get("loss", after["loss"]):
        found.append(
            f"The loss on the rows' own answers rose from {before['loss']:.3g} to {after['loss']:.3g}. The teacher may "
            "word its answers differently, or be wrong. To have those answers decide, set gate.metric to exact_match "
            "or another metric of them."
        )
    return found


def _teachers_answers(scoring: Scoring[DistillRecipe], encoder: DistillEncoder) -> dict[int, Taught]:
    recipe = scoring.recipe
    if scoring.answers == "none" and not recipe.asks_teacher_about_sets:
        return {}
    # Scores are filed under the teacher that was pinned, and by now its name may stand for a later release.
    # A comparison has no starting model to score, and there `start` is that of the model which is scored.
    pinned = None if scoring.before == {} else scoring.start.others.get(TEACHER)
    teacher, taught = teacher_of(recipe, scoring.start if pinned and pinned.path and pinned.path.is_dir() else None), {}
    replies = replies_to(recipe, teacher, [teacher.question(row.content) for row in scoring.rows], scoring.progress)
    if len(replies) > 1 and not any(isinstance(reply, Reply) for reply in replies):
        raise UserError(f"{TEACHER} refused every test row. {replies[0]}")
    for row, reply in zip(scoring.rows, replies, strict=True):
        if not isinstance(reply, Reply):
            continue
        try:
            sequence, text, _ = encoder.sequence(row.content, reply.message)
        except BadRow:
            continue
        # An answer that was cut off does not end where its stop token stands.
        start, end = sequence.spans[0]
        sequence.spans = [(start, end - (not reply.stopped))]
        if sequence.trained_tokens:
            taught[row.index] = reply.message, sequence, text or ""
    return taught


def _read_answer(score: RowScore, row: HeldOutRow, encoder: DistillEncoder, taught: Taught | None, match: bool) -> None:
    question, prompt = question_of(row.content) or [], decode(encoder.tokenizer, prompt_ids(row.record))
    score.prompt = prompt_text(question)
    if taught:
        message, _, text = taught
        against = score.model_copy(update={"reference": text})
        content: dict[str, Any] = row.content | {"messages": [*question, message]}
        parse_answer(against, encoder.template, prompt, content)
        (exact_match,) = load_metrics(["exact_match"])
        if match and (value := exact_match.score(*exact_match.arguments(against, content))) is not None:
            score.values[TEACHER_MATCH] = value
    if score.reference is not None:
        parse_answer(score, encoder.template, prompt, row.content)
    else:
        score.answer = encoder.template.without_closing(score.answer or "")
        score.answer_message = against.answer_message if taught else None
