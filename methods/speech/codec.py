"""The audio codec, which is fetched only when needed and whose output is cached."""

import hashlib
import json
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, MimiModel

from ...data.audio import FRAME_SAMPLES, SAMPLE_RATE, Samples
from ...errors import UserError
from ...models.devices import current_device
from ...models.duplex import SILENCE
from ...models.sources import resolve_source
from ...recipes import SpeechRecipe
from ...store.cache import audio_codes_file
from ...store.files import value_hash, write_text
from ...store.records import ModelSource

# The convolutions hold hundreds of numbers for each sample, so long audio goes through them in pieces.
_FRAMES_AT_ONCE = 50
# More than the convolutions look back.
_SETTLING_FRAMES = 6


class Codec:
    def __init__(self, recipe: SpeechRecipe, commit: str | None = None) -> None:
        """`commit` pins a Hub codec to the one that a model's rows were encoded with."""
        self.recipe, self.commit = recipe, commit

    @cached_property
    def source(self) -> ModelSource:
        if self.recipe.data.codec is None:
            raise UserError("data.codec is null. Name a Mimi model there, such as kyutai/mimi.")
        return resolve_source("data.codec", self.recipe.data.codec, self.commit, self.recipe, None, weights=True)

    @cached_property
    def config(self) -> Any:
        folder = self.source.path
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError):
            config = None
        if config is None or config.model_type != "mimi":
            raise UserError(f"data.codec: {self.recipe.data.codec} is no Mimi model. Name one, such as kyutai/mimi.")
        if (config.sampling_rate, config.frame_size) != (SAMPLE_RATE, FRAME_SAMPLES):
            raise UserError(f"data.codec: {self.recipe.data.codec} has no frames of 80 ms at 24 kHz. Name another.")
        return config

    @cached_property
    def model(self) -> Any:
        try:
            model = MimiModel.from_pretrained(self.source.path, config=self.config, dtype=torch.float32)
        except OSError:
            raise UserError(f"data.codec: {self.recipe.data.codec} has no readable weights. Copy it again.") from None
        return model.to(current_device())

    def check_fits(self, codebooks: int, codebook_size: int) -> None:
        if codebooks > self.config.num_quantizers or codebook_size != self.config.codebook_size:
            raise UserError(
                f"data.codec has {self.config.num_quantizers} codebooks of {self.config.codebook_size} codes, and the "
                f"model {codebooks} of {codebook_size}. Name the model's own codec, or fix data.codebooks and "
                "data.codebook_size."
            )

    def encode(self, samples: Samples, codebooks: int) -> np.ndarray:
        """(codebooks, frames). The first codebook never has code 0, which is ours for silence."""
        key = value_hash(hashlib.sha256(samples.tobytes()).hexdigest(), self.source.commit, codebooks)
        file, codes = audio_codes_file(self.recipe, key), None
        with suppress(OSError, ValueError):
            codes = np.array(json.loads(file.read_bytes()))
        if codes is None:
            codes = self._codes(torch.from_numpy(samples), codebooks).cpu().numpy()
            write_text(file, json.dumps(codes.tolist(), separators=(",", ":")))
        if not codes[0].all():
            codes[0, codes[0] == SILENCE] = self._nearest_to_code_0
        return codes

    @torch.no_grad()
    def decode(self, codes: torch.Tensor) -> Samples:
        """Our silence is some sound for the codec, and would colour the next word. It is given its own in its place."""
        codes, decoder = codes.to(self.model.device), self.model.decoder
        speaking, silence = codes[0] != SILENCE, self._codes(torch.zeros(_SETTLING_FRAMES * FRAME_SAMPLES), len(codes))
        states = decoder.upsample(self.model.quantizer.decode(codes.where(speaking, silence[:, -1:])[None]))
        states = decoder.decoder_transformer(states.mT).last_hidden_state.mT.unflatten(-1, (len(speaking), -1))
        parts = []
        for start in range(0, len(speaking), _FRAMES_AT_ONCE):
            first = max(0, start - _SETTLING_FRAMES)
            sound = decoder.decoder_seanet(states[:, :, first : start + _FRAMES_AT_ONCE].flatten(2))
            parts.append(sound.view(-1, FRAME_SAMPLES)[start - first :])
        return (torch.cat(parts) * speaking[:, None]).flatten().cpu().numpy()

    @torch.no_grad()
    def _codes(self, samples: torch.Tensor, codebooks: int) -> torch.Tensor:
        parts, past = [], dict[str, Any]()
        for part in samples.to(self.model.device).split(_FRAMES_AT_ONCE * FRAME_SAMPLES):
            output = self.model.encode(part[None, None], num_quantizers=codebooks, use_streaming=True, **past)
            past = {"encoder_cache": output.encoder_cache, "padding_cache": output.padding_cache}
            parts.append(output.audio_codes[0])
        return torch.cat(parts, dim=1)

    @cached_property
    @torch.no_grad()
    def _nearest_to_code_0(self) -> int:
        every_code = torch.arange(self.config.codebook_size, device=self.model.device)
        vectors = self.model.quantizer.decode(every_code[None, None])[0]  # (size, codes)
        return 1 + int((vectors[:, 1:] - vectors[:, :1]).norm(dim=0).argmin())
