"""Turns each side of a pair into the tokens of a finished dialogue, as `apply_chat_template` gives them."""

from functools import cached_property
from typing import Any

import numpy as np

from ...data.chat.messages import Message
from ...data.chat.rendering import Dialogue, Renderer
from ...data.chat.tokens import limited_ids, show_sequences, text_sequence
from ...data.rows import Encoded
from ...errors import UnusableRow
from ...models.sharing.trie import common_length
from ...models.tokenizers import load_tokenizer
from ...store.records import RowText
from .. import Encoding
from ..chat.encoding import SequenceEncoder, build_tokenizer, sequences_of
from ..dpo.encoding import SIDES, is_plain_text

_REWRITTEN = (
    "The chat template changes some answers once the dialogue is finished, for example by dropping their reasoning. "
    "The reward model sees the finished dialogue."
)


class RewardEncoder(SequenceEncoder):
    """A record holds the chosen sequence, then the rejected one. Their spans are where the two differ."""

    def encode(self, content: dict[str, Any]) -> Encoded:
        (chosen, rejected), warnings = self.sides(content)
        if chosen == rejected:
            raise UnusableRow("identical answers", "its two answers come to the same tokens")
        shared = common_length(np.array(chosen), np.array(rejected))
        tokens = len(chosen) + len(rejected) - shared
        record = {"ids": [chosen, rejected], "spans": [[(shared, len(ids))] for ids in (chosen, rejected)]}
        return Encoded(record, tokens=tokens, trained_tokens=tokens - shared, warnings=warnings)

    def show(self, record: dict[str, Any]) -> RowText:
        """Each side is named, so that swapped columns can be seen."""
        texts = [show_sequences(self.tokenizer, [sequence]).text for sequence in sequences_of(record)]
        named = [f"({side})\n{text}" for side, text in zip(SIDES, texts, strict=True)]
        return super().show(record).model_copy(update={"text": "\n\n".join(named)})

    def sides(self, content: dict[str, Any]) -> tuple[list[list[int]], tuple[str, ...]]:
        """The tokens of the chosen and of the rejected side, and warnings."""
        if is_plain_text(content):
            return [self.text_ids(content["prompt"] + content[side]) for side in SIDES], ()
        rivals = content["chosen"] + content["rejected"]
        sides = [self.answered(content["prompt"] + content[side], content, rivals) for side in SIDES]
        return [ids for ids, _ in sides], tuple(dict.fromkeys(warning for _, own in sides for warning in own))

    def answered(
        self, messages: list[Message], row: dict[str, Any], rivals: list[Message] | None = None
    ) -> tuple[list[int], tuple[str, ...]]:
        """The tokens of a dialogue that ends with an answer, and warnings. Refuses what the template would not show."""
        context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in messages[:-1]]
        dialogue = self.template.dialogue([*context, messages[-1]], row, rivals or ())
        turn, text = self.template.turn(dialogue), self._renderer.render(dialogue)
        warnings = turn.warnings if turn.answer.strip() in text else (*turn.warnings, _REWRITTEN)
        return self._whole(limited_ids(self.tokenizer, text, self.max_length)), warnings

    def unchecked(self, messages: list[Message], row: dict[str, Any]) -> list[int]:
        """For an answer that no training row may have, but that a model can write, such as an empty one."""
        text = self._renderer.render(Dialogue(messages, row.get("tools")))
        return self._whole(limited_ids(self.tokenizer, text, self.max_length))

    def text_ids(self, text: str) -> list[int]:
        return self._whole(text_sequence(self.tokenizer, text, self.max_length + 1, self.stop_tokens)[0].ids)

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self.tokenizer)

    def _whole(self, ids: list[int]) -> list[int]:
        """The score is read at the end, and a label is about the whole answer. So nothing is cut."""
        if len(ids) > self.max_length:
            fix = "Raise data.max_length" if self.max_length < self.tokenizer.model_max_length else "Shorten it"
            raise UnusableRow("too long", f"with its answer it has more than {self.max_length:,} tokens. {fix}")
        return ids


ENCODING = Encoding(build_processor=build_tokenizer, load_processor=load_tokenizer, encoder=RewardEncoder)
