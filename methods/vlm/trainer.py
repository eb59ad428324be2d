"""TRL's SFTTrainer on whole steps of rows with images."""

import json
import logging
from typing import Any

from accelerate.utils import gather_object
from trl import SFTConfig, SFTTrainer

from ...data.chat.tokens import show_sequences
from ...evaluation.scoring import mean_metrics
from ...models.generation import new_token_limit
from ...models.micro_batches import BatchItem, sequence_item
from ...models.sharing.forward import share_prefixes
from ...recipes import VLMRecipe
from ...recipes.vlm import can_render_svg
from ...store.records import RowScore
from ...training.arguments import ALREADY_TOKENS, trainer_options
from ...training.setup import TrainingSetup
from ...training.trainer import StepTrainer
from .batches import NO_SHARING, Batcher
from .encoding import sequences_of
from .scores import add_answers
from .svg import INSTALL, inert_svg, require_renderer
from .vision import apply_freezing, trains_vision

logger = logging.getLogger(__name__)


class VLMTrainer(StepTrainer, SFTTrainer):
    def __init__(self, setup: TrainingSetup[VLMRecipe]) -> None:
        _check_renderer(setup)
        apply_freezing(setup.model, setup.recipe)
        frozen = not trains_vision(setup.model)
        # A micro-batch of text-only rows never reaches the tower.
        options = trainer_options(setup, SFTConfig, ddp_find_unused_parameters=not frozen, **ALREADY_TOKENS)
        super().__init__(setup, **options)
        self.sharing = share_prefixes(self.model, setup.recipe.compute.share_prefixes, NO_SHARING)
        self.batcher = Batcher(self.model, setup.processor, reuse_features=frozen)
        self._collating = self.batcher.for_another_thread() if self.collates_ahead else self.batcher

    @staticmethod
    def items_of(record: dict[str, Any]) -> list[BatchItem]:
        return [sequence_item(sequence) for sequence in sequences_of(record)]

    def collate(self, items: list[BatchItem]) -> dict[str, Any]:
        return self._collating.collate([item.payload for item in items])

    def finish_batch(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return self.batcher.finish(inputs)

    def validation_metrics(self) -> dict[str, float]:
        setup, count = self.setup, self.setup.recipe.evaluate.validation_rows
        if not count:
            return {}
        sample = setup.data.sample("validation", count)
        lengths = [end - start for start, end in (spans[-1][-1] for spans in sample["spans"])]
        limit = new_token_limit(lengths, setup.recipe.evaluate.max_new_tokens)
        rows = list(sample["row"])[self.args.process_index :: self.args.world_size]
        answered = [(json.loads(row), RowScore(index=index, values={})) for index, row in enumerate(rows)]
        with self.accelerator.autocast():
            add_answers(setup.recipe, self.model, self.batcher, answered, setup.memory.micro_batch_tokens, limit)
        return mean_metrics(gather_object([score for _, score in answered]))


def _check_renderer(setup: TrainingSetup[VLMRecipe]) -> None:
    require_renderer(setup.recipe.evaluate.metrics)
    tokenizer = setup.processor.tokenizer
    answer = show_sequences(tokenizer, list(sequences_of(setup.train_rows[0]))).trained[-1]
    if not can_render_svg() and inert_svg(answer.removesuffix(tokenizer.eos_token)):
        logger.warning("The answers are SVG. To have them drawn and compared as pictures: %s", INSTALL)
