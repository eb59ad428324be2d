"""Samples answers to prompts. Where the model calls a tool, it reads the result and goes on."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...data.chat.classes import without_reasoning
from ...data.chat.messages import Message
from ...data.chat.template import ChatTemplate
from ...data.chat.tokens import TokenSequence, decode, length_limit
from ...errors import BadRow, UserError
from ...evaluation.answers import plain_message
from ...evaluation.heartbeat import beat
from ...models.sampling import Sampling, sample_seed
from ...models.sampling.sampler import answer_requests
from ...models.sampling.settings import Request
from ...recipes import GRPORecipe
from ...store.records import RowScore
from ..chat.scores import parse_answer
from .tools import Toolbox


@dataclass
class Rollout:
    """One answer. The spans of its sequence are what the model wrote, so they leave out the tools' output."""

    prompt: list[int]
    content: dict[str, Any]
    place: tuple[int, int, int] = (0, 0, 0)  # step, row and sample, which seed it
    sequence: TokenSequence = field(init=False)
    turns: list[Message] = field(default_factory=list)  # the calls and results before its last turn
    stopped: bool = False  # its last turn ends with a stop token
    out_of_room: bool = False  # that turn is a call whose results did not fit, or cannot be written
    log_probability: float = 0.0  # of what the model wrote, if that was sampled
    calls: int = 0
    failed_calls: int = 0

    def __post_init__(self) -> None:
        self.sequence = TokenSequence(list(self.prompt))

    def add(self, tokens: list[int], stopped: bool, log_probability: float = 0.0) -> None:
        """A turn of the model's."""
        start = len(self.sequence.ids)
        self.sequence.ids = self.sequence.ids + tokens
        self.sequence.spans.append((start, len(self.sequence.ids)))
        self.stopped, self.log_probability = stopped, self.log_probability + log_probability

    @property
    def is_cut_off(self) -> bool:
        return self.out_of_room or not self.stopped


class Policy:
    """A model as it answers in training, in validation, in the test and in `tuneyard predict`."""

    def __init__(self, recipe: GRPORecipe, model: Any, tokenizer: Any, budget: int) -> None:
        self._recipe, self._model, self._tokenizer, self._budget = recipe, model, tokenizer, budget
        self.template = ChatTemplate(tokenizer)
        self.toolbox = Toolbox(recipe.grpo, self.template, tokenizer)
        self.max_length = length_limit(tokenizer, recipe.data.max_length)

    def answer(self, rollouts: Sequence[Rollout], limit: int, temperature: float = 0) -> None:
        """Fills them in. `limit` counts the tools' output too. The caller keeps a sharded model in lockstep."""
        recipe, going, turn = self._recipe, list(rollouts), 0
        # A greedy answer is the one that a server would give.
        sampling, shares = Sampling(temperature, penalties=not temperature), recipe.compute.share_prefixes is not False
        while going:
            requests = [
                Request(one.sequence.ids, sample_seed(recipe.seed, *one.place, turn), self._room(one, limit))
                for one in going
            ]
            samples = answer_requests(self._model, requests, sampling, self._budget, shares, beat)
            for one, new in zip(going, samples, strict=True):
                one.add(new.tokens, new.stopped, new.log_probability)
            going, turn = [one for one in going if recipe.grpo.tools and self._call_tools(one, limit)], turn + 1

    def as_score(self, index: int, rollout: Rollout, reference: str | None) -> RowScore:
        """Its last turn, read as metrics and rewards take it. `reference` is the text that the template writes."""
        prompt, text = self._last_turn(rollout)
        values = {"stop_rate": float(not rollout.is_cut_off), "answer_length": float(rollout.sequence.trained_tokens)}
        score = RowScore(index=index, values=values, answer=text, reference=reference)
        score.answer_ids, score.earlier_turns = (
            rollout.sequence.ids[len(rollout.prompt) :],
            _storable(rollout.turns) or None,
        )
        if reference is not None:
            parse_answer(score, self.template, prompt, self.toolbox.added_to(rollout.content))
            return score
        score.answer = self.template.without_closing(text)
        turn = plain_message(self.toolbox.parse(prompt, text, rollout.content))
        turn["content"] = self.template.without_closing(turn["content"])
        if "tool_calls" in turn or turn["content"].strip() != without_reasoning(score.answer).strip():
            score.answer_message = _storable(turn)
        return score

    def _room(self, rollout: Rollout, limit: int) -> int:
        return min(len(rollout.prompt) + limit, self.max_length) - len(rollout.sequence.ids)

    def _last_turn(self, rollout: Rollout) -> tuple[str, str]:
        """The text before it, and its own without the stop token."""
        ids, (start, end) = rollout.sequence.ids, rollout.sequence.spans[-1]
        return decode(self._tokenizer, ids[:start]), decode(self._tokenizer, ids[start : end - rollout.stopped])

    def _call_tools(self, rollout: Rollout, limit: int) -> bool:
        """Whether the model has results to read. Results that leave no room for an answer cut the rollout off."""
        turn = self.toolbox.parse(*self._last_turn(rollout), rollout.content) if rollout.stopped else {}
        if not turn.get("tool_calls"):
            return False
        results, worked = zip(*(self.toolbox.call(call["function"]) for call in turn["tool_calls"]), strict=True)
        rollout.calls, rollout.failed_calls = rollout.calls + len(worked), rollout.failed_calls + worked.count(False)
        try:
            ids = self.toolbox.result_ids(list(results), rollout.content)
        except (BadRow, UserError):
            ids = None  # some templates, such as Llama 3's, take one call a turn
        if ids is None or len(ids) >= self._room(rollout, limit):
            rollout.out_of_room = True
            return False
        rollout.sequence.ids = rollout.sequence.ids + ids
        rollout.turns += [turn, *results]
        return True


def _storable(turns: Any) -> Any:
    """A call's JSON can spell half a character, which no file can hold."""
    return json.loads(json.dumps(turns, ensure_ascii=False).encode(errors="replace"))
