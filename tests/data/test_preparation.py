import csv
from datetime import UTC, datetime

import pytest

from support.steps import prepare
from support.tiny import colour_rows, write_rows
from tuneyard.data import split_tables, staging
from tuneyard.errors import UserError
from tuneyard.store.registry import Registry, Release


def lines_in(prepared, split):
    return set(prepared.data.split(split)["index"])


def test_a_rows_split_survives_new_data_another_seed_and_another_system_prompt(sft_recipe):
    first = prepare(sft_recipe(rows=colour_rows(200)))
    later = prepare(
        sft_recipe("seed=7", "data.system_prompt=Other", "data.chat_template=chatml", rows=colour_rows(400))
    )
    for split in ("train", "validation", "test"):
        assert lines_in(first, split) == {index for index in lines_in(later, split) if index < 200}
    assert 60 < later.data.summary.rows.test < 100
    assert 8 < later.data.summary.rows.validation < 35


def test_rows_with_one_opening_or_one_group_stay_together(sft_recipe):
    rows = [
        row | {"completion": answer, "user": index // 10}
        for index, row in enumerate(colour_rows(150))
        for answer in "ab"
    ]
    test = lines_in(prepare(sft_recipe(rows=rows)), "test")
    assert test == {index ^ 1 for index in test} != set()
    test = lines_in(prepare(sft_recipe("data.columns.group=user", "data.test_fraction=0.5", rows=rows)), "test")
    assert len(test) == 20 * len({index // 20 for index in test}) > 0


def test_max_rows_is_a_seeded_sample_and_not_the_head(sft_recipe):
    first, again, other = (prepare(sft_recipe("data.max_rows=20", f"seed={seed}")) for seed in (1, 1, 2))
    assert len(lines_in(first, "train")) == 20
    assert max(lines_in(first, "train")) > 80
    assert lines_in(first, "train") == lines_in(again, "train") != lines_in(other, "train")
    summary = first.data.summary
    assert summary.rows_kept + sum(summary.dropped.values()) == summary.rows_read == 120


def test_every_dropped_and_cut_row_is_counted_and_listed_with_its_line(sft_recipe):
    rows = colour_rows(60)
    rows[4]["completion"], rows[9]["prompt"], rows[19]["completion"] = "", "long " * 99, "long " * 99
    data = prepare(sft_recipe("data.max_length=80", rows=rows)).data
    assert (data.summary.dropped, data.summary.truncated) == ({"empty value": 1, "prompt too long": 1}, 1)
    with (data.folder / "dropped.csv").open() as file:
        listed = [(row["file"].rpartition("/")[2], row["line"], row["outcome"]) for row in csv.DictReader(file)]
    assert listed == [
        ("rows.jsonl", "5", "dropped"),
        ("rows.jsonl", "10", "dropped"),
        ("rows.jsonl", "20", "truncated"),
    ]


def test_too_many_bad_rows_stop_the_run(sft_recipe):
    rows = [*colour_rows(18), {"prompt": "a"}, {"prompt": "b", "completion": ""}]
    with pytest.raises(UserError, match=r"(?s)line 19.*line 20.*2 of 20 rows are bad"):
        prepare(sft_recipe(rows=rows))
    assert prepare(sft_recipe("data.max_bad_fraction=0.1", rows=rows)).data.summary.rows_kept == 18


def test_when_no_prompt_leaves_room_for_an_answer_the_run_stops(sft_recipe):
    with pytest.raises(UserError, match=r"(?s)Raise data.max_length.*None of the 120 rows"):
        prepare(sft_recipe("data.max_length=8"))


def test_a_swallowing_group_an_empty_split_and_an_overlapping_test_file_are_warned_of(sft_recipe, tmp_path):
    alike = prepare(sft_recipe(rows=[{"prompt": "Hi", "completion": str(number)} for number in range(30)])).data.summary
    assert alike.rows.train == 30
    assert "form one group" in alike.warnings[0]
    assert "not evaluated" in alike.warnings[-1]
    test = write_rows(tmp_path / "test.jsonl", colour_rows(10, first=115))
    overlapping = prepare(sft_recipe(f"data.test={test}", "data.validation_fraction=0")).data.summary
    assert overlapping.rows.model_dump() == {"train": 120, "validation": 0, "test": 10}
    assert overlapping.warnings[0].startswith("5 of the 10 rows in data.test")


def test_prepared_data_is_named_by_content_and_made_again_when_a_file_of_it_is_lost(sft_recipe, tmp_path):
    first = prepare(sft_recipe())
    copy = write_rows(tmp_path / "copy.jsonl", colour_rows(120))
    assert prepare(sft_recipe(f"data.train={copy}")).data.inputs_key == first.data.inputs_key
    assert prepare(sft_recipe(rows=colour_rows(121))).data.inputs_key != first.data.inputs_key
    (first.data.folder / "train.arrow").unlink()
    assert len(prepare(sft_recipe()).data.split("train")) == first.data.summary.rows.train


@pytest.mark.filterwarnings("ignore:.*fork")
def test_several_cores_prepare_the_same_rows_as_one(sft_recipe, monkeypatch):
    alone = prepare(sft_recipe("output_dir=" + sft_recipe().output_dir + "-alone")).data
    for name, value in {"_ROWS_WORTH_FORKING": 0, "usable_cores": lambda: 2}.items():
        monkeypatch.setattr(split_tables, name, value)
    monkeypatch.setattr(staging, "_CHUNK_ROWS", 7)
    together = prepare(sft_recipe()).data
    assert together.split("train").to_list() == alone.split("train").to_list()
    assert together.test_key == alone.test_key


def test_a_broken_test_file_is_not_hidden_by_a_large_training_file_nor_by_the_cache(sft_recipe, tmp_path):
    test = write_rows(tmp_path / "test.jsonl", [*colour_rows(2, 500), {"prompt": "Hi", "completion": ""}])
    assert prepare(sft_recipe(f"data.test={test}", "data.max_bad_fraction=0.5")).data.summary.rows.test == 2
    with pytest.raises(UserError, match=r"1 of 3 rows in data\.test are bad"):
        prepare(sft_recipe(f"data.test={test}"))


def test_a_growing_file_leaves_two_prepared_versions_the_releases_and_any_that_a_run_works_on(sft_recipe):
    other = prepare(sft_recipe("data.max_length=99", rows=colour_rows(10)))
    busy = prepare(sft_recipe(rows=colour_rows(10)))
    with busy.run.locked():
        later = [prepare(sft_recipe(rows=colour_rows(count))) for count in (11, 12, 13)]
    assert [one.data.folder.is_dir() for one in (other, busy, *later)] == [True, True, False, True, True]
    release = Release(run_id=later[1].run.id, released_at=datetime.now(UTC))
    busy.run.release_line.save(Registry(current=release.run_id, releases=[release]))
    prepare(sft_recipe(rows=colour_rows(14)))
    assert not busy.data.folder.exists() and later[1].data.folder.is_dir()


def test_the_summary_names_every_unused_column_and_each_held_out_file(sft_recipe, tmp_path):
    (folder := tmp_path / "all").mkdir()
    write_rows(folder / "train.jsonl", [row | {f"note{n % 9}": "x"} for n, row in enumerate(colour_rows(90))])
    write_rows(folder / "test.jsonl", colour_rows(7))
    summary = prepare(sft_recipe(f"data.train={folder}")).data.summary
    warnings = " ".join(summary.warnings)
    assert summary.rows_read == 90 and warnings.count("leaves out test.jsonl") == 1
    assert all(warnings.count(f'"note{n}" (10 rows)') == 1 for n in range(9))
