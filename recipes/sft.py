"""The recipe for supervised fine-tuning on chats and plain text."""

from typing import Literal

from pydantic import Field

from .base import Recipe
from .chat import ChatDataSettings, GenerationSettings


class SFTRecipe(Recipe):
    """Supervised fine-tuning on chats or plain text."""

    fixed_metrics = ("loss", "perplexity", "token_accuracy")
    optional_metrics = ("exact_match", "valid_json", "stop_rate")

    method: Literal["sft"] = Field("sft", description="The training method.")
    data: ChatDataSettings = Field(description="The rows.")
    evaluate: GenerationSettings = Field(default_factory=GenerationSettings, description="How models are scored.")
