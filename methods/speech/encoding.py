"""Turns a speech row into streams of equal length: codes, two texts, and a pointer to the user's audio."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from ...data.audio import FRAME_RATE, audio_info, read_frames
from ...data.chat.tokens import length_limit
from ...data.rows import Encoded
from ...errors import BadRow, UnusableRow
from ...models.duplex import SILENCE
from ...models.tokenizers import load_tokenizer
from ...recipes import SpeechRecipe
from ...store.records import RowText
from .. import Encoding
from .codec import Codec
from .recordings import MACHINE_CHANNEL, SLACK, Word, speaking
from .streams import positions, user_audio
from .tokenizer import PAD, SpeechFormat, build_tokenizer, pad_id, speech_format, transcript

_SPACED_PAD = re.compile(rf"(?<={re.escape(PAD)})\s+(?={re.escape(PAD)}|$)|(?<!\s)\s+(?={re.escape(PAD)})")


class SpeechEncoder:
    schema = pa.schema(
        {
            "audio": pa.large_string(),  # a path or a data: URI, whose last channel is the user
            "first_frame": pa.int32(),
            "codes": pa.list_(pa.list_(pa.uint16())),  # (codebooks, frames), not yet delayed
            "user_text": pa.list_(pa.int32()),
            "machine_text": pa.list_(pa.int32()),
            "voice": pa.list_(pa.float32()),
            "cut": pa.bool_(),  # the dialogue goes on after the last frame
        }
    )
    forks = False
    uses_index = False

    def __init__(self, recipe: SpeechRecipe, tokenizer: Any) -> None:
        self.tokenizer, self.pad, self.format = tokenizer, pad_id(tokenizer), speech_format(tokenizer)
        self.max_length = length_limit(tokenizer, recipe.data.max_length)
        self.codec = Codec(recipe, self.format.codec_commit)

    def encode(self, content: dict[str, Any]) -> Encoded:
        voice = voice_of(content, self.format)
        codes, user, machine = self._recording(content) if "path" in content else self._prepared(content)
        frames, cut, truncated = len(user), content.get("cut", False), None
        if frames + (not cut) > self.max_length:
            cut, truncated = True, f"{frames + 1:,} frames, cut to {self.max_length:,}"
            frames = min(frames, self.max_length)
        record = {
            "audio": content.get("path") or content["user_audio_path"],
            "first_frame": content.get("first_frame", 0),
            "codes": codes[:, :frames].tolist(),
            "user_text": user[:frames],
            "machine_text": machine[:frames],
            "voice": voice,
            "cut": cut,
        }
        # A file that is damaged after its header is found out now, and not in the middle of training.
        user_audio(record)
        return Encoded(record, positions(record), positions(record), truncated, lost_tokens=len(user) - frames)

    def show(self, record: dict[str, Any]) -> RowText:
        speaks = "".join("." if code == SILENCE else "#" for code in record["codes"][0])
        texts = [record["user_text"], record["machine_text"]]
        lines = [
            f"{len(speaks)} frames ({len(speaks) / FRAME_RATE:.2f} s) of {len(record['codes'])} codebooks",
            f"user: {self.tokenizer.decode(texts[0])}",
            f"machine: {self.tokenizer.decode(texts[1])}",
            f"machine speaks: {speaks}",
        ]
        return RowText(text="\n".join(lines), trained=[transcript(self.tokenizer, text) for text in texts])

    def _prepared(self, content: dict[str, Any]) -> tuple[np.ndarray, list[int], list[int]]:
        codes = np.array(content["machine_unit"])
        if len(codes) != self.format.codebooks:
            raise BadRow(
                "wrong size",
                f'"machine_unit" has {len(codes)} codebooks and the model {self.format.codebooks}. It must be '
                "codebooks × frames",
            )
        if codes.max() >= self.format.codebook_size:
            raise BadRow(
                "wrong size",
                f'"machine_unit" holds code {codes.max()}, and a codebook has {self.format.codebook_size} entries. '
                "Fix it, or data.codebook_size",
            )
        user, machine = (self._padded_text(text, codes.shape[1]) for text in content["text_with_pad"])
        lengths = {
            "the audio": audio_info(content["user_audio_path"]).frames,
            '"machine_unit"': codes.shape[1],
            "the user's text": len(user),
            "the machine's text": len(machine),
        }
        frames = max(lengths.values())
        if frames - min(lengths.values()) > SLACK:
            listing = ", ".join(f"{name} {length:,}" for name, length in lengths.items())
            raise BadRow(
                "unequal streams",
                f"its streams differ by more than {SLACK} frames of 80 ms ({listing}). Align them again; a text needs "
                "one token of this model's tokenizer a frame",
            )
        user, machine = (text + [self.pad] * (frames - len(text)) for text in (user, machine))
        # A row's first machine token is only ever an input, so words that open it move on by a frame.
        if machine[0] != self.pad and self.pad in machine:
            machine.insert(0, machine.pop(machine.index(self.pad)))
        return np.pad(codes, ((0, 0), (0, frames - codes.shape[1]))), user, machine

    def _padded_text(self, text: str, frames: int) -> list[int]:
        """A space before [PAD] is a frame of its own for some writers and a mere separator for others."""
        ids = self._ids(text)
        if len(ids) <= frames:
            return ids
        return min(ids, self._ids(_SPACED_PAD.sub("", text)), key=lambda own: abs(len(own) - frames))

    def _recording(self, content: dict[str, Any]) -> tuple[np.ndarray, list[int], list[int]]:
        frames = content["frames"]
        user, machine = ([Word(*word) for word in content[key]] for key in ("user_words", "machine_words"))
        # The user's word is written once it has been heard; the machine's as it starts to sound. A row's first
        # machine token is only ever an input, so no word is put there.
        user_text = self._place([(word.text, word.end) for word in user if word.start >= 0], frames)
        machine_text = self._place([(word.text, max(word.start, 1)) for word in machine if word.start >= 0], frames)
        self.codec.check_fits(self.format.codebooks, self.format.codebook_size)
        samples = read_frames(content["path"], MACHINE_CHANNEL, content["first_frame"], frames)
        return self.codec.encode(samples, self.format.codebooks) * speaking(machine, frames), user_text, machine_text

    def _place(self, words: list[tuple[str, int]], frames: int) -> list[int]:
        """A word's tokens take one frame each from its own on, later if those are taken, earlier at the row's end."""
        tokens = [(token, frame) for text, frame in words for token in self._ids(f" {text}")]
        if len(tokens) > frames:
            raise UnusableRow("too many tokens", f"a speaker has {len(tokens):,} tokens in {frames:,} frames")
        stream, free = [self.pad] * frames, 0
        for number, (token, frame) in enumerate(tokens):
            at = min(max(frame, free), frames - len(tokens) + number)
            stream[at], free = token, at + 1
        return stream

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


def voice_of(content: dict[str, Any], stored: SpeechFormat) -> list[float]:
    voice = content["x-vector"][1] if "x-vector" in content else stored.voice
    if len(voice) != len(stored.voice):
        raise BadRow(
            "wrong size",
            f'the machine\'s "x-vector" has {len(voice)} numbers and the model takes {len(stored.voice)}. Make all '
            "voices with one speaker model",
        )
    return voice


ENCODING = Encoding(build_processor=build_tokenizer, load_processor=load_tokenizer, encoder=SpeechEncoder)
