import numpy as np
import pytest
import soundfile
import soxr
import torch
from transformers import AutoTokenizer, MimiModel

from support.speech import FRAME, prepared_row, recording, save_mimi, speech_recipe
from support.steps import prepare
from tuneyard.errors import UserError
from tuneyard.methods.speech.streams import collate

PAD = 9


@pytest.fixture
def record(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.repeat([0.125, 0.25, 0.375, 0.5], FRAME), 24000)
    codes = [[0, 11, 0, 13], [0, 21, 0, 23], [0, 31, 0, 33]]
    fields = {"codes": codes, "user_text": [1, 2, PAD, 3], "machine_text": [PAD, 4, PAD, 5], "voice": [1.0]}
    return fields | {"audio": str(tmp_path / "a.wav"), "first_frame": 0, "cut": False}


def levels(batch):
    return batch["input_values"][0].view(-1, FRAME).mean(dim=1).tolist()


def test_the_delay_pattern_on_a_worked_example(record):
    batch = collate([record], PAD, mute_user=True)
    assert batch["speaker_codecs"].tolist() == [[[0, 0, 11, 0, 13], [0, 0, 0, 21, 0], [0, 0, 0, 31, 0]]]
    assert batch["speaker_codec_labels"].tolist() == [[[0, 11, 0, 13, 0], [0, 0, 21, 0, 23], [0, 0, 31, 0, 33]]]
    assert batch["listener_texts"].tolist() == [[PAD, 1, 2, PAD, 3]]
    assert batch["speaker_texts"].tolist() == [[PAD, 4, PAD, 5, PAD]]
    assert levels(batch) == [0.125, 0, 0.375, 0, 0]
    assert levels(collate([record], PAD, mute_user=False)) == [0.125, 0.25, 0.375, 0.5, 0]


def test_the_end_is_a_label_unless_the_dialogue_was_cut(record):
    labels = collate([record, record | {"cut": True}], PAD, True)["speaker_codec_labels"]
    assert labels[:, 0].tolist() == [[0, 11, 0, 13, 0], [0, 11, 0, 13, -100]]


def records(recipe):
    data = prepare(recipe).data
    return data.first_records(100), AutoTokenizer.from_pretrained(data.processor), data


def test_pad_becomes_one_token_and_nearly_equal_streams_are_padded(tmp_path, tiny_llama):
    row = prepared_row(tmp_path, frames=12)
    row["machine_unit"] = [codes[:9] for codes in row["machine_unit"]]
    row["text_with_pad"][1] = "[PAD] [PAD] [PAD] blue" + " [PAD]" * 8
    (record,), tokenizer, _ = records(speech_recipe(tmp_path, tiny_llama, rows=[row]))
    assert "[PAD]" not in AutoTokenizer.from_pretrained(tiny_llama).get_vocab()
    assert record["codes"] == [[*codes, 0, 0, 0] for codes in row["machine_unit"]]
    assert tokenizer.convert_ids_to_tokens(record["machine_text"]) == ["[PAD]"] * 3 + ["Ġblue"] + ["[PAD]"] * 8


def test_rows_that_do_not_fit_the_others_are_named(tmp_path):
    rows = [prepared_row(tmp_path, number, 12) for number in range(7)]
    rows[0]["machine_unit"] *= 2
    rows[1]["x-vector"] = [[1.0], [1.0]]
    rows[2]["machine_unit"][0][0] = 16
    rows[3]["text_with_pad"][0] += "[PAD]" * 6
    with pytest.raises(UserError) as error:
        prepare(speech_recipe(tmp_path, "from-scratch", rows=rows))
    for line, words in enumerate(["has 4 codebooks", "has 1 numbers", "holds code 16", "the user's text 18"], 1):
        assert any(f"line {line}:" in text and words in text for text in str(error.value).splitlines())


def test_a_prepared_row_past_the_limit_is_cut_and_counted(tmp_path):
    rows = [prepared_row(tmp_path, number, frames) for number, frames in enumerate([9, 10, 20])]
    found, _, data = records(speech_recipe(tmp_path, "from-scratch", "data.max_length=10", rows=rows))
    assert [(record["tokens"], record["cut"]) for record in found] == [(10, False), (10, True), (10, True)]
    assert data.summary.truncated == 2


def test_a_recording_is_encoded_by_mimi_once(tmp_path, tiny_llama, monkeypatch):
    mimi, rows = save_mimi(tmp_path / "mimi"), [recording(tmp_path)]
    (record,), tokenizer, _ = records(speech_recipe(tmp_path, tiny_llama, f"data.codec={mimi}", rows=rows))
    left = soxr.resample(soundfile.read(tmp_path / "call.wav", dtype="float32")[0][:, 0], 16000, 24000)
    expected = MimiModel.from_pretrained(mimi).encode(torch.from_numpy(left)[None, None]).audio_codes[0]
    assert len(expected[:, 10:17].unique()) > 2
    expected[:, :10] = expected[:, 17:] = 0
    found = torch.tensor(record["codes"])
    # The codec's own code 0 is replaced, since it would be taken for silence.
    assert found[0].nonzero().flatten().tolist() == list(range(10, 17))
    found[0] *= expected[0] != 0
    assert torch.equal(found, expected)
    for stream, words in (("user_text", {5: " sky"}), ("machine_text", {10: " is", 13: " blue"})):
        assert [tokenizer.decode(token) for token in record[stream]] == [words.get(at, "[PAD]") for at in range(30)]
    assert levels(collate([record], 0, False))[3] == pytest.approx(0.25, abs=1e-3)

    with monkeypatch.context() as patch:
        patch.delattr(MimiModel, "encode")
        (again,), _, _ = records(speech_recipe(tmp_path, "from-scratch", f"data.codec={mimi}", rows=rows))
    assert again["codes"] == record["codes"]
    save_mimi(mimi, seed=1)
    (other,), _, _ = records(speech_recipe(tmp_path, tiny_llama, f"data.codec={mimi}", rows=rows))
    assert other["codes"] != record["codes"]


def test_a_word_of_many_tokens_loses_none_at_the_rows_end(tmp_path, tiny_llama):
    words = [["xq", [0.0, 0.1], "SPEAKER_MAIN"], ["zzz", [0.1, 0.2], "SPEAKER_MAIN"], ["qqq", [0.7, 0.8], "USER"]]
    rows, codec = [recording(tmp_path, seconds=0.8, words=words)], f"data.codec={save_mimi(tmp_path / 'mimi')}"
    (record,), tokenizer, _ = records(speech_recipe(tmp_path, tiny_llama, codec, rows=rows))
    assert tokenizer.decode(record["machine_text"]) == "[PAD] xq zzz[PAD][PAD]"
    assert tokenizer.decode(record["user_text"]) == "[PAD]" * 6 + " qqq"


def test_recordings_need_a_codec_that_fits(tmp_path, tiny_llama):
    mimi, rows = save_mimi(tmp_path / "mimi"), [recording(tmp_path)]
    for overrides, message in [
        ([], "data.codec is null"),
        ([f"data.codec={tiny_llama}"], "no Mimi model"),
        ([f"data.codec={mimi}", "data.codebooks=9"], "has 8 codebooks"),
    ]:
        with pytest.raises(UserError, match=message):
            prepare(speech_recipe(tmp_path, "from-scratch", *overrides, rows=rows))
