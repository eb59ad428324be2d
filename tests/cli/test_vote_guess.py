import pytest

from support.layouts import bot, user
from support.tiny import write_rows

READ = [{"messages": [user(), bot()], "label": True}, {"prompt": [user()], "completion": [bot()], "label": False}]


@pytest.mark.parametrize(
    ("header", "up", "down"),
    [
        ("Daumen,Frage,Antwort", "👍,ASK,SAY", "👎,ASK,SAY"),
        ("Question,Reply,User Feedback,Outcome", "ASK,SAY,Thanks,good", "ASK,SAY,Too slow,bad"),
        ("prompt,completion,rating,correct", "ASK,SAY,5,true", "ASK,SAY,1,false"),
        ("prompt,completion,label,Was it helpful?", "ASK,SAY,billing,Yes", "ASK,SAY,cards,No"),
        ("is_mobile,Kunde,Bot,User Score,Urteil", "0,ASK,SAY,4,up", "1,ASK,SAY,2,down"),
        ("thumbs_down,thumbs_up,Frage,Antwort", "false,true,ASK,SAY", "true,false,ASK,SAY"),
    ],
)
def test_init_finds_the_votes_by_their_values(tuneyard, tmp_path, header, up, down):
    (tmp_path / "log.csv").write_text(f"{header}\n{up}\n{down}\n", encoding="utf-8")
    assert "1 up and 1 down" in tuneyard("init", "kto", "--data", "log.csv").err
    assert tuneyard("rows", "kto.yaml").lines == READ


def test_init_finds_rare_votes_beside_a_dialogue_that_needs_no_guess(tuneyard, tmp_path):
    rows = [{"messages": [user(), bot()], "model": "a", "cached": at % 2 == 0} for at in range(50)]
    write_rows(tmp_path / "log.jsonl", [*rows, rows[0] | {"csat": "positive"}, rows[0] | {"csat": "negative"}])
    said = tuneyard("init", "kto", "--data", "log.jsonl").err
    assert 'data.columns: {"label": "csat"}' in said and "'positive' is a thumbs up" in said


def test_init_says_that_stars_are_no_votes(tuneyard, tmp_path):
    (tmp_path / "log.csv").write_text("Frage,Antwort,Rating\nASK,SAY,1\nASK,SAY,4\n")
    said = tuneyard("init", "kto", "--data", "log.csv").err
    assert '{"prompt": "Frage", "completion": "Antwort"}' in said and "No column of the first 2 rows" in said
