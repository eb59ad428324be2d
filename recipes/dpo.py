"""The recipe for direct preference optimisation."""

from typing import Literal

from pydantic import Field

from .base import Recipe


class DPORecipe(Recipe):
    """Direct preference optimisation."""

    method: Literal["dpo"] = Field("dpo", description="The training method.")
