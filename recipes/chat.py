"""The settings that the chat methods share."""

import json
from typing import Any

from pydantic import Field, field_validator

from .base import DataSettings, EvaluateSettings
from .fields import NamesOrCode, PathOrName
from .methods import CardTask


class ChatDataSettings(DataSettings):
    system_prompt: str | None = Field(
        None, description="The system prompt for every dialogue that has none of its own."
    )
    chat_template: PathOrName = Field(
        None, description="A Jinja file to use in place of the model's chat template, or `chatml` for Tuneyard's own."
    )
    template_kwargs: dict[str, Any] = Field(
        default_factory=dict,
        description="Arguments of the chat template, such as `{enable_thinking: false}`. They are saved as the model's "
        "defaults. A row's `chat_template_kwargs` override them.",
    )

    @field_validator("template_kwargs")
    @classmethod
    def _as_json(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        """YAML reads 2026-01-31 as a date, and a template takes it as text."""
        return json.loads(json.dumps(arguments, default=str, allow_nan=False))


class GenerationSettings(EvaluateSettings):
    metrics: NamesOrCode = Field(
        default_factory=lambda: ["exact_match"],
        description="Metrics of generated answers: exact_match, macro_f1, valid_json, json_match, tool_call_match, "
        "chrf, math_match, judge, reward-model:NAME, or your own as module:function. The loss is always scored. With "
        "an empty list, only a few sample answers are generated.",
    )
    max_new_tokens: int | None = Field(
        None,
        ge=1,
        description="The longest answer to generate. Default: about a quarter longer than the longest reference.",
    )


TEXT_GENERATION = CardTask("text-generation", "AutoModelForCausalLM")
ANSWER_METRICS = (
    "exact_match",
    "macro_f1",
    "valid_json",
    "json_match",
    "tool_call_match",
    "tool_name_match",
    "tool_call_parses",
    "chrf",
    "math_match",
    "judge",
    "stop_rate",
)
PROMPT_HINTS = "prompt question query instruction input request message utterance user customer text"
ANSWER_HINTS = "completion answer response reply output target label category intent summary svg caption agent"
