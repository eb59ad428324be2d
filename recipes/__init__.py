"""The typed settings: one recipe class a method, and the way to read one from a file."""

from .base import Recipe
from .loading import load_recipe
from .sft import SFTRecipe

__all__ = ["Recipe", "SFTRecipe", "load_recipe"]
