"""Distillation, as the pipeline sees it."""

from dataclasses import replace
from typing import Any

from ...models.adapters import train_on_text
from ...models.causal_lm import load_causal_lm
from ...models.footprint import FrozenModel
from ...models.references import LocalModel
from ...recipes import DistillRecipe
from ...store.records import StartingModel
from .. import Method, Prediction, Request
from ..chat.prediction import predict_text
from .checks import try_teacher
from .filtering import filter_of
from .local_teacher import LocalTeacher
from .scores import score, warnings
from .teacher import teacher_of
from .trainer import DistillTrainer, can_match


def predict(recipe: DistillRecipe, model: Any, tokenizer: Any, request: Request) -> list[Prediction]:
    limit = request.max_new_tokens or recipe.answer_limit
    return predict_text(recipe, model, tokenizer, replace(request, max_new_tokens=limit))


def frozen_models(recipe: DistillRecipe, start: StartingModel, tokenizer: Any) -> list[FrozenModel]:
    """`tuneyard check` asks for these, and so finds a teacher or a filter that cannot be used."""
    teacher = teacher_of(recipe, start, weights=False)
    filter_of(recipe)
    can_match(recipe, teacher, tokenizer)
    if not isinstance(teacher.model, LocalModel):
        return []
    return [FrozenModel(*LocalTeacher(recipe, teacher.model).without_weights())]


METHOD = Method(
    load_model=load_causal_lm,
    make_trainable=train_on_text,
    trainer=DistillTrainer,
    score=score,
    predict=predict,
    shares_prefixes=True,
    frozen_models=frozen_models,
    warnings=warnings,
    try_settings=try_teacher,
)
