"""The recipe for supervised fine-tuning on chats and plain text."""

from typing import Literal

from pydantic import Field

from .base import Recipe
from .chat import ANSWER_HINTS, ANSWER_METRICS, PROMPT_HINTS, TEXT_GENERATION, ChatDataSettings, GenerationSettings
from .methods import MethodInfo, register


@register
class SFTRecipe(Recipe):
    """Supervised fine-tuning on chats or plain text."""

    info = MethodInfo(
        task=TEXT_GENERATION,
        metrics=("loss", "perplexity", "token_accuracy"),
        optional_metrics=ANSWER_METRICS,
        column_hints={"prompt": PROMPT_HINTS, "completion": ANSWER_HINTS},
    )
    splits_text = True

    method: Literal["sft"] = Field("sft", description="The training method.")
    data: ChatDataSettings = Field(description="The rows.")
    evaluate: GenerationSettings = Field(default_factory=GenerationSettings, description="How models are scored.")
