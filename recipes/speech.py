"""The recipe for full-duplex speech dialogue."""

from typing import Literal

from pydantic import Field

from .base import Recipe


class SpeechRecipe(Recipe):
    """Full-duplex speech dialogue."""

    method: Literal["speech"] = Field("speech", description="The training method.")
