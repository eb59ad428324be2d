from support.tiny import write_rows


def test_prose_keeps_its_outer_spaces_and_a_molecule_loses_them(tuneyard, tmp_path):
    rows = write_rows(tmp_path / "a.jsonl", [{"text": "    return 1\n"}, {"text": "\u3000你好"}, {"smiles": " CCO "}])
    texts = [row["text"] for row in tuneyard("rows", rows, "--method", "mlm").lines]
    assert texts == ["    return 1\n", "\u3000你好", "CCO"]
