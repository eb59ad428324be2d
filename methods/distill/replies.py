"""Has the teacher answer questions. Each reply is cached as it arrives, so none is asked for twice."""

import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from accelerate.utils import gather_object

from ...errors import UserError
from ...evaluation.heartbeat import beat
from ...integrations.chat_endpoint import ChatClient, Endpoint, Rejected, Reply
from ...models.lockstep import lockstep
from ...models.memory import scoring_tokens
from ...models.references import LocalModel
from ...models.sharding import shard_count
from ...recipes import DistillRecipe
from ...recipes.distill import TEACHER
from ...store.replies import ReplyCache
from ..chat.endpoint import chat_request
from .local_teacher import LocalTeacher
from .teacher import Teacher

Question = dict[str, Any]
Outcome = Reply | Rejected

_QUESTIONS_AT_ONCE = 128  # a kill loses no more of a local teacher's work


def replies_to(
    recipe: DistillRecipe,
    teacher: Teacher,
    questions: Sequence[Question],
    progress: Callable[[int, int], None],
) -> list[Outcome]:
    """`questions` are this rank's. Every rank calls this before any pass, since a sharded teacher needs them all."""
    cache = ReplyCache.of(recipe, teacher.model.identity, TEACHER, recipe.distill.max_new_tokens)
    found: dict[int, Outcome] = {at: Reply(**reply) for at, one in enumerate(questions) if (reply := cache.get(one))}
    new = [at for at in range(len(questions)) if at not in found]
    asked = [questions[at] for at in new]
    if isinstance(teacher.model, Endpoint):
        arriving = _from_endpoint(recipe, teacher.model, asked)
    else:
        # Each machine may have a cache of its own, so no rank can tell what the others lack.
        needed = any(gather_object([bool(asked)]) if shard_count() > 1 else asked)
        arriving = _from_local_model(recipe, teacher.model, asked) if needed else iter(())
    for place, outcome in arriving:
        found[new[place]] = outcome
        if isinstance(outcome, Reply):
            cache.put(asked[place], outcome.model_dump())
        progress(len(found), len(questions))
        beat()
    return [found[at] for at in range(len(questions))]


def _from_endpoint(
    recipe: DistillRecipe, endpoint: Endpoint, questions: list[Question]
) -> Iterator[tuple[int, Outcome]]:
    with ChatClient(endpoint) as client:
        try:
            yield from client.ask_each(
                [chat_request(one["prompt"], one, recipe.distill.max_new_tokens) for one in questions]
            )
        except UserError as error:
            raise UserError(f"{TEACHER}: {error} The answers so far are kept.") from None


def _from_local_model(
    recipe: DistillRecipe, source: LocalModel, questions: list[Question]
) -> Iterator[tuple[int, Outcome]]:
    teacher = LocalTeacher(recipe, source)
    with lockstep(teacher.model):
        for first in range(0, len(questions), _QUESTIONS_AT_ONCE):
            some = questions[first : first + _QUESTIONS_AT_ONCE]
            yield from enumerate(teacher.answer(some, scoring_tokens(recipe)), first)
    # Its patched layers refer back to it, so only the collector frees it.
    del teacher
    gc.collect()
    torch.cuda.empty_cache()
