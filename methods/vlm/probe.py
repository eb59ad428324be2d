"""Finds out, without weights, whether the inputs that we make for a model are the ones that its processor makes."""

import inspect
import logging
from typing import Any

import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from ...data.chat.tokens import token_ids
from .inputs import TOKEN_TYPES, blank_image, image_inputs, image_marks

logger = logging.getLogger(__name__)


def class_obstacle(config: Any) -> str | None:
    """Why the model of this config cannot be trained on images."""
    if config.is_encoder_decoder:
        return "it is an encoder-decoder model"
    model_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    # transformers gives this argument to the models that put an image's features in the places of its tokens.
    if "mm_encoder_outputs" not in inspect.signature(model_class.forward).parameters:
        return "it does not read an image as tokens of its prompt"
    return None


def processor_obstacle(processor: Any) -> str | None:
    """Compare a row of three images, put together from its parts, with what the processor makes of the whole row."""
    if not getattr(processor, "image_token", None):
        return "its processor has no token for an image"
    images = [blank_image((96, 64), 40), blank_image((64, 160), 120), blank_image((96, 64), 200)]
    text = "Is {} darker than {} and {}?"
    try:
        whole = processor(
            images=[images],
            text=[text.format(*[processor.image_token] * 3)],
            add_special_tokens=False,
            return_tensors="pt",
        )
        # The encoder expands each size of image once.
        first, second = (image_inputs(processor, [image]).expansions[0] for image in images[:2])
        ids = torch.tensor([token_ids(processor.tokenizer, text.format(first, second, first))])
        made = image_inputs(processor, images)
        ours = made.tensors | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        ours |= dict.fromkeys(made.token_types, image_marks(processor, ids))
    except (ValueError, TypeError, KeyError, IndexError, AttributeError, RuntimeError) as error:
        logger.debug("The probe failed", exc_info=True)
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
        return f"its processor fails on a row with images ({type(error).__name__}: {cause})"
    for name, expected in whole.items():
        if name in TOKEN_TYPES and name not in ours and not expected.any():
            continue
        if name not in ours or not torch.equal(ours[name], torch.as_tensor(expected)):
            return f"the {name} of a row depend on more than its tokens and each of its images"
    return None
