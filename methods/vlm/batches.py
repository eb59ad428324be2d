"""Makes model input of sequences with images: first the host's work, which may run ahead, and then the tower's."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from PIL.Image import Image

from ...data.images import image_hash, load_image
from ...errors import BadRow, UserError
from ...models.adapters import without_adapter
from ...models.generation import pad_prompts
from ...models.micro_batches import pad_sequences
from .encoding import ImageSequence, Picture
from .features import REUSING_FEATURES, Features, FrozenTower, as_model_inputs
from .inputs import ImageInputs, blank_image, image_inputs, image_marks

# Why prefix sharing is off: a trie compares ids, and every image has the same ones.
NO_SHARING = "equal image tokens stand for different pictures"
# About how many image tokens one pass of a frozen tower makes. Mistral's builds a mask over all of them.
_TOKENS_A_PASS = 4096
_PENDING = "tuneyard_images"


@dataclass(frozen=True)
class _Pending:
    """The images of a batch that a frozen tower has yet to encode."""

    hashes: list[str]  # of all, in reading order
    kept: dict[str, Features]
    passes: list[tuple[list[str], ImageInputs]]


class Batcher:
    """With `reuse_features`, the vision side must not change while this is in use, and it gets no gradient."""

    def __init__(self, model: Any, processor: Any, reuse_features: bool = True) -> None:
        self.model, self.processor = without_adapter(model), processor
        reuses = reuse_features and self.model.config.model_type in REUSING_FEATURES
        self.tower = FrozenTower(self.model, processor) if reuses else None
        # A CPU gains nothing from a larger pass. An image that runs alone has the same bits whatever was cached
        # before, and so a resumed run has too.
        self.runs_images_together = self.model.device.type != "cpu"

    def for_another_thread(self) -> "Batcher":
        """A copy whose `collate` touches neither this one's tokenizer nor the device."""
        if self.tower:
            self.tower.kept("")  # which reads the weights once, for their fingerprint
        other = copy(self)
        other.processor = deepcopy(self.processor)
        return other

    def labelled(self, sequences: Sequence[ImageSequence]) -> dict[str, Any]:
        return self.finish(self.collate(sequences))

    def prompts(self, sequences: Sequence[ImageSequence]) -> dict[str, Any]:
        inputs = pad_prompts([sequence.ids for sequence in sequences], image_token=self.processor.image_token_id)
        return self.finish(self._with_images(inputs, sequences))

    def collate(self, sequences: Sequence[ImageSequence]) -> dict[str, Any]:
        """Decodes and resizes the images, and does not run the model."""
        return self._with_images(pad_sequences(sequences, self.processor.tokenizer.pad_token_id), sequences)

    def finish(self, inputs: dict[str, Any]) -> dict[str, Any]:
        pending: _Pending | None = inputs.pop(_PENDING, None)
        if pending is None or self.tower is None:
            return inputs
        features = dict(pending.kept)
        for hashes, images in pending.passes:
            features |= self.tower.run(hashes, images)
        return inputs | as_model_inputs([features[one] for one in pending.hashes])

    def _with_images(self, inputs: dict[str, Any], sequences: Sequence[ImageSequence]) -> dict[str, Any]:
        pictures = [picture for sequence in sequences for picture in sequence.pictures]
        if not pictures:
            return inputs
        marks = image_marks(self.processor, inputs["input_ids"]) * inputs["attention_mask"]
        inputs |= dict.fromkeys(self._token_types, marks)
        if self.tower is None:
            return inputs | self._processed(pictures).tensors
        distinct = {picture.hash: picture for picture in pictures}
        kept = {one: found for one in distinct if (found := self.tower.kept(one))}
        new = [picture for one, picture in distinct.items() if one not in kept]
        tokens_each = int((inputs["input_ids"] == self.model.config.image_token_id).sum()) // len(pictures)
        passes = [([one.hash for one in part], self._processed(part)) for part in self._passes(new, tokens_each)]
        return inputs | {_PENDING: _Pending([picture.hash for picture in pictures], kept, passes)}

    def _passes(self, pictures: list[Picture], tokens_each: int) -> Iterator[list[Picture]]:
        size = max(_TOKENS_A_PASS // tokens_each, 1) if self.runs_images_together else 1
        return (pictures[start : start + size] for start in range(0, len(pictures), size))

    def _processed(self, pictures: Sequence[Picture]) -> ImageInputs:
        inputs = image_inputs(self.processor, [*map(_unchanged_image, pictures)])
        for name, values in inputs.tensors.items():
            if values.dtype == torch.bfloat16:  # Llama 4's pixels are, whatever its model is in
                inputs.tensors[name] = values.to(self.model.dtype)
        return inputs

    @cached_property
    def _token_types(self) -> list[str]:
        return image_inputs(self.processor, [blank_image()]).token_types


def _unchanged_image(picture: Picture) -> Image:
    with suppress(BadRow):
        if image_hash(picture.location) == picture.hash:
            return load_image(picture.location)
    raise UserError(f"The image {picture.location} changed or vanished during the run. Put it back, or run again.")
