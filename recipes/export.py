"""The settings of the file that a run is converted to."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from .fields import Settings

# llama.cpp's types that need no calibration data, from the largest to the smallest.
Quantization = Literal[
    "f16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_0", "q4_k_m", "q4_k_s", "q4_0", "q3_k_l", "q3_k_m", "q2_k"
]


class ExportSettings(Settings):
    format: Literal["gguf"] | None = Field(
        None, description="Convert the model before the gate, and score the file in llama.cpp and Ollama."
    )
    quantize: Quantization = Field("q8_0", description="The quantisation type, by its name in llama.cpp.")

    @field_validator("format", "quantize", mode="before")
    @classmethod
    def _in_either_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_a_format(self) -> Self:
        if self.format is None and self.quantize != "q8_0":
            raise ValueError("quantize needs format: gguf")
        return self
