"""The recipe for image+text SFT."""

from importlib.util import find_spec
from typing import Any, Literal

from pydantic import Field

from .base import ModelSettings, Recipe
from .chat import ANSWER_HINTS, ANSWER_METRICS, ChatDataSettings, GenerationSettings
from .fields import NamesOrCode
from .methods import CardTask, MethodInfo, register

DEFAULT_PIXELS = 512 * 512


class VisionModelSettings(ModelSettings):
    freeze_vision: bool = Field(
        True, description="Train the language model alone. false also trains the vision tower and its projector."
    )


class ImageDataSettings(ChatDataSettings):
    max_pixels: int = Field(
        DEFAULT_PIXELS,
        ge=64 * 64,
        description="The largest image that the model sees, in pixels. This limits its tokens. Larger images are "
        "scaled down, in training and by the saved processor.",
    )


class ImageEvaluateSettings(GenerationSettings):
    metrics: NamesOrCode = Field(
        default_factory=lambda: ["exact_match"],
        description="Metrics of generated answers: any of SFT's, valid_svg, pixel_similarity, or your own "
        "as module:function. With the svg extra, SVG answers always get the two SVG metrics. With an empty list, only "
        "a few sample answers are generated.",
    )
    validation_rows: int = Field(
        0, ge=0, le=256, description="Also generate answers for this many rows at each validation, and log the metrics."
    )


SVG_METRICS = ("valid_svg", "pixel_similarity")


def can_render_svg() -> bool:
    """Whether the `svg` extra is installed."""
    return find_spec("resvg_py") is not None


@register
class VLMRecipe(Recipe):
    """Supervised fine-tuning of a vision-language model on images and text."""

    info = MethodInfo(
        task=CardTask("image-text-to-text", "AutoModelForImageTextToText", "AutoProcessor"),
        metrics=("loss", "perplexity", "token_accuracy"),
        optional_metrics=(*ANSWER_METRICS, *SVG_METRICS),
        own_metrics={name: f"tuneyard.methods.vlm.svg:{name}" for name in SVG_METRICS},
        # They pass over any row whose reference is not SVG.
        unasked_metrics=lambda: SVG_METRICS if can_render_svg() else (),
        column_hints={"image": "image picture photo img file path", "completion": ANSWER_HINTS},
    )

    method: Literal["vlm"] = Field("vlm", description="The training method.")
    model: VisionModelSettings = Field(description="The model to start from.")
    data: ImageDataSettings = Field(description="The rows.")
    evaluate: ImageEvaluateSettings = Field(default_factory=ImageEvaluateSettings, description="How models are scored.")

    def scoring_identity(self) -> dict[str, Any]:
        return super().scoring_identity() | {"renders_svg": can_render_svg()}
