"""The codec, held to stock transformers. The tests of Mimi's real weights skip where those are not downloaded."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from huggingface_hub import try_to_load_from_cache
from transformers import MimiModel

from support.benchmarks import benchmark
from support.speech import FRAME, save_mimi, speech_recipe
from support.steps import prepare
from tuneyard.data.audio import read_frames
from tuneyard.methods.speech.codec import Codec


def codec_in(folder, mimi):
    return Codec(speech_recipe(folder, "from-scratch", f"data.codec={mimi}"))


@torch.no_grad()
def test_long_audio_goes_through_in_pieces_and_comes_out_as_from_one_call(tmp_path):
    codec, widths = codec_in(tmp_path, save_mimi(tmp_path / "mimi")), []
    stock = MimiModel.from_pretrained(tmp_path / "mimi")
    for layer in codec.model.modules():
        if isinstance(layer, torch.nn.Conv1d):
            layer.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[-1]))
    # Longer than the window of its attention, which is 125 frames.
    loudness = np.random.default_rng(0).uniform(0, 0.9, 170).repeat(FRAME)
    samples = (loudness * np.random.default_rng(1).uniform(-1, 1, len(loudness))).astype(np.float32)
    expected = stock.encode(torch.from_numpy(samples)[None, None], num_quantizers=4).audio_codes[0].numpy()
    codes = codec.encode(samples, 4)
    assert len(np.unique(expected[1:])) > 4
    assert (codes[1:] == expected[1:]).all()
    whole = stock.decode(torch.from_numpy(codes)[None]).audio_values[0, 0].numpy()
    np.testing.assert_allclose(codec.decode(torch.from_numpy(codes)), whole, atol=1e-5 * np.abs(whole).max())
    assert max(widths) < 60 * FRAME


def test_the_codecs_own_code_0_does_not_pass_for_silence(tmp_path):
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 5 * FRAME).astype(np.float32)
    model = MimiModel.from_pretrained(save_mimi(tmp_path / "mimi"))
    used = int(model.encode(torch.from_numpy(samples)[None, None]).audio_codes[0, 0, 0])
    # Code 0 takes that code's place, and code 7 is its twin.
    table = model.quantizer.semantic_residual_vector_quantizer.layers[0].codebook.embed_sum
    table[[0, used]] = table[[used, 0]]
    table[7] = table[0]
    model.save_pretrained(tmp_path / "changed")
    stock = MimiModel.from_pretrained(tmp_path / "changed").encode(torch.from_numpy(samples)[None, None])
    expected = stock.audio_codes[0, 0].tolist()
    assert 0 in expected
    assert codec_in(tmp_path, tmp_path / "changed").encode(samples, 2)[0].tolist() == [code or 7 for code in expected]


def test_a_recording_survives_the_real_codec_and_no_hum_comes_before_its_first_word(tmp_path):
    weights = try_to_load_from_cache("kyutai/mimi", "model.safetensors")
    if not (isinstance(weights, str) and shutil.which("espeak-ng")):
        pytest.skip("needs espeak-ng, and kyutai/mimi in the download cache")
    script, rate, texts = benchmark("speech_codec"), 44_100, ["it is blue", "it is green", "it is black"]
    said, audio = script.machine_says(texts[1], rate), np.zeros((round(1.6 * rate), 2))
    audio[round(0.54 * rate) :, 0][: len(said)] = said
    soundfile.write(tmp_path / "call.wav", audio, rate)
    words = script.alignments(texts[1], 0.54, len(said) / rate, "SPEAKER_MAIN")
    (tmp_path / "call.json").write_text(json.dumps({"alignments": words}))
    real = (f"data.codec={Path(weights).parent}", "data.codebook_size=null")
    prepared = prepare(speech_recipe(tmp_path, "from-scratch", *real, rows=[{"path": "call.wav"}]))

    (record,) = prepared.data.first_records(1)
    back, original = (
        Codec(prepared.recipe).decode(torch.tensor(record["codes"])),
        read_frames(str(tmp_path / "call.wav"), 0),
    )
    assert script.sounds_like(back, texts) == texts[1]
    assert script.distance(back, original) < 0.5 * script.distance(np.roll(original, FRAME), original)
    # The word begins 60 ms into frame 6.
    assert np.abs(back[6 * FRAME :][: FRAME // 2]).max() < 0.005 < 0.1 < np.abs(back).max()
