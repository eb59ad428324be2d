import json

import pytest

from support.killer import without_prefects_engine
from support.steps import Channel, prepare
from support.tiny import colour_rows, write_rows
from tuneyard.data.sets import read_set
from tuneyard.errors import UserError
from tuneyard.methods import row_format
from tuneyard.recipes.base import SetSettings
from tuneyard.tasks import prepare_data
from tuneyard.worker.__main__ import run_job


@pytest.fixture
def sets_of(sft_recipe, tmp_path, monkeypatch):
    """sets_of(rows, *overrides) prepares the rows as the set "old". `sets_of.jobs` lists the jobs that it took."""
    without_prefects_engine(monkeypatch.setattr)

    def run_here(jobs, command, log):
        prepared_sets.jobs += jobs
        run_job(jobs[0], Channel())

    def prepared_sets(rows, *overrides, training=None):
        file = write_rows(tmp_path / "old.jsonl", rows)
        prepared = prepare(sft_recipe(f"evaluate.sets.old.data={file}", *overrides, rows=training))
        return prepare_data.prepare_sets(prepared.recipe, prepared.data)["old"]

    prepared_sets.jobs = []
    monkeypatch.setattr(prepare_data, "run_jobs", run_here)
    return prepared_sets


def turns(prepared, count=1000):
    return [[turn["content"] for turn in json.loads(row["row"])["messages"]] for row in prepared.held_out(count)]


def test_a_set_is_read_with_its_own_columns_and_system_prompt(sets_of):
    rows, columns = [{"q": "One?", "a": "1"}], "evaluate.sets.old.columns={prompt: q, completion: a}"
    assert turns(sets_of(rows, columns)) == [["One?", "1"]]
    assert turns(sets_of(rows, columns, "evaluate.sets.old.system_prompt=Be: brief")) == [["Be: brief", "One?", "1"]]
    with pytest.raises(UserError, match=r"(?s)line 1.*evaluate\.sets\.old\.columns.*rows in evaluate\.sets\.old\.data"):
        sets_of(rows)


def test_a_set_is_prepared_once_however_the_training_rows_grow_and_again_when_it_changes(sets_of):
    first, later = (sets_of(colour_rows(9, 500), training=colour_rows(count)) for count in (50, 60))
    assert first.folder == later.folder and len(sets_of.jobs) == 1
    assert sets_of(colour_rows(9, 600)).test_key != first.test_key


def test_rows_that_training_has_too_are_counted_and_warned_of(sets_of, caplog):
    training = [row | {"user": number // 4} for number, row in enumerate(colour_rows(40))]
    overrides = ("data.test_fraction=0", "data.columns.group=user")
    assert sets_of(colour_rows(10, first=37), *overrides, training=training).trained_rows == 3
    assert "Set old: 3 of its 10 rows share their prompt" in caplog.text


def test_a_set_with_a_floor_loses_no_row(sets_of, caplog):
    rows = colour_rows(30, 500)
    sampled = sets_of(rows, "evaluate.max_rows=8")
    assert len(sampled.held_out(8)) == 8 and "sample of 8 of its 30 rows" in caplog.text
    assert [row["row"] for row in sampled.held_out(8)] == list(sampled.sample("test", 8)["row"])
    whole = sets_of(rows, "evaluate.max_rows=8", "evaluate.sets.old.floor=1")
    assert len(whole.held_out(8)) == len(whole.sample("test", 8)) == 30
    assert whole.test_key != sampled.test_key
    for lost in ({"prompt": "Hi", "completion": ""}, {"prompt": "long " * 99, "completion": "x"}):
        assert sets_of([*rows, lost], "data.max_length=80").summary.rows.test == 30
        with pytest.raises(UserError, match=r"(?s)line 31.*1 of the 31 rows.*must lose none"):
            sets_of([*rows, lost], "data.max_length=80", "evaluate.sets.old.floor=1")


def test_an_empty_or_missing_set_names_its_key(sets_of, tmp_path):
    with pytest.raises(UserError, match=r"evaluate\.sets\.old\.data holds no rows"):
        sets_of([])
    with pytest.raises(UserError, match=r"evaluate\.sets\.old\.data: .*olde\.jsonl does not exist"):
        sets_of([], f"evaluate.sets.old.data={tmp_path}/olde.jsonl")


def test_self_instructs_seed_tasks_are_a_set_without_a_run_or_a_tokenizer(sft_recipe, shared_data):
    file = shared_data / "self_instruct_seed_tasks.jsonl"
    tasks = [json.loads(line) for line in file.read_text().splitlines()]
    recipe = sft_recipe("evaluate.slices=is_classification")
    prepared = read_set(recipe, "general", SetSettings(data=[str(file)]), row_format("sft"))
    assert [row[-1].strip() for row in turns(prepared)] == [task["instances"][0]["output"].strip() for task in tasks]
    assert [json.loads(row["slices"]) for row in prepared.held_out(500)] == [
        {"is_classification": json.dumps(task["is_classification"])} for task in tasks
    ]


def test_check_reads_the_sets(sft_recipe, tuneyard, tmp_path):
    sft_recipe()
    write_rows(tmp_path / "old.jsonl", colour_rows(10, first=116))
    checked = tuneyard("check", "colours.yaml", "data.test_fraction=0", "evaluate.sets.old.data=old.jsonl", "--json")
    assert checked.json["sets"] == {"old": {"rows": 10, "trained_rows": 4}}
    assert any(warning.startswith("Set old: 4 of its 10 rows") for warning in checked.json["warnings"])


@pytest.mark.parametrize(
    ("metric", "row", "why"),
    [
        ("exact_match", {"text": "Wasps", "want": "pests"}, r"plain text.*evaluate\.sets\.old\.columns"),
        ("json_match", {"prompt": "Wasps", "completion": "pests"}, "No reference is JSON"),
        ("tool_call_match", {"prompt": "Wasps", "completion": "pests"}, "No row calls a tool"),
    ],
)
def test_a_set_whose_metric_can_have_no_value_stops_a_run_and_check(sets_of, tuneyard, caplog, metric, row, why):
    with pytest.raises(UserError, match=f"{metric} cannot be scored.*{why}"):
        sets_of([row], f"evaluate.sets.old.metric={metric}")
    assert "trained" not in caplog.text and ('Only "text" is scored' in caplog.text) == ("text" in row)
    checked = tuneyard("check", "colours.yaml", f"evaluate.sets.old={{data: old.jsonl, metric: {metric}}}")
    assert checked.code == 2 and f"{metric} cannot be scored" in checked.err


def test_one_row_that_suits_the_metric_is_enough(sets_of):
    rows = [{"text": "Wasps"}, {"prompt": "Wasps", "completion": "pests"}, {"prompt": "Bees", "completion": "[1]"}]
    assert sets_of(rows, "evaluate.sets.old.metric=json_match").summary.rows.test == 3
    assert sets_of(rows[1:], "evaluate.sets.old.metric=json_match").summary.rows.test == 2
