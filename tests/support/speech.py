"""Small spoken dialogues, recordings, a tiny Mimi, and recipes for them."""

import json

import numpy as np
import soundfile
import yaml

from tuneyard.recipes import load_recipe

from .tiny import write_rows

FRAME = 1920


def prepared_row(folder, number=0, frames=None):
    """The user says "sky" in noise; the machine then says "blue" for two frames."""
    rng, frames = np.random.default_rng(number), frames or 7 + number % 4 * 6
    soundfile.write(folder / f"{number}.wav", rng.uniform(0.05, 0.5, frames * FRAME), 24000)
    codes = np.zeros((2, frames), dtype=int)
    codes[:, 3:5] = rng.integers(1, 16, (2, 2))
    return {
        "user_audio_path": f"{number}.wav",
        "machine_unit": codes.tolist(),
        "x-vector": rng.normal(size=(2, 3)).tolist(),
        "text_with_pad": ["[PAD] sky" + "[PAD]" * (frames - 2), "[PAD]" * 3 + " blue" + "[PAD]" * (frames - 4)],
        "not_aligned_percentage": 0.1,
    }


def recording(folder, name="call", seconds=2.4, words=None, rate=16000):
    """The machine's channel is noise, and the user's a constant 0.25."""
    noise = np.random.default_rng(len(name)).uniform(-0.5, 0.5, round(seconds * rate))
    soundfile.write(folder / f"{name}.wav", np.stack([noise, np.full_like(noise, 0.25)], axis=1), rate)
    words = words or [
        ["sky", [0.1, 0.4], "USER"],
        ["is", [0.8, 0.96], "SPEAKER_MAIN"],
        ["blue", [1.1, 1.3], "SPEAKER_MAIN"],
    ]
    (folder / f"{name}.json").write_text(json.dumps({"alignments": words}))
    return {"path": f"{name}.wav"}


def save_mimi(folder, seed=0, codebooks=8, codes=16):
    """transformers' own class, with Mimi's rates and random weights."""
    import torch
    from transformers import MimiConfig, MimiModel

    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "upsample_groups": 16, "num_filters": 2, "intermediate_size": 16, "codebook_dim": 8}
    sizes |= {"vector_quantization_hidden_dimension": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = MimiModel(MimiConfig(**sizes, num_hidden_layers=1, codebook_size=codes, num_quantizers=codebooks))
    for name, values in model.named_buffers():
        if name.endswith("embed_sum"):
            values.normal_(std=0.1)
    model.save_pretrained(folder)
    return folder


def speech_recipe(folder, model, *overrides, rows=None):
    """Also saved as folder/talk.yaml. It names no codec, so nothing is ever fetched."""
    write_rows(folder / "rows.jsonl", rows or [prepared_row(folder, number) for number in range(16)])
    values = {
        "method": "speech",
        "output_dir": "runs",
        "model": {"name": str(model)},
        "data": {"train": "rows.jsonl", "codec": None, "codebook_size": 16},
        "train": {"batch_size": 4, "max_steps": 4, "learning_rate": 0.003},
    }
    values["data"] |= {"validation_fraction": 0, "test_fraction": 0} if rows else {"test_fraction": 0.3}
    (folder / "talk.yaml").write_text(yaml.safe_dump(values))
    return load_recipe(folder / "talk.yaml", overrides)
