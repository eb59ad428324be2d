"""Gets one model's losses and answers for a comparison, unless the cache has them."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict

from ..data.chat.classes import answer_of
from ..data.chat.messages import text_of
from ..errors import UserError
from ..evaluation.answers import answered_row, question_of
from ..integrations.chat_endpoint import ChatClient, ChatRequest, Endpoint, Rejected, Reply
from ..launch.commands import scoring_command
from ..launch.gguf_chat import gguf_client
from ..methods.chat.endpoint import chat_request
from ..models.references import GGUFModel
from ..recipes import Recipe
from ..store.records import Progress, Scores
from ..store.replies import ReplyCache
from ..store.samples import SampleRow
from ..worker.entrants import Entrant, Part
from ..worker.jobs import AskJob
from .runtime.jobs import run_jobs
from .runtime.progress import ProgressDisplay
from .runtime.secrets import endpoint_key
from .runtime.task import cached, pipeline_task

logger = logging.getLogger(__name__)

_ENDPOINT_TOKENS = 1024  # a hosted model may reason before it answers
_NO_ANSWER = Reply(message={"role": "assistant", "content": ""}, stopped=False)


@pipeline_task
def ask_model(recipe: Recipe, entrant: Entrant, parts: Sequence[Part], fresh: bool) -> Entrant:
    """Returns the entrant, whose answers are then in its cache."""
    if isinstance(entrant.model, Endpoint):
        with ChatClient(entrant.model, endpoint_key(entrant.model)) as client:
            for part in parts:
                entrant.store(recipe, part, _answers_of(client, recipe, entrant, part, fresh))
        return entrant
    missing = [part for part in parts if fresh or entrant.stored(recipe, part) is None]
    if not missing:
        return cached(entrant)
    logger.info("Scoring %s.", entrant.name)
    cache = entrant.cache(recipe)
    cache.folder.mkdir(parents=True, exist_ok=True)
    if isinstance(entrant.model, GGUFModel):
        with gguf_client(entrant.model, cache.log) as client:
            for part in missing:
                entrant.store(recipe, part, _answers_of(client, recipe, entrant, part, fresh))
        return entrant
    with scoring_command(recipe) as command:
        run_jobs([AskJob(recipe=recipe, entrant=entrant, parts=missing)], command, cache.log)
    return entrant


def _answers_of(client: ChatClient, recipe: Recipe, entrant: Entrant, part: Part, fresh: bool) -> Scores:
    rows = entrant.rows(recipe, part) if part.metrics else []
    requests = {index: request for index, row in enumerate(rows) if (request := _request(recipe, row))}
    if not requests and part.set_name is None:
        raise UserError(
            f"{entrant.name} only chats, and gives no loss. It needs rows that are dialogues, and a metric "
            "such as evaluate.metrics=exact_match."
        )
    outcomes = dict(zip(requests, _outcomes(client, [*requests.values()], entrant.cache(recipe), fresh), strict=True))
    refusals = [outcome for outcome in outcomes.values() if isinstance(outcome, Rejected)]
    if refusals and len(refusals) == len(outcomes):
        raise UserError(f"Every row was refused. {refusals[0]}")
    replies = {index: one if isinstance(one, Reply) else _NO_ANSWER for index, one in outcomes.items()}
    warnings = [f"It refused {len(refusals):,} rows, which count as empty answers. {refusals[0]}"] if refusals else []
    if cut := sum(not reply.stopped for reply in replies.values()) - len(refusals):
        warnings.append(f"{cut:,} answers did not end by themselves. Raise evaluate.max_new_tokens if it needs more.")
    return Scores(
        metrics={},
        lower_is_better=list(recipe.info.lower_is_better),
        undirected=list(recipe.info.undirected),
        rows=[answered_row(index, rows[index], reply.message, reply.stopped) for index, reply in replies.items()],
        warnings=warnings,
    )


def _request(recipe: Recipe, row: SampleRow) -> ChatRequest | None:
    if (question := question_of(row.content)) is None:
        return None
    characters = len(text_of(answer_of(row.content) or {"content": ""}))
    limit = recipe.answer_limit or max(_ENDPOINT_TOKENS, characters)
    return chat_request(question, row.content, limit)


def _outcomes(
    client: ChatClient, requests: Sequence[ChatRequest], cache: ReplyCache, fresh: bool
) -> list[Reply | Rejected]:
    stored = {} if fresh else {index: cache.get(asdict(request)) for index, request in enumerate(requests)}
    outcomes: dict[int, Reply | Rejected] = {index: Reply(**reply) for index, reply in stored.items() if reply}
    if outcomes:
        logger.info(f"{len(outcomes):,} answers of {client.endpoint} are from the cache. --fresh asks for them again.")
    if new := [index for index in range(len(requests)) if index not in outcomes]:
        logger.info(f"Asking {client.endpoint} for {len(new):,} answers.")
    with closing(ProgressDisplay()) as display:
        for place, outcome in client.ask_each([requests[index] for index in new]):
            outcomes[new[place]] = outcome
            if isinstance(outcome, Reply):
                cache.put(asdict(requests[new[place]]), outcome.model_dump())
            display.show(Progress(label=f"Asking {client.endpoint.model}", done=len(outcomes), total=len(requests)))
    return [outcomes[index] for index in range(len(requests))]
