"""Does speech survive the real codec, and does a trained model say the right thing aloud?

    python benchmarks/speech_codec.py FOLDER

espeak-ng records stereo dialogues: a caller asks the colour of a thing, and the machine answers in one fixed voice.
They go through kyutai/mimi, `tuneyard run` and `tuneyard predict`. An answer is right if, of all the machine's recorded
answers, the WAV that `predict` wrote sounds most like the right one. The test callers' voices are not in training.
"""

import argparse
import io
import json
import random
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
import torch
import yaml
from speech_listening import COLOURS, QUESTIONS, TEST_VOICES, TRAINING_VOICES, speak
from transformers.audio_utils import mel_filter_bank

from tuneyard.data.audio import SAMPLE_RATE, read_frames
from tuneyard.methods.speech.codec import Codec
from tuneyard.recipes import SpeechRecipe, load_recipe

RATE, SECONDS = 22_050, 3.6
_THINGS = list(COLOURS)[:4]
_SENTENCES = "Your order has been shipped, and should arrive on Tuesday. Please hold the line while I look into that."


@cache
def machine_says(text: str, rate: int = RATE) -> np.ndarray:
    command = ["espeak-ng", "--stdout", "-z", "-v", "en-us", text]
    wav = subprocess.run(command, capture_output=True, check=True).stdout
    return soxr.resample(*soundfile.read(io.BytesIO(wav), dtype="float32"), rate)


def alignments(text: str, start: float, seconds: float, speaker: str) -> list[list[Any]]:
    """espeak-ng prints no timings, so a word is taken to last in proportion to its letters."""
    ends = np.cumsum([0, *(len(word) + 1 for word in text.split())]) / (len(text) + 1) * seconds + start
    return [[word, ends[at : at + 2].round(3).tolist(), speaker] for at, word in enumerate(text.split())]


def record(file: Path, thing: str, voice: str, rng: random.Random) -> dict[str, str]:
    question, answer = rng.choice(QUESTIONS).format(thing), f"it is {COLOURS[thing]}"
    asked, answered = soxr.resample(*speak(question, voice, rng), RATE), machine_says(answer)
    start = rng.uniform(0, 0.25)
    # In tenths of a second, so that few of the machine's channels differ and the codec's cache serves the rest.
    answer_at = round(start + len(asked) / RATE + 0.3, 1)
    audio = np.zeros((round(SECONDS * RATE), 2))
    audio[:, 1] = np.random.default_rng(rng.getrandbits(32)).normal(0, 0.002, len(audio))
    audio[round(answer_at * RATE) :, 0][: len(answered)] = answered
    audio[round(start * RATE) :, 1][: len(asked)] += rng.uniform(0.4, 1) * asked
    soundfile.write(file, audio, RATE)
    words = alignments(question, start, len(asked) / RATE, "USER")
    words += alignments(answer, answer_at, len(answered) / RATE, "SPEAKER_MAIN")
    file.with_suffix(".json").write_text(json.dumps({"alignments": words}), encoding="utf-8")
    return {"path": file.name, "answer": answer}


