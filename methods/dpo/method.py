"""DPO, as the pipeline sees it."""

from dataclasses import replace
from typing import Any

from ...data.columns import Columns
from ...errors import UnusableRow
from ...models.adapters import train_on_text
from ...models.causal_lm import load_causal_lm
from ...recipes import DPORecipe
from .. import Method, Prediction, Request
from ..chat.prediction import PLAIN_TEXT, predict_text
from . import rows
from .encoding import is_plain_text
from .scores import score
from .trainer import SharedDPOTrainer

# The chosen answers are much less likely once their log-probability has fallen by this share, and by this much.
_FALL_SHARE, _FALL_NATS = 0.25, 2.0


def predict(recipe: DPORecipe, model: Any, tokenizer: Any, request: Request) -> list[Prediction]:
    """A row that is a whole pair is asked its prompt, just as training reads it."""
    predictions = []
    asked = [_prompt_of(fields, request, recipe) for fields in request.rows]
    # One call takes one mapping, and a pair's prompt has been through it already.
    for mapping, of_pairs in ((request.mapping, False), ({}, True)):
        places = [place for place, prompt in enumerate(asked) if (prompt is not None) == of_pairs]
        own = replace(request, rows=[asked[place] or request.rows[place] for place in places], mapping=mapping)
        predictions += list(zip(places, predict_text(recipe, model, tokenizer, own), strict=True))
    return [prediction for _, prediction in sorted(predictions, key=lambda item: item[0])]


def _prompt_of(fields: dict[str, Any], request: Request, recipe: DPORecipe) -> dict[str, Any] | None:
    columns = Columns(fields, request.mapping)
    if not (columns.get(columns.find(*rows.CHOSEN)) and columns.get(columns.find(*rows.REJECTED))):
        return None
    try:
        content = rows.read(columns, recipe.data)[0].content
    except UnusableRow:
        return None
    settings = {key: content[key] for key in ("tools", "chat_template_kwargs") if key in content}
    return {PLAIN_TEXT if is_plain_text(content) else "messages": content["prompt"]} | settings


def warn_of_unlikely_chosen_answers(
    after: dict[str, float], before: dict[str, float], method: str = "dpo"
) -> list[str]:
    old, new = before.get("chosen_log_probability"), after.get("chosen_log_probability")
    if old is None or new is None or old - new <= max(_FALL_SHARE * -old, _FALL_NATS):
        return []
    return [
        f"The chosen answers became much less likely: their log-probability fell from {old:,.1f} to {new:,.1f}. "
        "The model may now write neither answer, so read its samples. Lower train.learning_rate, "
        f"raise {method}.beta, or run SFT on the chosen answers first."
    ]


METHOD = Method(
    load_model=load_causal_lm,
    make_trainable=train_on_text,
    trainer=SharedDPOTrainer,
    score=score,
    predict=predict,
    shares_prefixes=True,
    warnings=warn_of_unlikely_chosen_answers,
)
