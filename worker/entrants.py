"""The models of a comparison, the rows that they are scored on, and where their answers are cached."""

from dataclasses import replace
from typing import Any

from pydantic import Field

from ..evaluation.scoring import Answers
from ..integrations.chat_endpoint import Endpoint
from ..models.references import GGUFModel, LocalModel
from ..recipes import Recipe
from ..store.files import value_hash
from ..store.prepared import PreparedData, PreparedSet
from ..store.records import Classes, PromptDefaults, Record, Scores
from ..store.replies import ReplyCache
from ..store.runs import Run
from ..store.samples import SampleRow, read_sample

# A new kind needs an `identity` and a branch in tasks/ask_model.py.
ModelToScore = LocalModel | GGUFModel | Endpoint
# Raise this when the same model would be scored differently on the same rows in a comparison alone.
_SCORING = 2


class Part(Record):
    """The test rows, a file in their place, or one of the recipe's sets."""

    set_name: str | None = None
    prepared: PreparedSet | PreparedData
    metrics: list[str]
    classes: Classes | None = None
    answers: Answers
    rows_key: str
    grouped_by_column: bool
    takes_defaults: bool = False  # whether a row without a system turn or tools gets the model's
    warnings: list[str] = Field(default_factory=list)  # about these rows, whichever model is asked

    @property
    def task(self) -> PreparedSet | None:
        """The set, if it is an lm-eval task."""
        return self.prepared if isinstance(self.prepared, PreparedSet) and self.prepared.task else None


class Entrant(Record):
    name: str  # as it was given
    model: ModelToScore
    defaults: PromptDefaults

    @property
    def run(self) -> Run | None:
        return None if isinstance(self.model, Endpoint) else self.model.run

    def rows(self, recipe: Recipe, part: Part) -> list[SampleRow]:
        rows = read_sample(part.prepared, recipe.evaluate.max_rows)
        return [replace(row, content=self._completed(row.content)) for row in rows] if part.takes_defaults else rows

    def cache(self, recipe: Recipe) -> ReplyCache:
        return ReplyCache.of(recipe, self.model.identity)

    def stored(self, recipe: Recipe, part: Part, with_metrics: bool = False) -> Scores | None:
        found = self.cache(recipe).get(self._key(recipe, part, with_metrics))
        return Scores.model_validate(found) if found else None

    def store(self, recipe: Recipe, part: Part, scores: Scores, with_metrics: bool = False) -> None:
        self.cache(recipe).put(self._key(recipe, part, with_metrics), scores.model_dump(mode="json"))

    def _key(self, recipe: Recipe, part: Part, with_metrics: bool) -> str:
        defaults = self.defaults.model_dump() if part.takes_defaults else None
        applied = [part.metrics, part.prepared.slices_key] if with_metrics else None
        return value_hash(_SCORING, part.rows_key, part.answers, defaults, recipe.seed, applied)

    def _completed(self, content: dict[str, Any]) -> dict[str, Any]:
        name = "messages" if "messages" in content else "prompt"
        if not isinstance(turns := content.get(name), list):
            return content
        if self.defaults.system and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": self.defaults.system}, *turns]
        return ({"tools": self.defaults.tools} if self.defaults.tools else {}) | content | {name: turns}
