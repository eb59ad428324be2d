"""The two ways to learn from a teacher: match its distribution, or imitate the answers that it wrote."""

import dataclasses
import json
import logging
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from peft.utils import TrainableTokensWrapper
from transformers import TrainingArguments
from trl import DistillationConfig, DistillationTrainer
from trl.trainer.utils import add_fused_lm_head

from ...data.chat.tokens import TokenSequence, length_limit
from ...errors import UserError
from ...evaluation.heartbeat import beat
from ...models.adapters import without_adapter
from ...models.micro_batches import BatchItem, pad_sequences, sequence_item
from ...models.references import LocalModel
from ...models.sampling import Sampling, sample, sample_seed
from ...models.sharing.forward import HEAD, share_prefixes
from ...patches import expose_head_bias
from ...recipes import DistillRecipe
from ...recipes.distill import MATCHING_KEYS, TEACHER
from ...store.files import value_hash
from ...training.arguments import trainer_options
from ...training.order import StepRows
from ...training.setup import TrainingSetup
from ...training.trainer import StepTrainer
from ..chat.prompt_encoding import prompt_ids
from ..sft.trainer import SharedSFTTrainer
from .divergence import Head, divergence
from .encoding import DistillEncoder
from .local_teacher import LocalTeacher
from .teacher import Teacher, teacher_of
from .teacher_states import TeacherStates
from .written_answers import written_answers

logger = logging.getLogger(__name__)

# These stand for the sample's number in a row's seed.
_TRAINING_SAMPLE, _VALIDATION_SAMPLE, _CHOICE_OF_ANSWER = range(3)


class DistillTrainer(StepTrainer):
    """Building one gives the subclass that suits the teacher."""

    def __new__(cls, setup: TrainingSetup[DistillRecipe]) -> "DistillTrainer":
        matches = can_match(setup.recipe, teacher_of(setup.recipe, setup.start), setup.processor)
        return super().__new__(MatchingTrainer if matches else ImitatingTrainer)

    @staticmethod
    def items_of(record: dict[str, Any]) -> list[BatchItem]:
        """A guess: the answer is as long as it may be."""
        prompt = prompt_ids(record)
        return [BatchItem([np.array(prompt + [0] * (record["tokens"] - len(prompt)), dtype=np.int64)], 1, None)]


def can_match(recipe: DistillRecipe, teacher: Teacher, tokenizer: Any) -> bool:
    """Whether the student learns the teacher's distribution. Refuses settings that need it, where it does not."""
    if recipe.distill.filter or not isinstance(teacher.model, LocalModel):
        return False
    if (mismatch := LocalTeacher(recipe, teacher.model).mismatch(tokenizer)) is None:
        return True
    cause = f"The teacher {mismatch}, so it writes answers for the student to train on."
    if idle := recipe.distill.model_dump(include=set(MATCHING_KEYS), exclude_defaults=True):
        raise UserError(f"distill.{next(iter(idle))} has no effect. {cause} Leave it out, or name another teacher.")
    _say_once(cause)
    return False


@cache
def _say_once(text: str) -> None:
    logger.info("%s", text)


class ImitatingTrainer(DistillTrainer, SharedSFTTrainer):
    """SFT on the teacher's answers. A row whose answer was left out leaves its step one row short."""

    def __init__(self, setup: TrainingSetup[Any]) -> None:
        self._answers = written_answers(setup, teacher_of(setup.recipe, setup.start))
        self._encoder = DistillEncoder(setup.recipe, setup.processor)
        answered = [at for at, row in enumerate(setup.validation_rows) if value_hash(row["content"]) in self._answers]
        rows = setup.validation_rows.select(answered, keep_in_memory=True) if answered else []
        super().__init__(replace(setup, validation_rows=rows))

    def step_items(self, rows: StepRows, epoch: int | None) -> list[BatchItem]:
        items = [
            sequence_item(self._encoder.sequence(json.loads(row["content"]), answer)[0])
            for row in rows
            if (answer := self._answers.get(value_hash(row["content"])))
        ]
        # With none, the optimizer steps on a gradient of zeros.
        return items or [replace(sequence_item(TokenSequence([0, 0], [(1, 2)])), weight=0)]


@dataclass(frozen=True)
class _Lesson:
    """One answer, behind each model's own prompt."""

    student: TokenSequence
    teacher: TokenSequence


class _GivenAnswers(DistillationTrainer):
    """TRL's trainer without its sampling. Every private name of it that we rely on is used here."""

    def __init__(self, data_collator: Any, optimizer_cls_and_kwargs: Any, **options: Any) -> None:
        super().__init__(**options)
        self.optimizer_cls_and_kwargs = optimizer_cls_and_kwargs

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any) -> torch.Tensor:
        return super(DistillationTrainer, self).training_step(model, inputs, num_items_in_batch)

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        return super(DistillationTrainer, self)._prepare_inputs(generation_batch)


