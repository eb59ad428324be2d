"""The recipe for KTO, which learns from single answers with a thumbs up or down."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from .base import Recipe
from .chat import ANSWER_METRICS, PROMPT_HINTS, TEXT_GENERATION, ChatDataSettings, GenerationSettings
from .dpo import DPOGateSettings
from .fields import NamesOrCode, Settings
from .methods import MethodInfo, register

_BALANCED = "With neither weight set, all thumbs up weigh as much as all thumbs down. With one, the other is 1."


class KTOSettings(Settings):
    beta: float = Field(0.1, gt=0, description="A higher value keeps the model closer to the starting model.")
    desirable_weight: float | None = Field(None, gt=0, description=f"The weight of a thumbs up. {_BALANCED}")
    undesirable_weight: float | None = Field(None, gt=0, description="The weight of a thumbs down.")


class KTOEvaluateSettings(GenerationSettings):
    metrics: NamesOrCode = Field(
        default_factory=list,
        description="Metrics of a generated answer: any of SFT's but macro_f1, or your own as module:function. Only "
        "an answer with a thumbs up is a reference. With none, answers are generated for a few test rows only.",
    )


@register
class KTORecipe(Recipe):
    """Kahneman-Tversky optimisation, on answers with a thumbs up or down."""

    learning_rates = (2e-5, 1e-6)
    info = MethodInfo(
        task=TEXT_GENERATION,
        metrics=("preference_accuracy", "reward_accuracy", "reward_margin", "loss", "chosen_log_probability"),
        # A thumbs down does not say what the right class was.
        optional_metrics=tuple(name for name in ANSWER_METRICS if name != "macro_f1"),
        undirected=("rejected_log_probability",),
        column_hints={
            "prompt": PROMPT_HINTS,
            "completion": "completion answer response reply output assistant bot agent",
            "label": "thumb vote liked like helpful desirable rating label verdict feedback good score",
        },
    )

    method: Literal["kto"] = Field("kto", description="The training method.")
    data: ChatDataSettings = Field(description="The answers, each with a thumbs up or down.")
    kto: KTOSettings = Field(default_factory=KTOSettings, description="The loss.")
    evaluate: KTOEvaluateSettings = Field(default_factory=KTOEvaluateSettings, description="How models are scored.")
    gate: DPOGateSettings = Field(default_factory=DPOGateSettings, description="What a model must pass to be released.")

    def scoring_identity(self) -> dict[str, Any]:
        return super().scoring_identity() | {"beta": self.kto.beta}

    @model_validator(mode="after")
    def _has_a_baseline(self) -> Self:
        if self.train.batch_size < 2:
            raise ValueError(
                "KTO gives each prompt of a step another row's answer, so train.batch_size must be at least 2. "
                "A larger step needs no more memory"
            )
        return self
