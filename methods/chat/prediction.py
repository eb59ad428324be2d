"""Answers prompts with a text model, for `tuneyard predict`."""

import logging
from typing import Any

from ...data.chat import dialogues
from ...data.chat.template import ChatTemplate
from ...data.chat.tokens import token_ids
from ...data.columns import Columns
from ...errors import BadRow, UserError
from ...models.generation import generate
from .. import Prediction, Request
from .prompts import DEFAULT_NEW_TOKENS, asked_messages

logger = logging.getLogger(__name__)

_BUDGET = 2048
# The column of a prompt that is to be continued without a chat template.
PLAIN_TEXT = "plain text"


def predict_text(recipe: Any, model: Any, tokenizer: Any, request: Request) -> list[Prediction]:
    if request.images:
        raise UserError("This is a text model, which cannot see --image.")
    template = ChatTemplate(tokenizer, today=True) if tokenizer.chat_template else None
    prompts, warnings = [], list[str]()
    for fields in request.rows:
        columns = Columns(fields, request.mapping)
        if PLAIN_TEXT in fields or template is None:
            prompts.append(
                tokenizer.encode(fields.get(PLAIN_TEXT) or asked_messages(columns, request, None)[-1]["content"])
            )
        else:
            messages = asked_messages(columns, request, recipe.data.system_prompt)
            prompt, own = template.prompt(template.dialogue(messages, dialogues.tools_of(columns)))
            warnings += own
            prompts.append(token_ids(tokenizer, prompt))
        if len(prompts[-1]) >= tokenizer.model_max_length:
            raise BadRow("prompt too long", f"the prompt has {len(prompts[-1]):,} tokens, more than the model takes")
    log_once(warnings)
    limit, shares = request.max_new_tokens or DEFAULT_NEW_TOKENS, recipe.compute.share_prefixes is not False
    answers = generate(model, tokenizer, prompts, limit, _BUDGET, shares)
    texts = [template.without_closing(answer.text) if template else answer.text for answer in answers]
    return [Prediction(text, {"stopped": answer.stopped}) for text, answer in zip(texts, answers, strict=True)]


def log_once(warnings: list[str]) -> None:
    for warning in dict.fromkeys(warnings):
        logger.warning("%s", warning)
