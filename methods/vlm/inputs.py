"""What any processor makes of images: the text that stands for each, their tensors, and the marks on their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

# Qwen numbers an image's tokens by row and column, and Gemma lets them all see each other. Without these marks,
# both silently treat the tokens as text.
TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
TEXT_INPUTS = ("input_ids", "attention_mask", *TOKEN_TYPES)


@dataclass(frozen=True)
class ImageInputs:
    tensors: dict[str, Tensor]  # the pixels, and what describes them
    expansions: list[str]  # the text that stands for each image
    token_types: list[str]  # the inputs that mark image tokens


def image_inputs(processor: Any, images: Sequence[Image.Image]) -> ImageInputs:
    """As if all stood in one row. A model fills a batch's image tokens in reading order, whatever their rows."""
    output = processor(
        images=[list(images)],
        text=[" ".join([processor.image_token] * len(images))],
        return_text_replacement_offsets=True,
        images_kwargs={"return_tensors": "pt"},
    )
    return ImageInputs(
        tensors={name: one for name, one in output.items() if isinstance(one, Tensor) and name not in TEXT_INPUTS},
        expansions=[place["replacement"] for place in output["text_replacement_offsets"][0]],
        token_types=[name for name in TOKEN_TYPES if name in output and torch.as_tensor(output[name]).any()],
    )


def image_marks(processor: Any, input_ids: Tensor) -> Tensor:
    return torch.isin(input_ids, torch.tensor(processor.image_token_ids)).long()


def blank_image(size: tuple[int, int] = (64, 64), shade: int = 128) -> Image.Image:
    return Image.new("RGB", size, (shade,) * 3)
