"""The recipe for a reward model."""

from typing import Literal

from pydantic import Field

from .base import EvaluateSettings, Recipe
from .chat import ChatDataSettings
from .dpo import DPOGateSettings, DPORecipe
from .fields import NamesOrCode
from .methods import CardTask, MethodInfo, register

SCORES_TEXT = CardTask("text-classification", "AutoModelForSequenceClassification")
RewardGateSettings = DPOGateSettings  # a released name


class RewardEvaluateSettings(EvaluateSettings):
    metrics: NamesOrCode = Field(
        default_factory=list,
        description="Your own metrics, as module:function. Each gets the answer that the model prefers, and the "
        "chosen one as its reference.",
    )


@register
class RewardRecipe(Recipe):
    """A reward model, which gives an answer a score."""

    learning_rates = (2e-4, 1e-5)
    info = MethodInfo(
        task=SCORES_TEXT,
        metrics=("preference_accuracy", "loss"),
        undirected=("score_margin", "longer_answer_accuracy"),
        column_hints=DPORecipe.info.column_hints,
    )

    method: Literal["reward"] = Field("reward", description="The training method.")
    data: ChatDataSettings = Field(description="The preference pairs.")
    evaluate: RewardEvaluateSettings = Field(
        default_factory=RewardEvaluateSettings, description="How models are scored."
    )
    gate: DPOGateSettings = Field(default_factory=DPOGateSettings, description="What a model must pass to be released.")
