"""Writes dialogues.jsonl: the user hums two notes, and after a pause the machine names them, last note first.

Run it as `python make_dialogues.py`. The machine's codes stand for no real codec: each note has a pattern of its own.
"""

import base64
import io
import json
from pathlib import Path

import numpy as np
import soundfile

NOTES = {"do": 262, "mi": 330, "sol": 392, "ti": 494}
# Enough for these pitches, and it keeps the file small. The pipeline resamples to 24 kHz.
RATE = 1600
FRAME = RATE * 80 // 1000
VOICES = [[1.0, 0.0], [0.0, 1.0]]


def dialogue(rng: np.random.Generator) -> dict:
    notes = [str(note) for note in rng.choice(list(NOTES), 2)]
    voice, frames = int(rng.integers(len(VOICES))), int(rng.integers(22, 26))
    audio = np.zeros(frames * FRAME)
    user, machine, codes = ["[PAD]"] * frames, ["[PAD]"] * frames, np.zeros((2, frames), dtype=int)
    at = int(rng.integers(0, 4))
    for note in notes:
        length = int(rng.integers(2, 4))
        phase = 2 * np.pi * NOTES[note] * rng.uniform(0.97, 1.03) * np.arange(length * FRAME) / RATE
        audio[at * FRAME : (at + length) * FRAME] = rng.uniform(0.1, 0.4) * np.sin(phase) * np.hanning(len(phase))
        user[at + length] = note
        at += length + 1
    at += 2
    for note in reversed(notes):
        index = list(NOTES).index(note)
        machine[at] = note
        # The first codebook says what is spoken, the second in which voice.
        codes[:, at : at + 3] = [1 + 3 * index + np.arange(3), [1 + 4 * voice + index] * 3]
        at += 3
    flac = io.BytesIO()
    soundfile.write(flac, audio, RATE, format="FLAC", subtype="PCM_S8")
    return {
        "text_with_pad": [" ".join(user), " ".join(machine)],
        "machine_unit": codes.tolist(),
        "x-vector": [[0.0, 0.0], VOICES[voice]],
        "not_aligned_percentage": 0.0,
        "user_audio_path": "data:audio/flac;base64," + base64.b64encode(flac.getvalue()).decode(),
    }


def dialogues(count: int = 240) -> list[dict]:
    rng = np.random.default_rng(0)
    return [dialogue(rng) for _ in range(count)]


if __name__ == "__main__":
    lines = [json.dumps(row, separators=(",", ":")) + "\n" for row in dialogues()]
    Path(__file__).with_name("dialogues.jsonl").write_text("".join(lines), encoding="utf-8")
