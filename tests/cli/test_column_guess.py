import pytest

from tuneyard.cli.column_guess import guess_columns
from tuneyard.recipes import SFTRecipe


@pytest.mark.parametrize(
    ("header", "row", "expected"),
    [
        ("Ticket ID,Customer Question,Agent Reply,Date", "1,a,b,2024-01-02", ["Customer Question", "Agent Reply"]),
        ("Date,Customer message,Response", "x,a,b", ["Customer message", "Response"]),
        ("Answers,Questions", "a,b", ["Questions", "Answers"]),
        ("replyText,userText", "a,b", ["userText", "replyText"]),
        ("Nr,Datum,Frage,Antwort", "1,02.01.2024,a,b", ["Frage", "Antwort"]),
        ("review,stars", "a,5", ["review", "stars"]),
        ("id,note", "1,a", []),
    ],
)
def test_the_prompt_and_the_answer_are_found_among_ids_and_dates(header, row, expected):
    rows = [dict(zip(header.split(","), row.split(","), strict=True))]
    assert list(guess_columns(SFTRecipe.info.column_hints, rows).values()) == expected


def test_init_points_a_preference_file_to_dpo_and_rows_takes_a_recipe(tuneyard, tmp_path):
    (tmp_path / "pairs.csv").write_text("prompt,chosen,rejected\nHi,Hello,Go away\n")
    refused = tuneyard("init", "sft", "--data", "pairs.csv")
    assert (refused.code, "tuneyard init dpo" in refused.err, (tmp_path / "sft.yaml").exists()) == (2, True, False)
    assert tuneyard("init", "dpo", "--data", "pairs.csv").code == 0
    assert tuneyard("rows", "dpo.yaml").lines[0]["rejected"] == [{"role": "assistant", "content": "Go away"}]


def test_init_points_feedback_to_kto_though_the_first_answer_has_no_vote(tuneyard, tmp_path):
    (tmp_path / "log.csv").write_text("User Message,Bot Response,User Rating\nHi,Hello,\nHelp,No,Thumbs Down\n")
    refused = tuneyard("init", "reward", "--data", "log.csv")
    assert (refused.code, "tuneyard init kto" in refused.err) == (2, True)


@pytest.mark.parametrize("method", ["sft", "mlm"])
def test_init_reads_a_folder_of_markdown_as_documents_but_not_notes_beside_data(tuneyard, tmp_path, method):
    (tmp_path / "wiki" / ".editor").mkdir(parents=True)
    for name in ("a.md", "b.txt", ".editor/settings.json"):
        (tmp_path / "wiki" / name).write_text("One\nTwo")
    assert tuneyard("init", method, "--data", "wiki").code == 0
    assert tuneyard("rows", f"{method}.yaml").lines == [{"text": "One\nTwo"}] * 2
    (tmp_path / "wiki" / "rows.jsonl").write_text('{"text": "Three"}\n')
    assert tuneyard("init", method, "--data", "wiki", "--out", "lines.yaml").code == 0
    assert [row["text"] for row in tuneyard("rows", "lines.yaml").lines] == ["One", "Two", "Three"]
