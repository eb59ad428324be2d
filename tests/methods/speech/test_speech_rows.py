import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from support.speech import prepared_row, recording
from support.tiny import write_rows
from tuneyard.data.columns import Columns
from tuneyard.errors import BadRow, UnusableRow
from tuneyard.methods.speech.rows import ROWS
from tuneyard.recipes.speech import SpeechDataSettings


def read(fields, folder, **settings):
    data = SpeechDataSettings(train="rows.jsonl", **settings)
    return ROWS.read(Columns(fields, data.columns, folder), data)


def test_a_prepared_row_keeps_the_machines_voice_and_points_at_its_audio(tmp_path):
    fields = prepared_row(tmp_path)
    (row,) = read(fields, tmp_path)
    assert row.content["x-vector"] == [[], fields["x-vector"][1]]
    assert ROWS.linked_files(row.content) == [tmp_path / "0.wav"]
    as_table = {key.upper(): value if isinstance(value, str) else json.dumps(value) for key, value in fields.items()}
    assert read(as_table, tmp_path) == [row]


def test_the_same_audio_is_one_group_wherever_it_lies(tmp_path):
    first, other = prepared_row(tmp_path, 0), prepared_row(tmp_path, 1)
    (tmp_path / "copy.wav").write_bytes((tmp_path / "0.wav").read_bytes())
    groups = [read(row, tmp_path)[0].group for row in (first, first | {"user_audio_path": "copy.wav"}, other)]
    assert groups[0] == groups[1] != groups[2]


def test_poorly_aligned_rows_are_dropped_by_a_settable_limit(tmp_path):
    fields = prepared_row(tmp_path) | {"not_aligned_percentage": 0.5}
    with pytest.raises(UnusableRow, match=r"data\.max_not_aligned"):
        read(fields, tmp_path)
    assert read(fields, tmp_path, max_not_aligned=0.6)


@pytest.mark.parametrize(
    "change",
    [
        {"machine_unit": [[1, 2], [3]]},
        {"machine_unit": [1, 2]},
        {"machine_unit": [[1.5]]},
        {"machine_unit": [[-1]]},
        {"machine_unit": [[10**30]]},
        {"machine_unit": [["a"]]},
        {"machine_unit": None},
        {"x-vector": [0.1, 0.2]},
        {"x-vector": [[0.1], [float("nan")]]},
        {"text_with_pad": ["one"]},
        {"text_with_pad": "words"},
        {"not_aligned_percentage": "low"},
        {"user_audio_path": 3},
    ],
)
def test_a_malformed_column_is_named(tmp_path, change):
    with pytest.raises(BadRow, match=f'"{next(iter(change))}"'):
        read(prepared_row(tmp_path) | change, tmp_path)


def test_rows_prints_audio_embedded_in_parquet_in_a_form_that_reads_back(tmp_path, tuneyard):
    fields = prepared_row(tmp_path) | {"user_audio_path": {"bytes": (tmp_path / "0.wav").read_bytes(), "path": "x"}}
    pq.write_table(pa.Table.from_pylist([fields]), tmp_path / "rows.parquet")
    printed = tuneyard("rows", "rows.parquet", "--method", "speech").lines
    assert printed[0]["user_audio_path"].startswith("data:audio/wav;base64,UklGR")
    write_rows(tmp_path / "again.jsonl", printed)
    assert tuneyard("rows", "again.jsonl", "--method", "speech").lines == printed


def test_a_recordings_words_become_frames(tmp_path):
    (row,) = read(recording(tmp_path), tmp_path)
    assert (row.content["frames"], row.content["cut"]) == (30, False)
    assert row.content["user_words"] == [["sky", 1, 5]]
    assert row.content["machine_words"] == [["is", 10, 12], ["blue", 13, 17]]
    assert ROWS.linked_files(row.content) == [tmp_path / "call.wav", tmp_path / "call.json"]


def test_a_long_recording_is_cut_in_pauses_into_windows_of_one_group(tmp_path):
    rows = read(recording(tmp_path), tmp_path, max_length=15)
    windows = [(row.content["first_frame"], row.content["frames"], row.content["cut"]) for row in rows]
    assert windows == [(0, 10, True), (10, 14, True), (24, 6, False)]
    assert rows[1].content["machine_words"] == [["is", 0, 2], ["blue", 3, 7]]
    assert len({row.group for row in rows}) == 1


@pytest.mark.parametrize(
    ("sidecar", "message"),
    [
        (None, "no readable"),
        ("{", "is not JSON"),
        ("[]", "is not JSON"),
        ('{"alignments": [["a", [1, 0], "SPEAKER_MAIN"]]}', "word 1 of"),
        ('{"alignments": [["a", [0, NaN], "SPEAKER_MAIN"]]}', "word 1 of"),
        ('{"alignments": [["a", [100, 400], "SPEAKER_MAIN"]]}', "after the audio"),
        ('{"alignments": [["a", [0, 1], "BOT"]]}', r'only by "BOT".*data\.machine_speaker'),
    ],
)
def test_bad_alignments_are_named(tmp_path, sidecar, message):
    fields = recording(tmp_path)
    (tmp_path / "call.json").unlink()
    if sidecar:
        (tmp_path / "call.json").write_text(sidecar)
    with pytest.raises(BadRow, match=message):
        read(fields, tmp_path)


def test_the_machine_can_have_another_name_but_needs_its_own_channel(tmp_path):
    fields = recording(tmp_path, words=[["hi", [0, 1], "BOT"]])
    (row,) = read(fields, tmp_path, machine_speaker="BOT")
    assert "no words of the user" in row.warning
    soundfile.write(tmp_path / "call.wav", np.zeros(24000), 24000)
    with pytest.raises(BadRow, match="1 channel"):
        read(fields, tmp_path, machine_speaker="BOT")


def test_a_row_from_a_german_spreadsheet_on_windows_reads_like_the_clean_one(tmp_path):
    (tmp_path / "calls").mkdir()
    fields = prepared_row(tmp_path / "calls")
    table = {key.replace("_", " ").title(): str(value) for key, value in fields.items()}
    table |= {"User Audio Path": "calls\\0.wav", "Not Aligned Percentage": "0,1"}
    assert read(table, tmp_path) == read(fields, tmp_path / "calls")


def test_audio_past_the_limit_is_refused_by_its_header(tmp_path):
    fields = prepared_row(tmp_path)
    soundfile.write(tmp_path / "0.wav", np.zeros(100 * 1801), 100)
    with pytest.raises(BadRow, match="longer than 30 minutes"):
        read(fields, tmp_path)
