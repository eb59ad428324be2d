"""Turns a GRPO row into the tokens of its prompt, followed by those of its reference."""

import json
from functools import cached_property
from typing import Any

import pyarrow as pa

from ...data.chat.tokens import decode
from ...data.rows import Encoded
from ...models.tokenizers import load_tokenizer
from ...recipes import GRPORecipe
from ...store.records import RowText
from .. import Encoding
from ..chat.encoding import SequenceEncoder, build_tokenizer
from ..chat.prompt_encoding import as_context, prompt_ids, prompt_sequence
from .tools import Toolbox


class PromptEncoder(SequenceEncoder):
    """A record has one sequence. Its one span is the reference, which may be empty."""

    schema = pa.schema(
        [
            *SequenceEncoder.schema,
            ("content", pa.string()),  # the row as JSON, for the rewards
            ("reference", pa.string()),  # as the template writes it
            ("generations", pa.int32()),
        ]
    )

    def __init__(self, recipe: GRPORecipe, tokenizer: Any) -> None:
        super().__init__(recipe, tokenizer)
        self.settings = recipe.grpo

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.settings, self.template, self.tokenizer)

    def encode(self, content: dict[str, Any]) -> Encoded:
        turns, has_reference = content.get("messages") or content["prompt"], "messages" in content
        context = [as_context(turn) for turn in turns[: len(turns) - has_reference]]
        if self.settings.tools and has_reference:
            # The calls that led to the reference are for the model to make.
            asked = [at for at, turn in enumerate(context) if turn["role"] == "user"]
            context = context[: asked[-1] + 1] if asked else context
        dialogue = self.template.dialogue(context + turns[len(turns) - has_reference :], self.toolbox.added_to(content))
        sequence, reference, warnings = prompt_sequence(self, dialogue, has_reference)
        prompt = sequence.spans[0][0]
        room = min(self.settings.max_new_tokens, self.max_length - prompt)
        if room < self.settings.max_new_tokens:
            warnings += (
                f"Some prompts leave less room than grpo.max_new_tokens within {self.max_length:,} tokens, so their "
                "answers are cut off sooner. Raise data.max_length.",
            )
        record = {
            "ids": [sequence.ids],
            "spans": [sequence.spans],
            "content": json.dumps(content, ensure_ascii=False),
            "reference": reference,
            "generations": self.settings.num_generations,
        }
        return Encoded(record, tokens=prompt + room, trained_tokens=room, warnings=warnings)

    def show(self, record: dict[str, Any]) -> RowText:
        """The loss is on answers that are not sampled yet."""
        return RowText(text=decode(self.tokenizer, prompt_ids(record)), trained=[])


ENCODING = Encoding(build_processor=build_tokenizer, load_processor=load_tokenizer, encoder=PromptEncoder)
