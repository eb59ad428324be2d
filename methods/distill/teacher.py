"""Finds a recipe's teacher, and says what it is asked. Loads no model library."""

from dataclasses import dataclass
from typing import Any

from ...data.chat.messages import Message
from ...errors import UserError
from ...evaluation.answers import question_of
from ...integrations.chat_endpoint import Endpoint
from ...models.references import LocalModel, outside_model, trained_model
from ...models.sources import ADAPTER_CONFIG, resolve_source
from ...recipes import DistillRecipe, SFTRecipe
from ...recipes.chat import TEXT_GENERATION
from ...recipes.distill import TEACHER
from ...store.files import value_hash
from ...store.prompt_defaults import prompt_defaults
from ...store.records import ModelSource, StartingModel


@dataclass(frozen=True)
class Teacher:
    model: LocalModel | Endpoint
    system_prompt: str | None  # in place of a row's own
    usual_system_prompt: str | None = None  # the one that it was trained under, for a row that has none

    def question(self, content: dict[str, Any]) -> dict[str, Any]:
        """All that the teacher sees of a row. That is never its reference, nor its other columns."""
        turns: list[Message] = question_of(content) or []
        has_own = turns[0]["role"] == "system"
        if system := self.system_prompt or (None if has_own else self.usual_system_prompt):
            turns = [{"role": "system", "content": system}, *turns[has_own:]]
        return {"prompt": turns} | {key: content[key] for key in ("tools", "chat_template_kwargs") if content.get(key)}


def teacher_of(recipe: DistillRecipe, start: StartingModel | None = None, weights: bool = True) -> Teacher:
    """`start` has pinned a local teacher. Without it, the recipe's name for the teacher is looked up."""
    settings = recipe.distill
    if endpoint := Endpoint.named_by(recipe.teacher):
        return Teacher(endpoint, settings.system_prompt)
    source = start.others[TEACHER] if start else resolve_source(TEACHER, recipe.teacher, None, recipe, None, weights)
    model = trained_model(str(source.path)) or _outside_model(recipe, source, weights)
    if model.recipe.info.task != TEXT_GENERATION or not model.has_chat_template():
        raise UserError(f"{TEACHER}: {recipe.teacher} is no text model with a chat template. Name an instruct model.")
    # An exported folder's record is no part of its pinned hash, so it must not change what a student learns.
    return Teacher(model, settings.system_prompt, prompt_defaults(model.run).system if model.run else None)


def _outside_model(recipe: DistillRecipe, source: ModelSource, weights: bool) -> LocalModel:
    assert source.path
    options = recipe.model.model_dump(include={"dtype", "trust_remote_code"})
    data = {"train": "none", "template_kwargs": recipe.data.template_kwargs}
    plain = SFTRecipe.model_validate({"output_dir": recipe.output_dir, "model": {"name": "/"} | options, "data": data})
    if (source.path / ADAPTER_CONFIG).is_file():
        return outside_model(TEACHER, str(source.path), plain, options, weights=weights)
    if not (source.path / "config.json").is_file():
        raise UserError(f"{TEACHER}: {recipe.teacher} holds no transformers model. Name a model or a run.")
    plain.model.name, start = source.hub_id or str(source.path), StartingModel(base=source, tokenizer=source)
    return LocalModel(settings=plain.model_dump(), start=start, identity=value_hash(source.commit, options, data))
