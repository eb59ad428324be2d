"""The recipe for direct preference optimisation."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from .base import GateSettings, Recipe
from .chat import ANSWER_METRICS, PROMPT_HINTS, TEXT_GENERATION, ChatDataSettings, GenerationSettings
from .fields import NamesOrCode, OptionalLocation, Settings
from .methods import MethodInfo, register

REFERENCE = "dpo.reference"

# Those of TRL's losses that are a mean over pairs.
LossType = Literal[
    "sigmoid",
    "sigmoid_norm",
    "hinge",
    "ipo",
    "robust",
    "udpo",
    "exo_pair",
    "nca_pair",
    "bco_pair",
    "sppo_hard",
    "apo_zero",
    "apo_down",
    "discopop",
]
_BATCH_DEPENDENT = {
    "aot": "sorts the pairs of a micro-batch",
    "aot_unpaired": "sorts the answers of a micro-batch",
    "sft": "averages over the tokens of a micro-batch",
}
_SMOOTHED = ("sigmoid", "robust", "udpo", "exo_pair")


class DPOSettings(Settings):
    beta: float = Field(0.1, gt=0, description="A higher value keeps the model closer to the reference model.")
    loss_type: LossType = Field("sigmoid", description="The loss, by its name in TRL. sigmoid is plain DPO.")
    label_smoothing: float = Field(
        0.0,
        ge=0,
        lt=0.5,
        description="The share of pairs that you expect to be labelled wrongly. For sigmoid, robust, udpo and "
        "exo_pair.",
    )
    reference: OptionalLocation = Field(
        None,
        description="The frozen reference model: a Hub id, a folder or an earlier run. It is a whole model, or an "
        "adapter of `model.name`. Default: the starting model, with `model.adapter`.",
    )

    @field_validator("loss_type", mode="before")
    @classmethod
    def _one_loss_of_pairs(cls, value: Any) -> Any:
        names = value if isinstance(value, list) else [value]  # TRL's own setting is a list
        for name in map(str, names):
            if name in _BATCH_DEPENDENT:
                raise ValueError(
                    f"{name} {_BATCH_DEPENDENT[name]}, so its value would depend on how a step is cut to fit the "
                    "memory. Choose another loss, such as sigmoid"
                )
        if len(names) != 1:
            raise ValueError("losses cannot be combined. Name one")
        return names[0]

    @model_validator(mode="after")
    def _smoothing_fits_the_loss(self) -> Self:
        if self.label_smoothing and self.loss_type not in _SMOOTHED:
            raise ValueError(
                f"label_smoothing has no effect on {self.loss_type}. Remove it, or choose from {', '.join(_SMOOTHED)}"
            )
        if self.loss_type == "exo_pair" and not self.label_smoothing:
            raise ValueError("exo_pair needs label_smoothing above 0. Try 0.001")
        return self


class DPOEvaluateSettings(GenerationSettings):
    metrics: NamesOrCode = Field(
        default_factory=list,
        description="Metrics of a generated answer against the chosen one: any of SFT's, or your own as "
        "module:function. With none, answers are generated for a sample of the test rows only.",
    )


class DPOGateSettings(GateSettings):
    metric: str = Field(
        "preference_accuracy", description="The metric that the gate compares. A significantly worse model is refused."
    )


@register
class DPORecipe(Recipe):
    """Direct preference optimisation."""

    learning_rates = (2e-5, 1e-6)
    info = MethodInfo(
        task=TEXT_GENERATION,
        metrics=("preference_accuracy", "reward_accuracy", "reward_margin", "loss", "chosen_log_probability"),
        optional_metrics=ANSWER_METRICS,
        undirected=("rejected_log_probability", "answer_length"),
        column_hints={
            "prompt": PROMPT_HINTS,
            "chosen": "chosen preferred accepted good better winner",
            "rejected": "rejected bad worse loser",
        },
    )

    method: Literal["dpo"] = Field("dpo", description="The training method.")
    data: ChatDataSettings = Field(description="The preference pairs.")
    dpo: DPOSettings = Field(default_factory=DPOSettings, description="The loss and its reference model.")
    evaluate: DPOEvaluateSettings = Field(default_factory=DPOEvaluateSettings, description="How models are scored.")
    gate: DPOGateSettings = Field(default_factory=DPOGateSettings, description="What a model must pass to be released.")

    def other_models(self) -> dict[str, str]:
        return {REFERENCE: self.dpo.reference} if self.dpo.reference else {}

    def scoring_identity(self) -> dict[str, Any]:
        return super().scoring_identity() | {"beta": self.dpo.beta}
