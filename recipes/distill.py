"""The recipe for distillation."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, WrapValidator, field_validator, model_validator

from ..errors import UserError
from .base import GateSettings, Recipe
from .chat import ANSWER_HINTS, ANSWER_METRICS, PROMPT_HINTS, TEXT_GENERATION, ChatDataSettings, GenerationSettings
from .fields import NameOrCode, NamesOrCode, OptionalLocation, Settings
from .methods import MethodInfo, register
from .mistakes import nearest
from .user_code import deep_code_identity

TEACHER = "distill.teacher"
TEACHER_LOSS, TEACHER_MATCH = "teacher_loss", "teacher_match"
# The keys that act only where the teacher's distribution is matched.
MATCHING_KEYS = ("on_policy", "beta", "temperature")
_FILTERS = tuple(name for name in ANSWER_METRICS if name != "macro_f1")


def is_endpoint(name: str) -> bool:
    return bool(re.search("https?://", name, re.IGNORECASE))


def _or_endpoint(value: Any, as_location: Any) -> Any:
    if not isinstance(value, str) or not is_endpoint(value):
        return as_location(value)
    if re.search("[@?#]", value.partition("://")[2]):
        raise ValueError("this is a URL with a password, a ? or a #. Put the key in the environment instead")
    return value


class DistillSettings(Settings):
    teacher: Annotated[OptionalLocation, WrapValidator(_or_endpoint)] = Field(
        None,
        description="Required. The model to learn from: a Hub id, a folder, a run, or an endpoint as NAME@URL.",
    )
    system_prompt: str | None = Field(
        None, description="The teacher's system prompt, in place of the row's. The student never sees it."
    )
    max_new_tokens: int = Field(512, ge=1, description="The longest answer that the student or the teacher writes.")
    on_policy: float = Field(
        1.0,
        ge=0,
        le=1,
        description="The share of rows that the student answers itself. The other rows use their reference answer. A "
        "row without one is always sampled.",
    )
    beta: float = Field(
        1.0,
        ge=0,
        le=1,
        description="The divergence: 0 is the forward KL, 1 is the reverse KL, and values in between give the "
        "Jensen-Shannon divergence.",
    )
    temperature: float = Field(1.0, gt=0, description="The temperature of the samples and of both distributions.")
    filter: NameOrCode = Field(
        None,
        description="Have the teacher write the answers, and train only on those that pass this metric: a built-in "
        "name, judge, or module:function.",
    )
    filter_floor: float = Field(
        1.0, description="The worst value of `filter` that passes. For a metric where lower is better, it is a maximum."
    )

    @field_validator("filter")
    @classmethod
    def _known_filter(cls, name: str | None) -> str | None:
        if name is not None and ":" not in name and name not in _FILTERS:
            choices = ", ".join((*_FILTERS, "module:function for your own"))
            raise ValueError(f'there is no filter "{name}".{nearest(name, _FILTERS)} Choose from {choices}')
        return name

    @model_validator(mode="after")
    def _nothing_is_idle(self) -> Self:
        changed = self.model_dump(exclude_defaults=True)
        if "filter_floor" in changed and not self.filter:
            raise ValueError("filter_floor needs filter. Name a metric, or leave it out")
        if (self.filter or is_endpoint(self.teacher or "")) and (
            idle := [key for key in MATCHING_KEYS if key in changed]
        ):
            why = "With a filter" if self.filter else "At an endpoint"
            raise ValueError(f"{why}, the teacher writes the answers, so {idle[0]} has no effect. Leave it out")
        return self


class DistillEvaluateSettings(GenerationSettings):
    metrics: NamesOrCode = Field(
        default_factory=lambda: [TEACHER_MATCH, "exact_match"],
        description="Metrics of generated answers: teacher_match, any of SFT's, or your own as module:function. "
        "teacher_loss is always scored, and so is the loss on any reference.",
    )
    max_new_tokens: int | None = Field(
        None, ge=1, description="The longest answer to generate. Default: `distill.max_new_tokens`."
    )


class DistillGateSettings(GateSettings):
    metric: str = Field(
        TEACHER_LOSS, description="The metric that the gate compares. A significantly worse model is refused."
    )


@register
class DistillRecipe(Recipe):
    """Distillation: a student learns from a teacher."""

    standalone_models = (TEACHER,)
    info = MethodInfo(
        task=TEXT_GENERATION,
        metrics=(TEACHER_LOSS, "loss"),
        optional_metrics=(TEACHER_MATCH, *ANSWER_METRICS),
        lower_is_better=(TEACHER_LOSS, "loss"),
        column_hints={"prompt": PROMPT_HINTS, "completion": ANSWER_HINTS},
    )

    method: Literal["distill"] = Field("distill", description="The training method.")
    data: ChatDataSettings = Field(description="The prompts.")
    distill: DistillSettings = Field(
        default_factory=DistillSettings, description="The teacher, and how the student learns from it."
    )
    evaluate: DistillEvaluateSettings = Field(
        default_factory=DistillEvaluateSettings, description="How models are scored."
    )
    gate: DistillGateSettings = Field(
        default_factory=DistillGateSettings, description="What a model must pass to be released."
    )

    @property
    def teacher(self) -> str:
        """A recipe that only reads rows has none."""
        if not self.distill.teacher:
            raise UserError(f"{TEACHER} is missing. Name a Hub id, a folder, a run, or an endpoint as NAME@URL.")
        return self.distill.teacher

    @property
    def answer_limit(self) -> int:
        return self.evaluate.max_new_tokens or self.distill.max_new_tokens

    @property
    def asks_teacher_about_sets(self) -> bool:
        """Of the sets that are scored without generating."""
        return any(one.metric == TEACHER_LOSS for one in self.evaluate.sets.values())

    @model_validator(mode="after")
    def _judge_grades_the_test_rows(self) -> Self:
        if self.distill.filter == "judge" and "judge" not in self.evaluate.metrics:
            self.evaluate.metrics = [*self.evaluate.metrics, "judge"]
        return self

    def other_models(self) -> dict[str, str]:
        return {} if is_endpoint(self.teacher) else {TEACHER: self.teacher}

    def data_identity(self) -> dict[str, Any]:
        return super().data_identity() | {"answers": self.distill.max_new_tokens}

    def weights_identity(self) -> dict[str, Any]:
        settings = self.distill.model_dump(exclude_defaults=True)
        if self.distill.filter == "judge":
            judge = self.evaluate.judge
            settings["filter"] = judge and judge.model_dump(exclude={"key_block"}, exclude_defaults=True)
        elif self.distill.filter:
            settings["filter"] = deep_code_identity(self.distill.filter)
        return {"distill": settings}

    def scoring_identity(self) -> dict[str, Any]:
        asked = self.distill.model_dump(include={"teacher", "system_prompt", "max_new_tokens"})
        return super().scoring_identity() | {"distill": asked, "sets": self.asks_teacher_about_sets}
