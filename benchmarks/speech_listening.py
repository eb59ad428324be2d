"""Does a speech model answer what it heard? Trains one from scratch on spoken questions, then asks in new voices.

    python benchmarks/speech_listening.py FOLDER

espeak-ng asks the colour of one of eight things. No test voice occurs in training. The model runs free and gets nothing
but audio; as a control, each question's answer is also compared with what the model says to another row's audio.
The machine's codes are a fixed pattern for each word, so this measures listening, and not the sound of the answer.
"""

import argparse
import io
import json
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from tuneyard.data.audio import FRAME_RATE, read_frames
from tuneyard.flows.speech_flow import speech_flow
from tuneyard.methods.speech.tokenizer import PAD, speech_format, transcript
from tuneyard.models.duplex import DuplexModel
from tuneyard.recipes import SpeechRecipe

COLOURS = {
    **{"sky": "blue", "grass": "green", "snow": "white", "coal": "black"},
    **{"lemon": "yellow", "cherry": "red", "carrot": "orange", "plum": "purple"},
}
QUESTIONS = ["what colour is the {}", "describe the {} please", "the {} is which colour", "tell me about the {}"]
ACCENTS = ["en-us", "en-gb", "en-gb-scotland", "en-gb-x-rp"]
TRAINING_VOICES = ["m1", "m2", "m3", "m4", "m5", "m6", "f1", "f2", "f3", "f4"]
TEST_VOICES = ["m7", "m8", "f5"]
ANSWER_WORDS = ["it", "is", *COLOURS.values()]


def speak(text: str, voice: str, rng: random.Random) -> tuple[np.ndarray, int]:
    speed, pitch = rng.randint(150, 200), rng.randint(30, 70)
    command = ["espeak-ng", "--stdout", "-z", "-v", f"{rng.choice(ACCENTS)}+{voice}", f"-s{speed}", f"-p{pitch}", text]
    return soundfile.read(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout))


def dialogue(file: Path, thing: str, voice: str, rng: random.Random) -> dict:
    question = rng.choice(QUESTIONS).format(thing)
    speech, rate = speak(question, voice, rng)
    start, length = rng.uniform(0, 0.25), len(speech) / rate
    answer_at = round((start + length) * FRAME_RATE) + 3
    frames = answer_at + 9
    audio = np.random.default_rng(rng.getrandbits(32)).normal(0, 0.002, int(frames / FRAME_RATE * rate))
    audio[int(start * rate) :][: len(speech)] += rng.uniform(0.4, 1) * speech
    soundfile.write(file, audio, rate)

    user, machine, codes = [PAD] * frames, [PAD] * frames, np.zeros((2, frames), dtype=int)
    letters = 0
    for word in question.split():
        # espeak-ng prints no timings, so a word is taken to last in proportion to its letters.
        letters += len(word) + 1
        user[round((start + length * letters / len(question)) * FRAME_RATE)] = word
    for number, word in enumerate(["it", "is", COLOURS[thing]]):
        at, code = answer_at + 2 * number, 1 + 2 * ANSWER_WORDS.index(word)
        machine[at], codes[:, at : at + 2] = word, [[code, code + 1], [code + 1, code]]
    return {
        "user_audio_path": file.name,
        "machine_unit": codes.tolist(),
        "text_with_pad": [" ".join(user), " ".join(machine)],
        "answer": f"it is {COLOURS[thing]}",
    }


def write_split(folder: Path, name: str, count: int, voices: list[str]) -> list[dict]:
    rng, things = random.Random(name), list(COLOURS)
    rows = [
        dialogue(folder / f"{name}-{number}.wav", things[number % len(things)], rng.choice(voices), rng)
        for number in range(count)
    ]
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return rows


def free_answers(model_dir: Path, files: list[Path]) -> list[str]:
    """Every file is padded to one length, so that its end tells the model nothing."""
    model, tokenizer = DuplexModel.from_pretrained(model_dir), AutoTokenizer.from_pretrained(model_dir)
    audio = pad_sequence([torch.from_numpy(read_frames(str(file))) for file in files], batch_first=True)
    voices = torch.tensor([speech_format(tokenizer).voice] * len(files))
    return [transcript(tokenizer, ids) for ids in model.converse(audio, voices).speaker_texts.tolist()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the audio and the run go")
    parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args()
    if shutil.which("espeak-ng") is None:
        parser.error("espeak-ng is not installed")
    folder = arguments.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    write_split(folder, "train", 800, TRAINING_VOICES)
    test = write_split(folder, "test", 160, TEST_VOICES)
    data = {"train": folder / "train.jsonl", "test": folder / "test.jsonl", "codec": None, "codebook_size": 32}
    train = {"max_steps": arguments.steps, "learning_rate": 2e-3, "warmup_steps": 30, "logging_steps": 20}
    settings = {"name": "listening", "output_dir": folder / "runs", "model": {"name": "from-scratch"}}
    result = speech_flow(SpeechRecipe.model_validate(settings | {"data": data, "train": train}))

    files, references = [folder / row["user_audio_path"] for row in test], [row["answer"] for row in test]
    figures = {"test_rows": len(test), "chance": 1 / len(COLOURS)}
    for name, audio in (("own_audio", files), ("shuffled_audio", random.Random(0).sample(files, len(files)))):
        answers = free_answers(result.model_dir, audio)
        figures[name] = sum(map(str.__eq__, answers, references)) / len(test)
    print(json.dumps(figures | {"turn_taking_accuracy": result.metrics.after["turn_taking_accuracy"]}, indent=2))


if __name__ == "__main__":
    main()
