"""Scores answers and pairs, for `tuneyard predict`."""

from typing import Any

from ...data.chat import dialogues
from ...data.chat.messages import text_of
from ...data.columns import Columns
from ...errors import BadRow, UnusableRow, UserError
from ...models.memory import scoring_tokens
from ...recipes import RewardRecipe
from .. import Prediction, Request
from ..chat.prediction import log_once
from ..dpo import rows as pairs
from .encoding import RewardEncoder
from .scores import row_scores

_TIE = "tie"


def predict(recipe: RewardRecipe, model: Any, tokenizer: Any, request: Request) -> list[Prediction]:
    if request.images:
        raise UserError("This is a text model, which cannot see --image.")
    encoder = RewardEncoder(recipe, tokenizer)
    encoder.max_length = tokenizer.model_max_length
    encoded = [_encode(Columns(fields, request.mapping), recipe, encoder) for fields in request.rows]
    log_once([warning for _, warnings in encoded for warning in warnings])
    found = iter(row_scores(model, recipe, [ids for sides, _ in encoded for ids in sides], scoring_tokens(recipe)))
    return [_prediction([next(found) for _ in sides]) for sides, _ in encoded]


def _encode(columns: Columns, recipe: RewardRecipe, encoder: RewardEncoder) -> tuple[list[list[int]], tuple[str, ...]]:
    """The tokens of a row's answer, or of both sides of a pair. There are none if the two are the same."""
    if columns.get(columns.find(*dialogues.CHOSEN)) and columns.get(columns.find(*dialogues.REJECTED)):
        try:
            content = pairs.read(columns, recipe.data)[0].content
        except UnusableRow:
            return [], ()
        if not encoder.tokenizer.chat_template and isinstance(content["prompt"], list):
            raise BadRow("no chat template", "this model was trained on plain text. Give each side as one text")
        return encoder.sides(content)
    messages = dialogues.read_dialogue(columns)
    if messages is None and columns.find("text"):
        return [encoder.text_ids(columns.text("text"))], ()
    if not messages or messages[-1]["role"] != "assistant":
        raise BadRow("no answer", 'it has no answer to score. Add a "completion", or a "chosen" and a "rejected"')
    if not encoder.tokenizer.chat_template:
        return [encoder.text_ids("".join(map(text_of, messages)))], ()
    messages = dialogues.with_system(messages, columns, recipe.data.system_prompt)
    ids, warnings = encoder.answered(messages, dialogues.tools_of(columns))
    return [ids], warnings


def _prediction(scores: list[float]) -> Prediction:
    match scores:
        case [score]:
            return Prediction(f"{score:.4f}", {"score": score})
        case [chosen, rejected]:
            preferred = "chosen" if chosen > rejected else "rejected" if chosen < rejected else _TIE
            return Prediction(preferred, {"chosen_score": chosen, "rejected_score": rejected})
    return Prediction(_TIE)
