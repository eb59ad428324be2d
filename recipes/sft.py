"""The recipe for supervised fine-tuning on chats and plain text."""

from typing import Literal

from pydantic import Field

from .base import Recipe
from .chat import ChatDataSettings, GenerationSettings


class SFTRecipe(Recipe):
    """Supervised fine-tuning on chats or plain text."""

    method: Literal["sft"] = Field("sft", description="The training method.")
    data: ChatDataSettings = Field(description="The rows.")
    evaluate: GenerationSettings = Field(default_factory=GenerationSettings, description="How models are scored.")
