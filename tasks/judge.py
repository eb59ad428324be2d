"""Checks a recipe's judge before training, and has it grade answers afterwards."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

from ..errors import TransientError, UserError
from ..evaluation.judge import Case, Question, case_of, judge_rows, wants_judge
from ..evaluation.rewards import add_grade
from ..integrations.chat_endpoint import ChatClient
from ..launch.commands import scoring_command
from ..methods.chat.judges import (
    ENDPOINT_ADVICE,
    LOCAL_ADVICE,
    ask_endpoint,
    is_structured,
    judge_endpoint,
    judge_settings,
    local_judge,
)
from ..models.references import LocalModel
from ..recipes import Recipe
from ..store.records import Progress, RowScore
from ..store.replies import ReplyCache
from ..worker.jobs import JudgeJob
from .runtime.jobs import run_jobs
from .runtime.progress import ProgressDisplay
from .runtime.secrets import hub_token, judge_key

logger = logging.getLogger(__name__)


def check_judge(recipe: Recipe, weights: bool = True) -> None:
    """An endpoint grades one made-up answer. A local judge is fetched."""
    if not wants_judge(recipe):
        return
    settings = judge_settings(recipe)
    if not settings.base_url:
        local_judge(recipe, settings, hub_token(recipe), weights)
        return
    try:
        with ChatClient(judge_endpoint(settings), judge_key(recipe), attempts=3) as client:
            is_structured(client, settings.rubric)
    except (UserError, TransientError) as error:
        raise (UserError if isinstance(error, UserError) else TransientError)(f"evaluate.judge: {error}") from None


def apply_judge(recipe: Recipe, rows: Sequence[RowScore]) -> None:
    """Give each of these answered rows the judge's score, in place. Call it when no scored model is loaded."""
    cases = list(map(case_of, rows))
    for row, score in zip(rows, _scores(recipe, cases) if cases else [], strict=True):
        add_grade(recipe, row, score)


def _scores(recipe: Recipe, cases: Sequence[Case]) -> list[float]:
    settings = judge_settings(recipe)
    if not settings.base_url:
        model = local_judge(recipe, settings, hub_token(recipe), weights=True)
        replies = ReplyCache.of(recipe, model.identity)
        return judge_rows(cases, settings.rubric, partial(_ask_local, recipe, model, replies), replies, LOCAL_ADVICE)
    with ChatClient(endpoint := judge_endpoint(settings), judge_key(recipe)) as client:
        ask = partial(_ask_endpoint, client, settings.rubric)
        return judge_rows(cases, settings.rubric, ask, ReplyCache.of(recipe, endpoint.identity), ENDPOINT_ADVICE)


def _ask_endpoint(client: ChatClient, rubric: str, questions: Sequence[Question]) -> Iterator[tuple[int, str]]:
    logger.info(f"Asking the judge, {client.endpoint}, about {len(questions):,} answers.")
    with closing(ProgressDisplay()) as display:

        def show(done: int, total: int) -> None:
            display.show(Progress(label="Judging answers", done=done, total=total))

        yield from ask_endpoint(client, is_structured(client, rubric), show, questions)


def _ask_local(
    recipe: Recipe, model: LocalModel, replies: ReplyCache, questions: Sequence[Question]
) -> Iterator[tuple[int, str]]:
    if new := [question for question in questions if replies.get(question.messages) is None]:
        logger.info(f"Asking the judge about {len(new):,} answers.")
        replies.folder.mkdir(parents=True, exist_ok=True)
        with scoring_command(recipe) as command:
            run_jobs([JudgeJob(recipe=recipe, model=model, questions=new, replies=replies)], command, replies.log)
    return enumerate(replies.get(question.messages) or "" for question in questions)
