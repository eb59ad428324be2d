"""Turns a pair into two token sequences that begin with the same prompt, and the spans that are compared."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...data.chat.tokens import (
    DialogueTokens,
    TokenSequence,
    dialogue_tokens,
    enough_text,
    prompt_too_long,
    text_sequence,
    token_count,
)
from ...data.rows import Encoded
from ...errors import BadRow, UnusableRow
from ...models.sharing.trie import common_length
from ...models.tokenizers import load_tokenizer
from .. import Encoding
from ..chat.encoding import SequenceEncoder, build_tokenizer

SIDES = ("chosen", "rejected")


class DPOEncoder(SequenceEncoder):
    """A record holds the chosen sequence, then the rejected one."""

    uses_index = True  # the reference log-probabilities are stored by it

    def encode(self, content: dict[str, Any]) -> Encoded:
        sides = self._texts(content) if is_plain_text(content) else [self._dialogue(content, side) for side in SIDES]
        (chosen, chosen_cut), (rejected, rejected_cut) = ((side.sequences[0], side.cut) for side in sides)
        cut = (chosen_cut and f"the chosen {chosen_cut}") or (rejected_cut and f"the rejected {rejected_cut}")
        if chosen.ids == rejected.ids and cut:
            raise UnusableRow(
                "identical after truncation",
                f"its answers differ only past {self.max_length:,} tokens. Raise data.max_length",
            )
        if chosen.ids == rejected.ids:
            raise UnusableRow("identical answers", "its two answers come to the same tokens")
        return Encoded(
            {"ids": [chosen.ids, rejected.ids], "spans": [chosen.spans, rejected.spans]},
            # Both answers are in memory together, behind one prompt.
            tokens=len(chosen.ids) + len(rejected.ids) - len(prompt_ids(chosen)),
            trained_tokens=chosen.trained_tokens + rejected.trained_tokens,
            truncated=cut,
            lost_tokens=chosen.lost + rejected.lost,
            warnings=tuple(dict.fromkeys(sides[0].warnings + sides[1].warnings)),
        )

    def _dialogue(self, content: dict[str, Any], side: str) -> DialogueTokens:
        context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in content["prompt"]]
        dialogue = self.template.dialogue(context + content[side], content, content["chosen"] + content["rejected"])
        turn_of = partial(self.template.turn, dialogue)
        tokens = dialogue_tokens(self.tokenizer, dialogue.messages, turn_of, self.max_length)
        if len(tokens.sequences) > 1:
            raise BadRow(
                "refused by the chat template",
                f'"{side}" has several answers, and the chat template rewrites the earlier ones, so no one sequence '
                "holds them all. End it at its first answer, or set data.chat_template to chatml",
            )
        return tokens

    def _texts(self, content: dict[str, Any]) -> list[DialogueTokens]:
        texts = [content["prompt"] + content[side] for side in SIDES]
        sides = [text_sequence(self.tokenizer, text, self.max_length, self.stop_tokens) for text in texts]
        seen = enough_text(self.tokenizer, content["prompt"], self.max_length)
        prompt = np.array(text_sequence(self.tokenizer, seen, 2**31)[0].ids)
        start = max(1, min(common_length(prompt, np.array(sequence.ids)) for sequence, _ in sides))
        if start >= self.max_length:
            raise prompt_too_long(token_count(len(prompt), seen == content["prompt"]), self.max_length)
        if any(start >= len(sequence.ids) for sequence, _ in sides):
            raise UnusableRow("no answer", "one of its texts ends with the words that both begin with")
        return [
            DialogueTokens([replace(sequence, spans=[(start, len(sequence.ids))])], cut and cut.removeprefix("the "))
            for sequence, cut in sides
        ]


def is_plain_text(content: dict[str, Any]) -> bool:
    return isinstance(content["prompt"], str)


def prompt_ids(sequence: TokenSequence) -> list[int]:
    return sequence.ids[: sequence.spans[0][0]]


ENCODING = Encoding(build_processor=build_tokenizer, load_processor=load_tokenizer, encoder=DPOEncoder)
