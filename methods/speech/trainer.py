"""transformers' Trainer on whole steps of dialogues, logging each head's loss."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import TrainingArguments

from ...errors import UserError
from ...models.duplex import ADAPTED_CONFIG, DuplexConfig
from ...models.micro_batches import BatchItem
from ...recipes import SpeechRecipe
from ...recipes.speech import head_names
from ...training.arguments import trainer_options
from ...training.setup import TrainingSetup
from ...training.trainer import StepTrainer
from .streams import collate, stream_item
from .tokenizer import pad_id


def outputs_of(model: Any, inputs: dict[str, Any]) -> Mapping[str, Any]:
    """The forward pass, whose result a user's own class may give as a mapping or as a tuple."""
    output = model(**inputs)
    if not isinstance(output, Mapping):
        output = {"loss": output[0] if isinstance(output, tuple) else getattr(output, "loss", output)}
    if not isinstance(output.get("loss"), torch.Tensor) or output["loss"].ndim:
        raise UserError("model.class: forward must return `loss`, the mean over the batch's frames.")
    return output


class SpeechTrainer(StepTrainer):
    def __init__(self, setup: TrainingSetup[SpeechRecipe]) -> None:
        # A user's own class, or a language model with a vision tower, may have weights that speech never reaches.
        language_model = getattr(setup.model.config, "text_config", setup.model.config)
        spare = bool(setup.recipe.model.class_ or language_model.sub_configs)
        super().__init__(setup, **trainer_options(setup, TrainingArguments, ddp_find_unused_parameters=spare))

    @staticmethod
    def items_of(record: dict[str, Any]) -> list[BatchItem]:
        return [stream_item(record, record)]

    def collate(self, items: list[BatchItem]) -> dict[str, Any]:
        records = [item.payload for item in items]
        return collate(records, pad_id(self.processing_class), self.setup.recipe.data.mute_user)

    def micro_batch_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        output = outputs_of(model, inputs)
        if (losses := output.get("head_losses")) is not None:
            for name, loss in zip(head_names(len(losses) - 2), losses.detach(), strict=True):
                self.note(f"{name}_loss", loss)
        return output["loss"]

    def save_model(self, output_dir: str, *arguments: Any, **options: Any) -> None:
        super().save_model(output_dir, *arguments, **options)
        model = self.accelerator.unwrap_model(self.model)
        if self.args.should_save and isinstance(model, PeftModel) and isinstance(model.config, DuplexConfig):
            # Without the base's quantisation: as with any adapter, that is for whoever loads it to choose.
            values = model.config.to_dict()
            for part in (values, values["text_config"]):
                part.pop("quantization_config", None)
                part.pop("_name_or_path", None)
            type(model.config).from_dict(values).to_json_file(Path(output_dir) / ADAPTED_CONFIG)
