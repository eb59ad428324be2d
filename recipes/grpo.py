"""The recipe for group relative policy optimisation."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from .base import GateSettings, Recipe
from .chat import ANSWER_HINTS, ANSWER_METRICS, PROMPT_HINTS, TEXT_GENERATION, ChatDataSettings, GenerationSettings
from .fields import NamesOrCode, Settings
from .methods import MethodInfo, register
from .mistakes import nearest
from .user_code import deep_code_identity

REWARD = "reward"
LossType = Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"]
# macro_f1 is a function of all rows, so one answer has none.
_BUILT_IN_REWARDS = tuple(name for name in ANSWER_METRICS if name != "macro_f1")


class GRPOSettings(Settings):
    rewards: NamesOrCode = Field(
        default_factory=lambda: ["exact_match"],
        min_length=1,
        description="What scores an answer: built-in metrics, judge, reward-model:NAME, or your own as "
        "module:function. A function may have a metric's signature or TRL's.",
    )
    reward_weights: list[float] = Field(
        default_factory=list, description="A weight for each of `rewards`, in their order. Default: 1 each."
    )
    num_generations: int = Field(8, ge=2, description="Answers sampled for each prompt.")
    max_new_tokens: int = Field(512, ge=1, description="The longest answer to sample, with its tools' output.")
    temperature: float = Field(1.0, gt=0, description="The sampling temperature. Higher explores more.")
    beta: float = Field(
        0.0,
        ge=0,
        description="The weight of a KL penalty that keeps the model close to the starting model; 0 for none.",
    )
    loss_type: LossType = Field("dapo", description="The loss, by its name in TRL.")
    scale_rewards: Literal["group", "batch", "none"] = Field(
        "group",
        description="Divide advantages by the standard deviation of the rewards in their group, or in the whole step "
        "(batch), or not at all (none).",
    )
    mask_truncated_completions: bool = Field(False, description="Do not train on answers that were truncated.")
    tools: NamesOrCode = Field(
        default_factory=list, description="Python functions that the model may call, each as module:function."
    )
    timeout: float = Field(300, gt=0, description="The seconds that one call of a reward or a tool may take.")

    @property
    def weights(self) -> dict[str, float]:
        """By entry of `rewards`."""
        return dict(zip(self.rewards, self.reward_weights or [1.0] * len(self.rewards), strict=True))

    @field_validator("rewards")
    @classmethod
    def _known_rewards(cls, rewards: list[str]) -> list[str]:
        for name in rewards:
            if ":" not in name and name not in _BUILT_IN_REWARDS:
                choices = ", ".join((*_BUILT_IN_REWARDS, "reward-model:NAME", "module:function for your own"))
                raise ValueError(
                    f'there is no reward "{name}".{nearest(name, _BUILT_IN_REWARDS)} Choose from {choices}'
                )
        return rewards

    @field_validator("rewards", "tools")
    @classmethod
    def _distinct_names(cls, references: list[str]) -> list[str]:
        names = [reference.rpartition(":")[2] for reference in references]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f'two of them are called "{twice}". Remove or rename one')
        return references

    @field_validator("reward_weights", mode="before")
    @classmethod
    def _one_weight_alone(cls, value: Any) -> Any:
        return [value] if isinstance(value, int | float) else value

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _as_trl_spells_it(cls, value: Any) -> Any:
        return ("group" if value else "none") if value is None or isinstance(value, bool) else value

    @model_validator(mode="after")
    def _a_weight_each(self) -> Self:
        given, needed = len(self.reward_weights), len(self.rewards)
        if given and given != needed:
            raise ValueError(f"there are {needed} rewards and {given} reward_weights. Give one weight for each reward")
        if not any(self.weights.values()):
            raise ValueError("every one of reward_weights is 0, so nothing would be learned. Raise one")
        return self


class GRPOEvaluateSettings(GenerationSettings):
    metrics: NamesOrCode = Field(
        default_factory=lambda: [REWARD],
        description="Metrics beside the reward, which is always scored: loss, any of SFT's, or your own as "
        "module:function.",
    )
    max_new_tokens: int | None = Field(
        None, ge=1, description="The longest answer to generate. Default: `grpo.max_new_tokens`."
    )

    @field_validator("metrics")
    @classmethod
    def _reward_first(cls, metrics: list[str]) -> list[str]:
        return list(dict.fromkeys([REWARD, *metrics]))


class GRPOGateSettings(GateSettings):
    metric: str = Field(
        REWARD, description="The metric that the gate compares. A significantly worse model is refused."
    )


@register
class GRPORecipe(Recipe):
    """Group relative policy optimisation."""

    learning_rates = (2e-5, 1e-6)
    info = MethodInfo(
        task=TEXT_GENERATION,
        metrics=("loss",),
        optional_metrics=(REWARD, *ANSWER_METRICS),
        undirected=("answer_length",),
        column_hints={"prompt": PROMPT_HINTS, "completion": f"{ANSWER_HINTS} reference solution"},
    )

    method: Literal["grpo"] = Field("grpo", description="The training method.")
    data: ChatDataSettings = Field(description="The prompts.")
    grpo: GRPOSettings = Field(default_factory=GRPOSettings, description="The rewards, the sampling and the loss.")
    evaluate: GRPOEvaluateSettings = Field(default_factory=GRPOEvaluateSettings, description="How models are scored.")
    gate: GRPOGateSettings = Field(
        default_factory=GRPOGateSettings, description="What a model must pass to be released."
    )

    @property
    def answer_limit(self) -> int:
        return self.evaluate.max_new_tokens or self.grpo.max_new_tokens

    @property
    def gates_on_loss(self) -> bool:
        return "loss" in (self.gate.metric, *self.gate.floors)

    def parts_of(self, metric: str) -> list[str]:
        return self.grpo.rewards if metric == REWARD else []

    def data_identity(self) -> dict[str, Any]:
        settings = self.grpo
        return super().data_identity() | {
            "rollouts": [settings.num_generations, settings.max_new_tokens, self._tools()]
        }

    def weights_identity(self) -> dict[str, Any]:
        plain = self.grpo.model_dump(exclude={"rewards", "reward_weights", "tools", "timeout"}, exclude_defaults=True)
        return {"grpo": plain | {"rewards": self._rewards(), "tools": self._tools()}}

    def scoring_identity(self) -> dict[str, Any]:
        ours = [self._rewards(), self._tools(), self.answer_limit, self.gates_on_loss]
        return super().scoring_identity() | {"grpo": ours}

    def _rewards(self) -> list[Any]:
        judge = self.evaluate.judge and self.evaluate.judge.model_dump(exclude={"key_block"}, exclude_defaults=True)
        weights = self.grpo.weights.items()
        return [[judge if name == "judge" else deep_code_identity(name), weight] for name, weight in weights]

    def _tools(self) -> list[str]:
        return list(map(deep_code_identity, self.grpo.tools))

    @model_validator(mode="after")
    def _judge_grades_the_test_rows(self) -> Self:
        if "judge" in self.grpo.rewards and "judge" not in self.evaluate.metrics:
            self.evaluate.metrics = [*self.evaluate.metrics, "judge"]
        return self
