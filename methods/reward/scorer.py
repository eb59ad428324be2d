"""A finished reward model, as it scores the answers of other models."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from ...errors import BadRow, UserError
from ...evaluation.answers import Answered, final_messages, question_of
from ...evaluation.heartbeat import beat
from ...models.cpu.layers import speed_up_layers
from ...models.devices import current_device
from ...models.footprint import FrozenModel
from ...models.loading import META
from ...models.memory import scoring_tokens
from ...models.references import LocalModel, trained_model
from ...models.sources import on_this_machine
from ...recipes.reward_models import NamedRewardModel
from ...store.mirror import fetched
from ...store.reward_models import weights_of
from .. import encoding
from ..chat.prediction import log_once
from ..loading import base_model, local_model
from .encoding import RewardEncoder
from .scores import row_scores


class Scorer:
    def __init__(self, named: NamedRewardModel) -> None:
        found = _pinned_model(named)
        # The run may come from a GPU.
        changes = {} if current_device().type == "cuda" else {"attention": None, "fused_kernels": False}
        self._model, tokenizer = local_model(found, (), **changes)
        self._name, self._recipe, self._system = named.name, found.recipe, found.defaults and found.defaults.system
        self._encoder, self._warned = RewardEncoder(self._recipe, tokenizer), set[str]()
        self._encoder.max_length = tokenizer.model_max_length
        speed_up_layers(self._model)

    def __call__(self, answers: Sequence[Answered]) -> list[float | None]:
        """None for a row that is no dialogue."""
        rows = {place: self._ids(answer) for place, answer in enumerate(answers) if question_of(answer[1])}
        found = row_scores(self._model, self._recipe, [*rows.values()], scoring_tokens(self._recipe), lambda *_: beat())
        if not all(map(math.isfinite, found)):
            raise UserError(f"The reward model {self._name} gave a score that is no number. Train it in float32.")
        return list(map(dict(zip(rows, found, strict=True)).get, range(len(answers))))

    def _ids(self, answer: Answered) -> list[int]:
        score, content = answer
        turns = [*(question_of(content) or ()), *(score.earlier_turns or ()), final_messages(score)[0]]
        if self._system and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": self._system})
        # A row's chat_template_kwargs are for the template of the model that answered.
        row = {"tools": content.get("tools")}
        try:
            with suppress(BadRow):
                ids, warnings = self._encoder.answered(turns, row)
                log_once([f"The reward model {self._name}: {one}" for one in warnings if one not in self._warned])
                self._warned.update(warnings)
                return ids
            return self._encoder.unchecked(turns, row)
        except (BadRow, UserError) as error:
            cause = f"{error.detail}." if isinstance(error, BadRow) else error
            raise UserError(
                f"The reward model {self._name} cannot score the answer {(score.answer or '')[:80]!r}: {cause}"
            ) from None


@cache
def scorer_of(named: NamedRewardModel) -> Scorer:
    """A process loads each reward model once."""
    return Scorer(named)


def without_weights(named: NamedRewardModel) -> FrozenModel:
    """For the memory forecast."""
    found = _pinned_model(named)
    recipe = found.recipe
    assert found.trained
    tokenizer = encoding(recipe.method).load_processor(fetched(found.trained), recipe)
    folder = on_this_machine(found.start.base, recipe) if recipe.lora.enabled else found.trained
    model: Any = base_model(recipe, folder, tokenizer, device=META)
    return FrozenModel(model.requires_grad_(False), recipe.model.quantization)


def _pinned_model(named: NamedRewardModel) -> LocalModel:
    assert named.weights, "its scores would be cached under a name that follows a release"
    found = trained_model(named.location)
    if found is None or found.run is None or weights_of(found.run) != named.weights:
        raise UserError(
            f"The reward model in {named.location} is gone or has changed since this run began. Put it back, or run "
            "the recipe again."
        )
    return found
