"""Says how the student will learn, and which settings do nothing, for `tuneyard check`."""

from typing import Any

from ...evaluation.built_in import BUILT_IN
from ...recipes import DistillRecipe
from ...store.prepared import PreparedData
from .. import Trial
from .filtering import refuse_filter_of_references
from .teacher import teacher_of
from .trainer import can_match

_OF_REFERENCES = {"loss", "macro_f1", *BUILT_IN} - {"valid_json"}


def try_teacher(recipe: DistillRecipe, data: PreparedData, tokenizer: Any) -> Trial:
    """An endpoint is not contacted."""
    settings, teacher, rows = recipe.distill, teacher_of(recipe, weights=False), data.split("train")
    matches = can_match(recipe, teacher, tokenizer)
    role = "gives its distribution at each token" if matches else "writes the answers to train on"
    role += ", under its own system prompt" if settings.system_prompt else ""
    warnings = []
    if rows.data.column("reference").null_count == len(rows):
        refuse_filter_of_references(recipe)
        fix = "a reference answer, and no training row has one. Name its column, as in data.columns: {completion: NAME}"
        if settings.on_policy < 1:
            warnings.append(f"distill.on_policy has no effect without {fix}.")
        if recipe.gate.metric in _OF_REFERENCES and not recipe.data.test:
            warnings.append(f"gate.metric: {recipe.gate.metric} needs {fix}, or leave gate.metric out.")
    is_the_student = settings.teacher == recipe.model.name and not (recipe.model.adapter or recipe.model.revision)
    if matches and is_the_student and not (settings.system_prompt or teacher.usual_system_prompt):
        warnings.append(
            "distill.teacher is the student's own starting model, so there is nothing to learn. "
            "Name another teacher, or give it distill.system_prompt."
        )
    return Trial(facts={"Teacher": role}, warnings=warnings)
