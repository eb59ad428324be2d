"""The recipe for masked-LM pre-training."""

from typing import Literal

from pydantic import Field

from .base import Recipe


class MLMRecipe(Recipe):
    """Masked-LM pre-training."""

    method: Literal["mlm"] = Field("mlm", description="The training method.")
