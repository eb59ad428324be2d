"""Turns an SFT row into token sequences and the spans that carry loss."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import pyarrow as pa

from ...data.chat_template import ChatTemplate
from ...data.chat_tokens import TokenSequence, dialogue_sequences, length_limit, show_sequences, text_sequence
from ...data.rows import Encoded
from ...models.tokenizers import fit_to_model, load_tokenizer, set_up_chat
from ...recipes import SFTRecipe
from ...store.records import RowText, StartingModel
from .. import Encoding


class SFTEncoder:
    schema = pa.schema({"ids": pa.list_(pa.list_(pa.int32())), "spans": pa.list_(pa.list_(pa.list_(pa.int32())))})
    forks = True

    def __init__(self, recipe: SFTRecipe, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.max_length = length_limit(tokenizer, recipe.data.max_length)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def encode(self, content: dict[str, Any]) -> Encoded:
        if "text" in content:
            sequence, cut = text_sequence(self.tokenizer, content["text"], self.max_length)
            sequences = [sequence]
        else:
            turns = self.template.turns(content["messages"], content.get("tools"))
            sequences, cut = dialogue_sequences(self.tokenizer, turns, self.max_length)
        return Encoded(
            {"ids": [sequence.ids for sequence in sequences], "spans": [sequence.spans for sequence in sequences]},
            tokens=max(len(sequence.ids) for sequence in sequences),
            trained_tokens=sum(sequence.trained_tokens for sequence in sequences),
            truncated=cut,
        )

    def show(self, record: dict[str, Any]) -> RowText:
        return show_sequences(self.tokenizer, sequences_of(record))


def sequences_of(record: dict[str, Any]) -> list[TokenSequence]:
    return [TokenSequence(ids, spans) for ids, spans in zip(record["ids"], record["spans"], strict=True)]


def build_tokenizer(
    recipe: SFTRecipe, start: StartingModel, training_rows: Callable[[], Iterator[dict[str, Any]]]
) -> tuple[Any, list[str]]:
    assert start.tokenizer.path
    tokenizer = load_tokenizer(start.tokenizer.path, recipe)
    fit_to_model(tokenizer, recipe, start)
    chat = recipe.data.chat_template or any("messages" in row for row in training_rows())
    return tokenizer, set_up_chat(tokenizer, recipe.data.chat_template) if chat else []


ENCODING = Encoding(build_processor=build_tokenizer, load_processor=load_tokenizer, encoder=SFTEncoder)
