"""Turns an SFT row into token sequences and the spans that carry loss."""

import sys
from dataclasses import replace
from functools import partial
from typing import Any

from ...data.chat.tokens import DialogueTokens, TokenSequence, dialogue_tokens, text_sequence
from ...data.rows import WINDOW, Encoded
from ...data.windows import frame, room_between, window_ids, window_row
from ...errors import UnusableRow
from ...models.tokenizers import load_tokenizer
from .. import Encoding
from ..chat.encoding import SequenceEncoder, build_tokenizer


class SFTEncoder(SequenceEncoder):
    def __init__(self, recipe: Any, tokenizer: Any) -> None:
        super().__init__(recipe, tokenizer)
        self.splits = recipe.data.long_text == "split"

    def encode(self, content: dict[str, Any]) -> Encoded:
        if WINDOW in content:
            return self._window(content)
        if "text" not in content:
            dialogue = self.template.dialogue(content["messages"], content)
            turn_of = partial(self.template.turn, dialogue)
            return _encoded(dialogue_tokens(self.tokenizer, dialogue.messages, turn_of, self.max_length))
        limit = sys.maxsize if self.splits else self.max_length
        sequence, cut = text_sequence(self.tokenizer, content["text"], limit, self.stop_tokens)
        if len(sequence.ids) > self.max_length:
            return self._in_windows(content["text"], sequence.ids)
        return _encoded(DialogueTokens([sequence], cut))

    def _in_windows(self, text: str, ids: list[int]) -> Encoded:
        """`ids` are those of the whole text, so only the last window has the end token."""
        opening = frame(self.tokenizer, text)[0]
        ids = ids[len(opening) :] if ids[: len(opening)] == opening else ids
        sequences, windows = self._sequences(opening, ids, is_first=True), []
        for sequence in sequences:
            own = sequence.ids[len(opening) :]
            ends = sequence is sequences[-1] and own[-1] == self.tokenizer.eos_token_id
            row = window_row(self.tokenizer, own[: len(own) - ends], first=sequence is sequences[0], ends=ends)
            windows.append((row, _encoded(DialogueTokens([sequence]))))
        return replace(_encoded(DialogueTokens(sequences)), windows=tuple(windows))

    def _window(self, content: dict[str, Any]) -> Encoded:
        ids, end = window_ids(self.tokenizer, content), self.tokenizer.eos_token_id
        if content[WINDOW]["ends"] and end is not None:
            ids = [*ids, end]
        sequences = self._sequences(frame(self.tokenizer, content["text"])[0], ids, content[WINDOW]["first"])
        if not sequences:
            raise UnusableRow("too short", "it is a single token, so nothing follows to be learned")
        return _encoded(DialogueTokens(sequences))

    def _sequences(self, opening: list[int], ids: list[int], is_first: bool) -> list[TokenSequence]:
        """Each has the `opening`, such as BOS, and then the last token of the one before. So each label counts once."""
        room = room_between(opening, [], self.max_length, fewest=2)
        sequences = []
        for start in range(0, len(ids) - 1, room - 1):
            own = [*opening, *ids[start : start + room]]
            sequences.append(TokenSequence(own, [(1 if is_first and not start else len(opening) + 1, len(own))]))
        return sequences


def _encoded(tokens: DialogueTokens) -> Encoded:
    sequences = tokens.sequences
    return Encoded(
        {"ids": [sequence.ids for sequence in sequences], "spans": [sequence.spans for sequence in sequences]},
        tokens=max(len(sequence.ids) for sequence in sequences),
        trained_tokens=sum(sequence.trained_tokens for sequence in sequences),
        truncated=tokens.cut,
        warnings=tokens.warnings,
        lost_tokens=sum(sequence.lost for sequence in sequences),
    )


ENCODING = Encoding(build_processor=build_tokenizer, load_processor=load_tokenizer, encoder=SFTEncoder)
