"""Turns a row into the tokens of its prompt, followed by those of its reference."""

import json
from typing import Any

import pyarrow as pa

from ...data.chat.messages import Message
from ...data.chat.tokens import TokenSequence, decode
from ...data.rows import Encoded
from ...evaluation.answers import question_of
from ...models.tokenizers import load_tokenizer
from ...recipes import DistillRecipe
from ...store.records import RowText
from .. import Encoding
from ..chat.encoding import SequenceEncoder, build_tokenizer
from ..chat.prompt_encoding import as_context, prompt_ids, prompt_sequence


class DistillEncoder(SequenceEncoder):
    """A record has one sequence. Its one span is the reference, which may be empty."""

    schema = pa.schema([*SequenceEncoder.schema, ("content", pa.string()), ("reference", pa.string())])

    def __init__(self, recipe: DistillRecipe, tokenizer: Any) -> None:
        super().__init__(recipe, tokenizer)
        self.settings = recipe.distill

    def encode(self, content: dict[str, Any]) -> Encoded:
        sequence, reference, warnings = self.sequence(content, content.get("messages", [None])[-1])
        prompt = sequence.spans[0][0]
        tokens = max(len(sequence.ids), min(prompt + self.settings.max_new_tokens, self.max_length))
        record = {"ids": [sequence.ids], "spans": [sequence.spans], "reference": reference}
        record["content"] = json.dumps(content, ensure_ascii=False)
        return Encoded(record, tokens=tokens, trained_tokens=tokens - prompt, warnings=warnings)

    def sequence(
        self, content: dict[str, Any], answer: Message | None
    ) -> tuple[TokenSequence, str | None, tuple[str, ...]]:
        """The row's question with this answer, the answer as the template writes it, and warnings."""
        turns = [*map(as_context, question_of(content) or []), *([answer] if answer else [])]
        return prompt_sequence(self, self.template.dialogue(turns, content), answer is not None)

    def show(self, record: dict[str, Any]) -> RowText:
        if self.settings.on_policy < 1 and record["reference"] is not None:
            return super().show(record)
        return RowText(text=decode(self.tokenizer, prompt_ids(record)), trained=[])


ENCODING = Encoding(build_processor=build_tokenizer, load_processor=load_tokenizer, encoder=DistillEncoder)
