"""Runs a local teacher on given answers, as far as its output head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from accelerate.utils import send_to_device
from peft.tuners.tuners_utils import BaseTunerLayer

from ...data.chat.tokens import TokenSequence
from ...errors import UserError
from ...evaluation.heartbeat import beat
from ...evaluation.likelihood import prepare_for_scoring
from ...models.inference import autocast_for, tokens_that_fit
from ...models.lockstep import lockstep
from ...models.micro_batches import cut, pad_sequences, sequence_item
from ...models.references import LocalModel
from ...models.sharing.forward import HEAD, LAYOUT
from ...models.vocabulary import grow_embeddings
from ...recipes import DistillRecipe
from ...recipes.distill import TEACHER
from .divergence import Head
from .local_teacher import LocalTeacher
from .teacher import Teacher


class TeacherStates:
    def __init__(self, recipe: DistillRecipe, teacher: Teacher, student: Any, budget: int) -> None:
        assert isinstance(teacher.model, LocalModel)
        self._teacher, self._local, self._budget = teacher, LocalTeacher(recipe, teacher.model), budget
        self._model, self.max_length = self._local.model, self._local.tokenizer.model_max_length
        if isinstance(self._model.get_output_embeddings(), BaseTunerLayer):
            raise UserError(f"{TEACHER} has an adapter on its head. Merge it with `tuneyard export`, and name that.")
        # Models of one family pad their vocabulary to different sizes.
        rows = student.config.get_text_config().vocab_size
        grow_embeddings(self._model, rows)
        with lockstep(self._model):
            self._sharing = prepare_for_scoring(self._model, recipe)
        self.head = Head.of(self._model.requires_grad_(False), rows)

    def prompt_ids(self, content: dict[str, Any]) -> list[int]:
        ids = self._local.prompt_ids(self._teacher.question(content))
        if len(ids) >= self.max_length:
            raise UserError(
                f"{TEACHER} takes {self.max_length:,} tokens, and its prompt for a row has {len(ids):,}. "
                "Shorten distill.system_prompt, or lower data.max_length."
            )
        return ids

    @torch.no_grad()
    def states(self, sequences: Sequence[TokenSequence]) -> torch.Tensor:
        """(labels, hidden), in the order of the sequences. Every rank must call this equally often."""
        model, found = self._model, dict[int, torch.Tensor]()
        items = [replace(sequence_item(one), payload=index) for index, one in enumerate(sequences)]
        # Its own prompt comes on top of what the student's budget was planned for.
        budget = tokens_that_fit(model, self._budget + max(item.length for item in items))
        with lockstep(model), autocast_for(model):
            for batch in cut(items, budget, self._sharing.covers):
                inputs = pad_sequences([sequences[item.payload] for item in batch], 0)
                ours = {LAYOUT: self._sharing.lay_out(inputs), HEAD: lambda states: states}
                states = model(**send_to_device(inputs, model.device), **ours, fused_lm_head=True)
                rows = states.split([int(item.weight) for item in batch])
                found |= {item.payload: own for item, own in zip(batch, rows, strict=True)}
                beat()
        return torch.cat([found[index] for index in range(len(sequences))])
