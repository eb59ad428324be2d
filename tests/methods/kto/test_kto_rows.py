import csv

import pytest

from support.layouts import bot, user
from support.tiny import write_rows
from tuneyard.cli.rows import recipe_for_file
from tuneyard.data.files.sources import find_files
from tuneyard.data.notes import RowWarnings
from tuneyard.data.rows import parse_rows
from tuneyard.errors import BadRow, UnusableRow, UserError
from tuneyard.methods import row_format
from tuneyard.methods.kto.balance import check_labels

ROW = {"prompt": "ASK", "completion": "SAY"}


@pytest.fixture
def read(tmp_path):
    """Each row's content or fault, and the warnings."""

    def read_rows(rows, *overrides, method="kto", as_csv=False):
        path = write_rows(tmp_path / ("rows.csv" if as_csv else "rows.jsonl"), rows)
        if as_csv:
            with path.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        recipe = recipe_for_file(method, str(path), list(overrides))
        files, warnings = find_files(recipe.data.train, "train", tmp_path), RowWarnings()
        found = [row for _, row in parse_rows(files, row_format(method), recipe.data, warnings)]
        return [row if isinstance(row, BadRow) else row.content for row in found], warnings.lines()

    return read_rows


@pytest.mark.parametrize("as_csv", [False, True])
@pytest.mark.parametrize(
    ("column", "up", "down"),
    [
        ("label", True, False),
        ("kto_tag", 1, 0),
        ("label", 1.0, 0.0),
        ("vote", "+1", -1),
        ("Thumbs", "Up", " down"),
        ("thumbsUp", "TRUE", "FALSE"),
        ("liked", "t", "f"),
        ("rating", "thumbs_up", "thumbsDown"),
        ("User Feedback", "👍🏽", "👎"),
        ("helpful", "Yes", "no"),
    ],
)
def test_votes_are_read_as_products_store_them(read, column, up, down, as_csv):
    (good, bad, unrated), warnings = read([ROW | {column: vote} for vote in (up, down, None)], as_csv=as_csv)
    assert (good.pop("label") > 0, good) == (True, {"messages": [user(), bot()]})
    assert (bad.pop("label") > 0, bad) == (False, {"prompt": [user()], "completion": [bot()]})
    assert (type(unrated), unrated.reason, warnings) == (UnusableRow, "no vote", [])


def test_a_column_for_each_button_leaves_a_row_unrated_when_neither_was_pressed(read):
    rows, _ = read([ROW | {"thumbs_up": up, "thumbs_down": down} for up, down in ((1, 0), (0, 1), (0, 0))])
    assert [rows[0]["label"], rows[1]["label"], rows[2].reason] == [True, False, "no vote"]
    (inverted,), _ = read([ROW | {"thumbs_down": True}], "data.columns.label=thumbs_down")
    assert "marks the bad answers" in inverted.detail


def test_a_vote_may_be_in_an_object_or_repeated_and_a_class_is_not_taken_for_it(read):
    rows, warnings = read(
        [
            ROW | {"feedback": {"score": 0, "comment": "Wrong"}},
            ROW | {"thumbs": "down", "label": False},
            ROW | {"thumbs": None, "label": 1},
        ]
    )
    assert [rows[0]["label"], rows[1]["label"], rows[2].reason] == [0, False, "no vote"]
    assert len(warnings) == 1 and '"comment" in "feedback"' in warnings[0]


def test_a_rating_of_one_may_be_a_star_and_is_warned_of(read):
    _, warnings = read([ROW | {"thumbs": "up", "rating": 1}, ROW | {"rating": "up"}])
    assert not any("one star" in line for line in warnings)
    _, warnings = read([ROW | {"thumbs": "up"}, ROW | {"rating": 1}])
    assert sum("one star" in line for line in warnings) == 1
    assert read([ROW | {"rating": 1}], "data.columns.label=rating")[1] == []


@pytest.mark.parametrize("value", [4, 0.5, "billing", [1]])
def test_what_is_no_vote_makes_a_bad_row(read, value):
    (problem,), _ = read([ROW | {"rating": value}])
    assert (type(problem), problem.reason) == (BadRow, "unclear label") and '"rating"' in problem.detail


def test_only_what_follows_the_last_question_is_rated_and_the_rows_read_back(read):
    turns = [user("Hi"), bot("Hello"), user(), bot()]
    rows, _ = read([{"messages": turns, "label": label} for label in (True, False)])
    context = [user("Hi"), bot("Hello") | {"weight": 0}, user()]
    assert rows == [
        {"messages": [*context, bot()], "label": True},
        {"prompt": context, "completion": [bot()], "label": False},
    ]
    assert read(rows) == (rows, [])


def test_the_methods_point_to_each_other(read):
    assert read([{"prompt": "ASK", "chosen": "A", "rejected": "B"}])[0][0].method == "dpo"
    assert "method: sft" in read([ROW])[0][0].detail
    assert read([ROW | {"label": True}], method="dpo")[0][0].method == "kto"
    for label in (False, 0):
        assert "method: kto" in read([ROW | {"label": label}], method="sft")[0][0].detail
    for vote in ({"feedback": "down"}, {"label": -1}):
        assert "method: kto" in read([ROW | vote], method="sft")[1][0]


def test_zero_beside_minus_one_is_refused_since_it_may_be_no_vote():
    assert check_labels([1, 0]) == check_labels([1, -1]) == check_labels([True, False, -1]) == []
    with pytest.raises(UserError, match="2 rows labelled -1 and 1 labelled 0"):
        check_labels([1, 0, -1, -1])


def test_init_guesses_the_columns_and_check_says_how_the_votes_fall(tuneyard, tiny_llama, tmp_path):
    def check(down, *more):
        lines = [f"{at},Sky {at}?,Blue.,{'bad' if at < down else 'good'}\n" for at in range(44)]
        (tmp_path / "log.csv").write_text("id,User message,Bot reply,Verdict\n" + "".join(lines))
        if not (tmp_path / "kto.yaml").exists():
            assert tuneyard("init", "kto", "--data", "log.csv").code == 0
        splits = ("data.test_fraction=0", "data.validation_fraction=0")
        return tuneyard("check", "kto.yaml", f"model.name={tiny_llama}", *splits, "--show", 1, "--json", *more)

    checked = check(4).json
    assert checked["thumbs"] == {"up": 40, "down": 4, "weights": [0.55, 5.5]}
    assert checked["samples"][0]["trained"] == ["Blue.<|im_end|>"] and "thumbs down" in checked["samples"][0]["text"]
    assert "Only 4 of the 44 training rows have a thumbs down" in checked["warnings"][0]
    for outcome, words in (
        (check(0), "use method: sft"),
        (check(44), "Add answers with a thumbs up"),
        (check(4, "train.batch_size=1"), "train.batch_size must be at least 2"),
    ):
        assert outcome.code == 2 and words in outcome.err
