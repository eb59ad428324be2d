"""The recipe for image+text SFT."""

from typing import Literal

from pydantic import Field

from .base import Recipe


class VLMRecipe(Recipe):
    """Image+text SFT."""

    method: Literal["vlm"] = Field("vlm", description="The training method.")
