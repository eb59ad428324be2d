"""Answers a WAV file, for `tuneyard predict`."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch

from ...data.audio import FRAME_RATE, audio_info, audio_source, is_embedded, read_frames, write_wav
from ...data.columns import Columns
from ...errors import BadRow, TuneyardError, UserError
from ...recipes import SpeechRecipe
from ...store.files import write_text
from .. import Prediction, Request
from .codec import Codec
from .encoding import voice_of
from .loading import can_converse
from .rows import voice_column
from .tokenizer import speech_format, transcript

# Silence after the audio, for the machine to answer in.
_EXTRA_FRAMES = 50


def predict(recipe: SpeechRecipe, model: Any, tokenizer: Any, request: Request) -> list[Prediction]:
    if request.images:
        raise UserError("This is a speech model, which cannot see --image. Give the path of a WAV file.")
    if not can_converse(model):
        raise UserError("This model cannot run frame by frame: its forward must take cache and use_cache.")
    stored, out = speech_format(tokenizer), request.out or Path.cwd() / "answers"
    questions = []
    for fields in request.rows:
        columns = Columns(fields, request.mapping, request.folder)
        questions.append((*_question(columns, tokenizer, request), voice_of(voice_column(columns), stored)))
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"--out: {out} cannot be made: {error.strerror}. Name a folder you can write.") from None
    codec, obstacle = _codec(recipe, tokenizer)
    predictions = []
    for source, frames, voice in questions:
        audio = read_frames(source, count=frames)
        answer = model.converse(torch.from_numpy(audio)[None], torch.tensor([voice]).float(), recipe.data.mute_user)
        texts = {
            "user_text": transcript(tokenizer, answer.listener_texts[0].tolist()),
            "machine_text": transcript(tokenizer, answer.speaker_texts[0].tolist()),
        }
        # Files of one name from two folders, or one file in two voices, must not overwrite each other's answers.
        tag = hashlib.sha256(audio.tobytes() + repr(voice).encode()).hexdigest()[:8]
        file = out / f"{'audio' if is_embedded(source) else Path(source).stem[:50]}-{tag}.json"
        write_text(file, json.dumps(texts | {"codes": answer.codes[0].tolist()}, ensure_ascii=False) + "\n")
        wav = file.with_suffix(".wav")
        if codec:
            write_wav(wav, codec.decode(answer.codes[0]))
        lines = [f"{who}: {texts[f'{who}_text'] or '(silent)'}" for who in ("user", "machine")] + [f"codes: {file}"]
        lines.append(f"audio: {wav}" if codec else f"audio: none. {obstacle}")
        files = {"codes_file": str(file), "wav_file": str(wav) if codec else None}
        predictions.append(Prediction("\n".join(lines), texts | files))
    return predictions


def _question(columns: Columns, tokenizer: Any, request: Request) -> tuple[str, int]:
    """The audio, and for how many frames to run."""
    name = columns.find("user_audio_path", "path", "prompt")
    if name is None:
        raise BadRow("unknown shape", f'its columns ({columns.listing}) hold no audio. Name one "user_audio_path"')
    source = audio_source(columns.value(name), columns.folder, columns.label(name))
    frames, limit = audio_info(source).frames, tokenizer.model_max_length - 1
    if frames > limit:
        raise BadRow(
            "audio too long",
            f"the audio lasts {frames / FRAME_RATE:,.0f} s, and the model takes {limit / FRAME_RATE:,.0f}. Split it",
        )
    return source, min(frames + (request.max_new_tokens or _EXTRA_FRAMES), limit)


def _codec(recipe: SpeechRecipe, tokenizer: Any) -> tuple[Codec | None, str]:
    """The codec, or why there is none: the transcripts and codes are worth having without it."""
    stored = speech_format(tokenizer)
    if recipe.data.codec is None:
        return None, "The run has no codec (data.codec is null)."
    codec = Codec(recipe, stored.codec_commit)
    try:
        codec.check_fits(stored.codebooks, stored.codebook_size)
        codec.model.eval()
    except TuneyardError as error:
        return None, str(error)
    return codec, ""
