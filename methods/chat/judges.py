"""Finds a recipe's judge, and puts questions to one that is an endpoint. Loads no model library."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ...errors import UserError
from ...evaluation.judge import Case, Question, question_about
from ...integrations.chat_endpoint import ChatClient, ChatRequest, Endpoint, Rejected
from ...models.references import LocalModel, outside_model, trained_model
from ...recipes import Recipe, SFTRecipe
from ...recipes.base import JudgeSettings
from ...recipes.chat import TEXT_GENERATION

_MODEL = "evaluate.judge.model"
_REPLY_TOKENS = 2048  # with the judge's reasoning
_STRONGER = "choose a stronger judge, and leave other scales out of the rubric"
_TRIAL = Case(prompt="What is two and two?", reference="Four.", answer="Four.")
LOCAL_ADVICE = f"A local judge gives the same reply each time, so {_STRONGER}."
ENDPOINT_ADVICE = f"Run again. If it fails again, {_STRONGER}."


def judge_settings(recipe: Recipe) -> JudgeSettings:
    if recipe.evaluate.judge is None:
        raise UserError("The metric judge needs evaluate.judge, as in {model: NAME, base_url: URL, rubric: TEXT}.")
    return recipe.evaluate.judge


def judge_endpoint(settings: JudgeSettings) -> Endpoint:
    return Endpoint.at(settings.base_url or "", settings.model, "evaluate.judge.base_url")


def _request(question: Question, structured: bool) -> ChatRequest:
    request = ChatRequest(question.messages, max_tokens=_REPLY_TOKENS)
    schema = {"name": "grade", "strict": True, "schema": question.reply_schema}
    options = {"response_format": {"type": "json_schema", "json_schema": schema}}
    return replace(request, options=options) if structured else request


def is_structured(client: ChatClient, rubric: str) -> bool:
    """Whether the endpoint takes a schema for its replies. Either way, it must grade a plain case."""
    question, structured = question_about(_TRIAL, rubric, again=True), True
    try:
        reply = client.ask(_request(question, structured))
    except Rejected:
        reply = client.ask(_request(question, structured := False))
    if question.grade_in(reply.message["content"]) is None:
        raise UserError(
            f"{client.endpoint} gave a trial answer no grade from 1 to 5. It replied "
            f"{reply.message['content'][:200]!r}. {_STRONGER.capitalize()}."
        )
    return structured


def ask_endpoint(
    client: ChatClient, structured: bool, progress: Callable[[int, int], None], questions: Sequence[Question]
) -> Iterator[tuple[int, str]]:
    refusal = None
    for done, (index, outcome) in enumerate(client.ask_each([_request(one, structured) for one in questions]), 1):
        progress(done, len(questions))
        if isinstance(outcome, Rejected):
            refusal = outcome
        else:
            # A reply that was cut short may have gone on to another grade.
            yield index, outcome.message["content"] if outcome.stopped else "(cut short at the token limit)"
    if refusal:
        raise UserError(f"evaluate.judge: {refusal} Choose a judge that takes every row. The work so far is kept.")


def local_judge(recipe: Recipe, settings: JudgeSettings, token: str | None, weights: bool) -> LocalModel:
    if "://" in settings.model:
        raise UserError(f"{_MODEL} holds a URL. Put that in evaluate.judge.base_url, and the model's name here.")
    model = trained_model(settings.model, recipe.output_dir)
    if model is None:
        values = {"output_dir": recipe.output_dir, "model": {"name": "/"}, "data": {"train": "none"}}
        model = outside_model(_MODEL, settings.model, SFTRecipe.model_validate(values), {}, token, weights)
    if model.recipe.info.task != TEXT_GENERATION or not model.has_chat_template():
        raise UserError(f"{_MODEL}: {settings.model} is no text model with a chat template. Name an instruct model.")
    return model
