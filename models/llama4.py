"""Gives Llama 4 a `base_model` that returns hidden states, as other families have and as the output head needs."""

from functools import partial
from typing import Any


def expose_body(model: Any) -> None:
    """In transformers, `base_model` of both its classes is the whole model. Does nothing to any other family."""
    if model.config.model_type not in ("llama4", "llama4_text") or model.base_model is not model:
        return
    text = getattr(model, "language_model", model)
    text.base_model_prefix = "model"
    if text is not model:
        # Not as a child module, whose weights would be saved under a second name.
        vars(model)[model.base_model_prefix] = text.model
        text.model.register_forward_pre_hook(partial(_embed_images, model), with_kwargs=True)


def _embed_images(model: Any, body: Any, args: Any, inputs: dict[str, Any]) -> Any:
    """What the whole model does before it calls the body."""
    pixels, encoded = inputs.pop("pixel_values", None), inputs.pop("mm_encoder_outputs", None)
    if pixels is not None or encoded:
        ids = inputs.pop("input_ids")
        output = encoded["image"] if encoded else model.get_image_features(pixel_values=pixels, return_dict=True)
        embeddings = model.get_input_embeddings()(ids)
        features = output.pooler_output.flatten(0, -2).to(embeddings)
        places = model.get_placeholder_mask(ids, inputs_embeds=embeddings, image_features=features)
        inputs["inputs_embeds"] = embeddings.masked_scatter(places, features)
    return args, inputs
