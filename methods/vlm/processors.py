"""Loads a vision-language processor, and writes the pixel limit into it so that it is served as it was trained."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, AutoProcessor

from ...data.chat.template import ChatTemplate
from ...errors import UserError
from ...models.tokenizers import cannot_load, fit_to_model, load_tokenizer, set_up_chat
from ...recipes import VLMRecipe
from ...recipes.vlm import DEFAULT_PIXELS
from ...store.records import StartingModel
from ..chat.encoding import trained_turns
from .pixel_limits import limit_pixels
from .probe import class_obstacle, processor_obstacle
from .svg import require_renderer

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def load_processor(folder: Path, recipe: VLMRecipe) -> Any:
    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=recipe.model.trust_remote_code)
    except (OSError, ValueError, KeyError, TypeError, ImportError) as error:
        raise cannot_load("the processor", folder, error) from error
    if not hasattr(processor, "image_processor"):
        raise UserError(f"{folder} holds no image processor. Save the model's processor there.")
    return processor


def build_processor(
    recipe: VLMRecipe, start: StartingModel, training_rows: Callable[[], Iterator[dict[str, Any]]]
) -> tuple[Any, list[str]]:
    assert start.base.path and start.tokenizer.path
    require_renderer(recipe.evaluate.metrics)
    config = _config(recipe, start.base.path)
    if any((start.tokenizer.path / name).is_file() for name in _PROCESSOR_FILES):
        processor = load_processor(start.tokenizer.path, recipe)
    else:
        processor = load_processor(start.base.path, recipe)
        processor.tokenizer = load_tokenizer(start.tokenizer.path, recipe)
    if not processor.chat_template and not recipe.data.chat_template:
        raise UserError("The model has no chat template. Name a Jinja file that renders images in data.chat_template.")
    fit_to_model(processor.tokenizer, recipe, start)
    warnings = set_up_chat(
        processor, recipe.data.chat_template, recipe.data.template_kwargs, trained_turns(training_rows())
    )
    _open_with_bos(processor)
    before, max_pixels = processor.image_processor.to_json_string(), recipe.data.max_pixels
    if not limit_pixels(processor, config, max_pixels) and max_pixels != DEFAULT_PIXELS:
        warnings.append("data.max_pixels has no effect: this model's processor decides the size of its images.")
    if obstacle := processor_obstacle(processor):
        raise _refusal(recipe, obstacle)
    if start.tokenizer == start.adapter and processor.image_processor.to_json_string() != before:
        warnings.append("model.adapter was saved with another pixel limit. Set data.max_pixels to keep that one.")
    if not any(row["images"] for row in training_rows()):
        if named := recipe.data.columns.get("image") or recipe.data.columns.get("images"):
            raise UserError(f'data.columns: no training row has an image in "{named}". Check its spelling.')
        warnings.append("No training row has an image. Name the column that holds them in data.columns.image.")
    return processor, warnings


def _config(recipe: VLMRecipe, folder: Path) -> Any:
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=recipe.model.trust_remote_code)
    except (OSError, ValueError, KeyError, TypeError, ImportError) as error:
        raise cannot_load("the model", folder, error) from error
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise UserError(
            f"model.name: {recipe.model.name} is of type {config.model_type}, which is no image-text model of "
            "transformers. Name one, or use method: sft for a text model."
        )
    if obstacle := class_obstacle(config):
        raise _refusal(recipe, obstacle)
    return config


def _refusal(recipe: VLMRecipe, obstacle: str) -> UserError:
    return UserError(
        f"model.name: method vlm cannot train {recipe.model.name}, because {obstacle}. "
        "Name another model, such as one of Qwen3-VL, Gemma 3 or SmolVLM."
    )


def _open_with_bos(processor: Any) -> None:
    """Where the template writes no BOS, as LLaVA's, a served processor lets its tokenizer add one."""
    tokenizer = processor.tokenizer
    if tokenizer.encode("a")[0] == tokenizer.bos_token_id:
        chat = ChatTemplate(processor)
        prompt, _ = chat.prompt(chat.dialogue([{"role": "user", "content": "a"}], {}))
        if not prompt.startswith(tokenizer.bos_token):
            processor.chat_template = tokenizer.chat_template = "{{ bos_token }}" + processor.chat_template
