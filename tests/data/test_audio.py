import numpy as np
import pytest
import soundfile

from tuneyard.data import audio
from tuneyard.data.audio import audio_info, audio_source, read_frames
from tuneyard.errors import BadRow


def sine(rate, seconds=0.8, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


@pytest.mark.parametrize("rate", [8000, 22050, 24000, 44100])
def test_any_rate_is_read_as_the_same_sound_at_24_khz(tmp_path, rate):
    soundfile.write(tmp_path / "a.wav", sine(rate), rate)
    samples = read_frames(str(tmp_path / "a.wav"))
    assert len(samples) == 10 * 1920
    assert np.abs(samples - sine(24000))[500:-500].max() < 1e-3


def test_a_window_is_that_part_of_one_channel_with_silence_past_the_end(tmp_path):
    left, right = sine(24000, 0.3), sine(24000, 0.3, 123)
    soundfile.write(tmp_path / "a.wav", np.stack([left, right], axis=1), 24000, subtype="FLOAT")
    source = str(tmp_path / "a.wav")
    assert (audio_info(source).frames, audio_info(source).channels) == (4, 2)
    np.testing.assert_allclose(read_frames(source, 0, 1, 1), left[1920:3840], atol=1e-6)
    np.testing.assert_allclose(read_frames(source, 1, 3, 2), np.pad(right[5760:], (0, 2400)), atol=1e-6)
    assert not read_frames(source, 0, 9, 1).any()


def test_paths_bytes_and_arrays_give_the_same_samples(tmp_path):
    soundfile.write(tmp_path / "a.flac", sine(24000), 24000)
    content = (tmp_path / "a.flac").read_bytes()
    array = {"array": sine(24000).tolist(), "sampling_rate": 24000}
    for value in ("a.flac", content, {"bytes": content, "path": "gone.flac"}, {"bytes": None, "path": "a.flac"}, array):
        np.testing.assert_allclose(read_frames(audio_source(value, tmp_path, "it")), sine(24000), atol=1e-4)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("gone.wav", "there is no file"),
        ("text.wav", "cannot be read"),
        ("empty.wav", "no samples"),
        ("nan.wav", "not numbers"),
        ("data:audio/wav;base64,abc", "cannot be read"),
        ("s3://bucket/a.wav", "not on this machine"),
        ({"array": [0, 30000], "sampling_rate": 24000}, "from -1 to 1"),
        ({"array": [0.1], "sampling_rate": 0}, "sampling_rate"),
        (12, "holds no audio"),
    ],
)
def test_what_is_not_audio_is_a_bad_row(tmp_path, value, message):
    (tmp_path / "text.wav").write_text("hello")
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 24000)
    soundfile.write(tmp_path / "nan.wav", np.full(9, np.nan), 24000, subtype="FLOAT")
    with pytest.raises(BadRow, match=message):
        read_frames(audio_source(value, tmp_path, "it"))


def test_audio_past_the_limit_is_refused_whole_and_read_in_windows(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(100 * (audio.MAX_SECONDS + 1)), 100)
    with pytest.raises(BadRow, match="longer than 30 minutes"):
        read_frames(str(tmp_path / "a.wav"))
    assert len(read_frames(str(tmp_path / "a.wav"), first=20_000, count=2)) == 3840