class MatchingTrainer(DistillTrainer, _GivenAnswers):
    """The student's distribution is drawn to the teacher's at each token of an answer."""

    steps_need_the_model = True

    def __init__(self, setup: TrainingSetup[DistillRecipe]) -> None:
        recipe, settings = setup.recipe, setup.recipe.distill
        _check_extra(recipe)
        self.settings, teacher = settings, teacher_of(recipe, setup.start)
        # Before TRL seeds each rank, since loading a model seeds them all alike.
        self.taught = TeacherStates(recipe, teacher, setup.model, setup.memory.micro_batch_tokens)
        options = trainer_options(setup, DistillationConfig, beta=settings.beta, temperature=settings.temperature)
        try:
            super().__init__(setup, **options)
        except ValueError as error:
            raise UserError(f"TRL's DistillationTrainer refuses the recipe: {error}") from error
        add_fused_lm_head(without_adapter(self.model), outputs=("log_probs",))
        if isinstance(head := self.model.get_output_embeddings(), TrainableTokensWrapper):
            expose_head_bias(head)
        with self.accelerator.autocast():
            self.sharing = share_prefixes(self.model, recipe.compute.share_prefixes)

    def step_items(self, rows: StepRows, epoch: int | None) -> list[BatchItem]:
        """Validation samples with the same seeds each time, so that only the weights differ."""
        recipe, step = self.setup.recipe, 0 if epoch is None else self.state.global_step
        prompts, max_length = list(map(prompt_ids, rows)), length_limit(self.processing_class, recipe.data.max_length)
        asked = [self.taught.prompt_ids(json.loads(row["content"])) for row in rows]
        rooms = [
            min(max_length - len(ours), self.taught.max_length - len(theirs))
            for ours, theirs in zip(prompts, asked, strict=True)
        ]
        sampled = [at for at, row in enumerate(rows) if self._is_sampled(row, step, at)]
        mine = sampled[self.args.process_index :: self.args.world_size]
        number = _VALIDATION_SAMPLE if epoch is None else _TRAINING_SAMPLE
        samples = sample(
            self.model,
            [prompts[at] for at in mine],
            [sample_seed(recipe.seed, step, at, number) for at in mine],
            [min(rooms[at], self.settings.max_new_tokens) for at in mine],
            Sampling(self.settings.temperature),
            self.setup.memory.micro_batch_tokens,
            recipe.compute.share_prefixes is not False,
            beat,
        )
        by_row = dict(gather_object(list(zip(mine, samples, strict=True))))
        if by_row and epoch is not None:
            length = fmean(len(one.tokens) for one in by_row.values())
            cut_off = fmean(not one.stopped for one in by_row.values())
            self.note_step({"completions/mean_length": length, "completions/clipped_ratio": cut_off})
        items = []
        for at, row in enumerate(rows):
            answer = by_row[at].tokens if at in by_row else row["ids"][0][len(prompts[at]) :][: rooms[at]]
            lesson = _Lesson(_answered(prompts[at], answer), _answered(asked[at], answer))
            items.append(replace(sequence_item(lesson.student), payload=lesson))
        return items

    def collate(self, items: list[BatchItem]) -> dict[str, Any]:
        batch = pad_sequences([item.payload.student for item in items], self.processing_class.pad_token_id)
        return batch | {TEACHER: [item.payload.teacher for item in items]}

    def finish_batch(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return inputs | {TEACHER: self.taught.states(inputs[TEACHER])}

    def labelled_rows(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in inputs.items() if name != TEACHER}

    def micro_batch_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        def mean_divergence(states: torch.Tensor) -> torch.Tensor:
            """It runs inside the model's `forward`, where a sharded head is whole."""
            heads = Head.of(self.model), self.taught.head
            values, entropy = divergence(states, heads[0], inputs[TEACHER], heads[1], self.beta, self.temperature)
            self.note("entropy", entropy.mean())
            return values.mean()

        return model(**self.labelled_rows(inputs), **{HEAD: mean_divergence}, fused_lm_head=True)

    def _is_sampled(self, record: dict[str, Any], step: int, row: int) -> bool:
        draw = sample_seed(self.setup.recipe.seed, step, row, _CHOICE_OF_ANSWER) % 10**9 / 10**9
        return record["reference"] is None or draw < self.settings.on_policy


def _answered(prompt: list[int], answer: list[int]) -> TokenSequence:
    return TokenSequence(prompt + answer, [(len(prompt), len(prompt) + len(answer))])


def _check_extra(recipe: DistillRecipe) -> None:
    kinds = (TrainingArguments, DistillationConfig)
    general, trls = ({field.name for field in dataclasses.fields(kind)} for kind in kinds)
    for key in sorted(recipe.train.extra.keys() & (trls - general - {"disable_dropout"})):
        ours = "max_new_tokens" if key == "max_completion_length" else key
        if ours in type(recipe.distill).model_fields:
            raise UserError(f"train.extra.{key} is set by Tuneyard. Here that is distill.{ours}.")
        raise UserError(
            f"train.extra.{key} is not supported: Tuneyard samples and loads the teacher itself. Remove it."
        )
