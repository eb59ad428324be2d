"""The recipe for full-duplex speech dialogue."""

import hashlib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from .base import FROM_SCRATCH, DataSettings, EvaluateSettings, Recipe, TrainSettings
from .fields import NamesOrCode, OptionalLocation, Settings
from .methods import CardTask, MethodInfo, register

MAX_CODEBOOKS = 32
STREAM_METRICS = tuple(
    f"{stream}_{frames}_{kind}"
    for stream in ("user_text", "machine_text", "codes")
    for frames in ("speech", "silence")
    for kind in ("loss", "accuracy")
)


def head_names(codebooks: int) -> list[str]:
    return ["user_text", "machine_text", *(f"codebook_{number}" for number in range(1, codebooks + 1))]


class SpeechDataSettings(DataSettings):
    max_length: int | None = Field(
        1024,
        ge=8,
        description="The most frames of 80 ms in a row. A longer recording is cut into windows; a longer prepared row "
        "is truncated. null means the model's limit, and windows of 1024.",
    )
    max_not_aligned: float = Field(0.5, gt=0, description="Keep the rows whose `not_aligned_percentage` is under this.")
    mute_user: bool = Field(True, description="Zero the user's audio over each frame in which the machine speaks.")
    machine_speaker: str = Field(
        "SPEAKER_MAIN", description="The machine's name in a recording's alignments. Any other speaker is the user."
    )
    codec: OptionalLocation = Field(
        "kyutai/mimi",
        description="The Mimi model that encodes recordings and makes `predict`'s WAV: a Hub id or a folder. It is "
        "fetched only for those two. null for none.",
    )
    codebooks: int | None = Field(
        None, ge=1, le=MAX_CODEBOOKS, description="Codes in a frame. Default: as in the prepared rows, or 8."
    )
    codebook_size: int | None = Field(
        None, ge=2, le=2**16, description="Entries in a codebook. Default: the codec's for recordings, or 2048."
    )


class LossWeights(Settings):
    user_text: float = Field(1.0, ge=0, description="The weight of the user's transcript.")
    machine_text: float = Field(1.0, ge=0, description="The weight of the machine's text.")
    codebooks: list[Annotated[float, Field(ge=0)]] = Field(
        default_factory=lambda: [1.0],
        min_length=1,
        description="The weight of each codebook, in order. The last value holds for the codebooks after it.",
    )

    def by_head(self, codebooks: int) -> list[float]:
        return [self.user_text, self.machine_text, *(self.codebooks + self.codebooks[-1:] * codebooks)[:codebooks]]


class SpeechTrainSettings(TrainSettings):
    loss_weights: LossWeights = Field(
        default_factory=LossWeights, description="The loss is the sum of each head's loss times its weight."
    )


class SpeechEvaluateSettings(EvaluateSettings):
    metrics: NamesOrCode = Field(
        default_factory=lambda: ["exact_match"],
        description="Metrics of the text that the machine generates from the audio alone: exact_match, or your own as "
        "module:function. Each stream's loss and accuracy, and turn taking, are always scored.",
    )
    max_rows: int = Field(100, ge=1, description="Score a fixed sample of at most this many test rows.")


@register
class SpeechRecipe(Recipe):
    """Full-duplex speech dialogue."""

    # The audio layers start at random, so even a full fine-tune needs more than a text model's rate.
    learning_rates = (5e-4, 1e-4)
    info = MethodInfo(
        task=CardTask("audio-to-audio", "DuplexModel", module="tuneyard.models.duplex"),
        metrics=("loss", "turn_taking_accuracy", *STREAM_METRICS),
        optional_metrics=("exact_match",),
        lower_is_better=(
            "loss",
            *(name for name in STREAM_METRICS if name.endswith("_loss")),
            *(f"{name}_speech_loss" for name in head_names(MAX_CODEBOOKS)[2:]),
        ),
        column_hints={"path": "path audio wav recording file"},
    )
    built_in_models = (FROM_SCRATCH,)

    method: Literal["speech"] = Field("speech", description="The training method.")
    data: SpeechDataSettings = Field(description="The rows.")
    train: SpeechTrainSettings = Field(default_factory=SpeechTrainSettings, description="The optimisation.")
    evaluate: SpeechEvaluateSettings = Field(
        default_factory=SpeechEvaluateSettings, description="How models are scored."
    )

    def data_identity(self) -> dict[str, Any]:
        identity = super().data_identity()
        codec = Path(self.data.codec or "")
        if codec.is_absolute() and codec.is_dir():
            identity["data"]["codec"] = [_digest(file) for file in sorted(codec.iterdir()) if file.is_file()]
        return identity

    def scoring_identity(self) -> dict[str, Any]:
        return super().scoring_identity() | {
            "loss_weights": self.train.loss_weights.model_dump(),
            "mute_user": self.data.mute_user,
            "codec": self.data.codec,
        }

    @model_validator(mode="after")
    def _train_a_built_in_model_whole(self) -> Self:
        if self.model.name in self.built_in_models:
            if self.model.adapter or self.model.quantization != "none":
                raise ValueError(
                    "a model from scratch starts at random. Leave out model.adapter and model.quantization"
                )
            # An adapter on random weights that are saved nowhere could not be loaded again.
            self.lora = self.lora.model_copy(update={"enabled": False})
        return self


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
