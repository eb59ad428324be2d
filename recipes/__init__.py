"""The typed settings: one recipe class a method, and the way to read one from a file.

Importing a recipe class here registers its method.
"""

from .base import Recipe
from .distill import DistillRecipe
from .dpo import DPORecipe
from .grpo import GRPORecipe
from .kto import KTORecipe
from .loading import load_recipe
from .mlm import MLMRecipe
from .reward import RewardRecipe
from .sft import SFTRecipe
from .speech import SpeechRecipe
from .vlm import VLMRecipe

__all__ = [
    "DPORecipe",
    "DistillRecipe",
    "GRPORecipe",
    "KTORecipe",
    "MLMRecipe",
    "Recipe",
    "RewardRecipe",
    "SFTRecipe",
    "SpeechRecipe",
    "VLMRecipe",
    "load_recipe",
]
