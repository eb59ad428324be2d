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
        ("Ticket #,Customer Name,Description,Team,Assigned Agent", "1,a,b,c,d", ["Description", "Team"]),
        ("User name,Customer,Agent", "a,b,c", ["Customer", "Agent"]),
        ("Bio,User name", "a,b", ["Bio", "User name"]),
        ("id,note", "1,a", []),
    ],
)
def test_the_prompt_and_the_answer_are_found_among_ids_and_dates(header, row, expected):
    rows = [dict(zip(header.split(","), row.split(","), strict=True))]
    assert list(guess_columns(SFTRecipe.info.column_hints, rows).values()) == expected


def test_init_names_the_columns_that_its_guess_leaves_out(tuneyard, tmp_path):
    (tmp_path / "export.csv").write_text("Kunde;Anliegen;Abteilung\nBo;Wo ist es?;Versand\n")
    assert 'The other columns are not used: ["Abteilung"].' in tuneyard("init", "sft", "--data", "export.csv").err


@pytest.mark.parametrize(
    ("text", "is_told"),
    [("Issue\tTeam\nLate\tshipping\n", True), ("prompt\tanswer\nLate\tshipping\n", False), ("\tProse.\n", False)],
)
def test_init_says_when_a_table_from_excel_would_be_trained_as_prose(tuneyard, tmp_path, text, is_told):
    (tmp_path / "saved.txt").write_text(text, encoding="utf-16")
    outcome = tuneyard("init", "sft", "--data", "saved.txt")
    assert (outcome.code, "give it the ending .tsv" in outcome.err) == (0, is_told)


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