def write_split(folder: Path, name: str, count: int, voices: list[str]) -> list[str]:
    """Returns the right answers."""
    rng = random.Random(name)
    things = (_THINGS[number % len(_THINGS)] for number in range(count))
    rows = [record(folder / f"{name}-{at}.wav", thing, rng.choice(voices), rng) for at, thing in enumerate(things)]
    lines = (json.dumps({"path": row["path"]}) + "\n" for row in rows)
    (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
    return [row["answer"] for row in rows]


def decibels(samples: np.ndarray) -> np.ndarray:
    """(steps of 10 ms, 40 mel bands), of audio at 24 kHz."""
    power = torch.stft(torch.from_numpy(samples), 512, 240, window=torch.hann_window(512), return_complex=True).abs()
    return 10 * np.log10(
        power.square().T.numpy() @ mel_filter_bank(257, 40, 0, 8000, SAMPLE_RATE, None, "slaney") + 1e-3
    )


def distance(one: np.ndarray, other: np.ndarray) -> float:
    """The mean difference between two spectrograms, in decibels."""
    return float(np.abs(decibels(one) - decibels(other)).mean())


def sounds_like(samples: np.ndarray, texts: list[str]) -> str | None:
    """The text whose recording is nearest, once the two are aligned in time. None for silence."""
    sounding = np.flatnonzero(samples)
    if not len(sounding):
        return None
    heard = decibels(samples[sounding[0] : sounding[-1] + 1])

    def warped_distance(text: str) -> float:
        costs = np.abs(heard[:, None] - decibels(machine_says(text, SAMPLE_RATE))).mean(axis=2)
        best = np.cumsum(costs[0])
        for row in costs[1:]:
            arriving, along = np.minimum(best, np.append(np.inf, best[:-1])) + row, np.cumsum(row)
            best = along + np.minimum.accumulate(arriving - along)
        return best[-1] / sum(costs.shape)

    return min(texts, key=warped_distance)


def round_trips(recipe: SpeechRecipe, folder: Path) -> dict[str, float]:
    """Decibels between what was read from a file and what the codec gives back, beside a control."""
    codec, figures = Codec(recipe), {}
    for rate, codebooks in ((8_000, 8), (48_000, 8), (24_000, 32), (24_000, 8)):
        soundfile.write(folder / "sentences.wav", machine_says(_SENTENCES, rate), rate)
        samples = read_frames(str(folder / "sentences.wav"))
        back = codec.decode(torch.from_numpy(codec.encode(samples, codebooks)))
        figures[f"{rate} Hz, {codebooks} codebooks"] = distance(back, samples)
    return figures | {"the original, half a second late": distance(np.roll(samples, SAMPLE_RATE // 2), samples)}


def tuneyard(*arguments: object) -> str:
    command = [sys.executable, "-c", "from tuneyard.cli.main import main; main()", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the audio and the run go")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--rows", type=int, default=480, help="recordings to train on")
    parser.add_argument("--test-rows", type=int, default=40)
    arguments = parser.parse_args()
    if shutil.which("espeak-ng") is None:
        parser.error("espeak-ng is not installed")
    folder = arguments.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    write_split(folder, "train", arguments.rows, TRAINING_VOICES)
    references = write_split(folder, "test", arguments.test_rows, TEST_VOICES)
    train = {"max_steps": arguments.steps, "learning_rate": 2e-3, "warmup_steps": 30, "logging_steps": 20}
    values = {"method": "speech", "model": {"name": "from-scratch"}, "train": train}
    values["data"] = {"train": "train.jsonl", "test": "test.jsonl"}
    (file := folder / "aloud.yaml").write_text(yaml.safe_dump(values), encoding="utf-8")
    recipe = load_recipe(file, [f"output_dir={folder / 'runs'}"])
    assert isinstance(recipe, SpeechRecipe)
    print(json.dumps({"round_trip_db": round_trips(recipe, folder)}, indent=2), flush=True)

    run = json.loads(tuneyard("run", file, f"output_dir={folder / 'runs'}", "--json"))["run_dir"]
    asking = ("--file", folder / "test.jsonl", "--out", folder / "answers", "--max-new-tokens", 1)
    answers = [json.loads(line) for line in tuneyard("predict", run, *asking).splitlines()]
    written = [answer["machine_text"] for answer in answers]
    heard = [sounds_like(read_frames(answer["wav_file"]), sorted(set(references))) for answer in answers]
    pairs = {
        "right_in_text": (written, references),
        "right_aloud": (heard, references),
        "says_its_text": (heard, written),
    }
    figures = {
        name: np.mean([ours == theirs for ours, theirs in zip(*pair, strict=True)]) for name, pair in pairs.items()
    }
    print(json.dumps({"test_rows": len(references), "chance": 1 / len(_THINGS)} | figures, indent=2))


if __name__ == "__main__":
    main()
