"""Turns an image+text row into token sequences, with each image expanded as the processor expands it."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from statistics import mode
from typing import Any

import pyarrow as pa

from ...data.chat.messages import Message, text_of
from ...data.chat.template import ChatTemplate, Dialogue, Turn
from ...data.chat.tokens import TokenSequence, dialogue_tokens, length_limit, limited_ids, show_sequences, token_ids
from ...data.images import image_hash, load_image
from ...data.rows import Encoded
from ...errors import BadRow, UserError
from ...recipes import VLMRecipe
from ...store.records import RowText
from .. import Encoding
from .inputs import blank_image, image_inputs
from .processors import build_processor, load_processor
from .rows import count_images


@dataclass(frozen=True)
class Picture:
    location: str  # an absolute path or a data URI
    hash: str


@dataclass
class ImageSequence(TokenSequence):
    pictures: list[Picture] = field(default_factory=list)  # in the order of their tokens


class VLMEncoder:
    schema = pa.schema(
        {
            "ids": pa.list_(pa.list_(pa.int32())),
            "spans": pa.list_(pa.list_(pa.list_(pa.int32()))),
            "seen": pa.list_(pa.int32()),  # how many of the row's images each sequence holds
            "locations": pa.list_(pa.large_string()),
            "hashes": pa.list_(pa.string()),
        }
    )
    # The image processor runs torch, whose threads do not survive a fork.
    forks = False
    uses_index = False

    def __init__(self, recipe: VLMRecipe, processor: Any, today: bool = False) -> None:
        self.processor, self.tokenizer, self._today = processor, processor.tokenizer, today
        self.max_length = length_limit(self.tokenizer, recipe.data.max_length)
        self.prompt_warnings: list[str] = []
        self._by_size: dict[tuple[int, int], str] = {}

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.processor, self._today)

    @cached_property
    def _media_tokens(self) -> list[str]:
        """In Gemma 3 and Llama 4, the token that takes an image's features is not the one that the template writes."""
        ids = token_ids(self.tokenizer, image_inputs(self.processor, [blank_image()]).expansions[0])
        return [*self.processor.all_special_multimodal_tokens, self.tokenizer.convert_ids_to_tokens(mode(ids))]

    def encode(self, content: dict[str, Any]) -> Encoded:
        expansions = [self._expansion(location) for location in content["images"]]
        # Images stand in prompts only, and a prompt is kept whole or not at all: none is cut, and none carries loss.
        dialogue = self._dialogue(content["messages"], content)
        turn_of = partial(self._turn, dialogue, expansions)
        tokens = dialogue_tokens(self.tokenizer, dialogue.messages, turn_of, self.max_length)
        sequences = tokens.sequences
        totals = [0, *accumulate(text.count(self.processor.image_token) for text in expansions)]
        record = {
            "ids": [sequence.ids for sequence in sequences],
            "spans": [sequence.spans for sequence in sequences],
            "seen": [totals.index(sequence.ids.count(self.processor.image_token_id)) for sequence in sequences],
            "locations": content["images"],
            "hashes": [image_hash(location) for location in content["images"]],
        }
        trained = sum(sequence.trained_tokens for sequence in sequences)
        longest, lost = max(len(sequence.ids) for sequence in sequences), sequences[-1].lost
        return Encoded(record, longest, trained, tokens.cut, tokens.warnings, lost)

    def show(self, record: dict[str, Any]) -> RowText:
        return show_sequences(self.tokenizer, list(sequences_of(record)))

    def prompt(self, messages: list[Message], images: list[str], row: dict[str, Any] | None = None) -> ImageSequence:
        """What the model is given to write the next answer. `row` holds the tools and template arguments."""
        text, warnings = self.template.prompt(self._dialogue(messages, row or {}))
        self.prompt_warnings += warnings
        text = self._expand(text, [self._expansion(image) for image in images])
        return ImageSequence(token_ids(self.tokenizer, text), [], _pictures(images))

    def last_turn(self, content: dict[str, Any]) -> tuple[ImageSequence, str]:
        """The prompt of a row's last answer, as in training, and the text of that answer."""
        dialogue, images = self._dialogue(content["messages"], content), content["images"]
        turn = self._turn(dialogue, [self._expansion(image) for image in images], dialogue.messages)
        prompt = ImageSequence(limited_ids(self.tokenizer, turn.prompt, self.max_length), [], _pictures(images))
        return prompt, self.template.without_closing(turn.answer)

    def _dialogue(self, messages: list[Message], row: dict[str, Any]) -> Dialogue:
        self._check_text(messages)
        return self.template.dialogue(messages, row)

    def _turn(self, dialogue: Dialogue, expansions: list[str], messages: list[Message]) -> Turn:
        turn = self.template.turn(dialogue, messages)
        return replace(turn, prompt=self._expand(turn.prompt, expansions[: count_images(messages[:-1])]))

    def _check_text(self, messages: list[Message]) -> None:
        for message in messages:
            text = text_of(message) + repr(message | {"content": None})
            for token in self._media_tokens:
                if token in text:
                    raise BadRow(
                        "image token in text", f"its text holds {token}, the model's mark for media. Remove it"
                    )

    def _expand(self, prompt: str, expansions: list[str]) -> str:
        first, *rest = prompt.split(self.processor.image_token)
        if len(rest) != len(expansions):
            raise UserError(
                f"the chat template renders {len(rest)} of {len(expansions)} images. Keep images in user turns, and "
                f"use a template that writes {self.processor.image_token} for each, such as the model's own."
            )
        return first + "".join(expansion + text for expansion, text in zip(expansions, rest, strict=True))

    def _expansion(self, location: str) -> str:
        """The text that stands for an image, which depends on its size alone. Decoding finds a damaged file early."""
        image = load_image(location)
        if image.size not in self._by_size:
            try:
                self._by_size[image.size] = image_inputs(self.processor, [image]).expansions[0]
            except ValueError as error:
                raise BadRow("refused image", f"the model refuses its image ({error}). Crop or pad it") from None
        return self._by_size[image.size]


def _pictures(images: list[str]) -> list[Picture]:
    return [Picture(location, image_hash(location)) for location in images]


def sequences_of(record: dict[str, Any]) -> list[ImageSequence]:
    pictures = [Picture(*pair) for pair in zip(record["locations"], record["hashes"], strict=True)]
    columns = zip(record["ids"], record["spans"], record["seen"], strict=True)
    return [ImageSequence(ids, spans, pictures[:seen]) for ids, spans, seen in columns]


ENCODING = Encoding(build_processor=build_processor, load_processor=load_processor, encoder=VLMEncoder)
