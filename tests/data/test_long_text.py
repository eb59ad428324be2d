"""Long plain text: what truncation loses, windows, and files that are a document each."""

import json
import random
from pathlib import Path

import fsspec
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.steps import prepare
from support.templates import assistant, encoder_for, user
from support.tiny import make_tokenizer, write_rows
from tuneyard.data.files.readers import read_rows
from tuneyard.data.files.sources import find_files
from tuneyard.errors import UserError
from tuneyard.methods.chat.encoding import sequences_of
from tuneyard.methods.mlm.encoding import MLMEncoder
from tuneyard.methods.sft.encoding import SFTEncoder
from tuneyard.recipes import MLMRecipe, SFTRecipe, load_recipe

SPLIT = ("data.train=docs", "data.long_text=split", "data.max_length=32", "data.system_prompt=null")


def document(number, words=60):
    choices = ["sky", "blue", "snow.\n\n", "天空", "Hello", "12,", "🙂"]
    return f"Number {number}: " + " ".join(random.Random(number).choices(choices, k=words)) + " end"


def splitter(tokenizer, max_length, recipe=SFTRecipe, encoder=SFTEncoder):
    data = {"train": "x", "max_length": max_length, "long_text": "split"}
    return encoder(recipe(model={"name": "x"}, data=data), tokenizer)


def labels(record):
    return [token for one in sequences_of(record) for start, end in one.spans for token in one.ids[start:end]]


@pytest.fixture
def docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("docs").mkdir()
    for number in range(20):
        Path(f"docs/{number:02}.{'md' if number % 2 else 'txt'}").write_text(document(number) + "\n", encoding="utf-8")
    return tmp_path / "docs"


@pytest.mark.parametrize("add_bos", [False, True])
def test_every_token_of_a_document_is_a_label_once_and_only_its_end_has_eos(add_bos):
    tokenizer, text = make_tokenizer(add_bos=add_bos), document(1)
    expected = [*tokenizer.encode(text)[1:], tokenizer.eos_token_id]
    for max_length in (3, 4, 17, len(expected) - 1, len(expected)):
        encoder = splitter(tokenizer, max_length)
        whole = encoder.encode({"text": text})
        assert [token for _, window in whole.windows for token in labels(window.record)] == expected
        assert labels(whole.record) == expected and not whole.truncated
        for content, window in whole.windows:
            (ids,) = window.record["ids"]
            assert len(ids) <= max_length and (ids[0] == tokenizer.bos_token_id) == add_bos
            assert encoder.encode(json.loads(json.dumps(content))).record == window.record


def test_a_text_that_fits_is_encoded_as_without_the_setting():
    tokenizer = make_tokenizer(add_bos=True)
    fits = len(tokenizer.encode(document(1))) + 1
    plain = encoder_for(tokenizer).encode({"text": document(1)})
    assert splitter(tokenizer, fits).encode({"text": document(1)}) == plain


def test_a_model_with_another_vocabulary_is_scored_on_a_window_in_its_own_tokens():
    ours, theirs = make_tokenizer(), make_tokenizer(markers=())
    ours.add_tokens(["Hello blue"])
    ((content, _), *_) = splitter(ours, 8).encode({"text": "Hello blue" * 30}).windows
    assert labels(splitter(theirs, 8).encode(content).record) == theirs.encode("Hello blue" * 8)[1:]


def test_a_masked_lms_windows_hold_every_token_between_its_special_ones():
    from tuneyard.methods.mlm.vocabulary import text_tokenizer

    tokenizer = text_tokenizer(lambda: iter([document(1)]), 300)
    encoder, (first, *inner, last) = splitter(tokenizer, 9, MLMRecipe, MLMEncoder), tokenizer.encode(document(1))
    windows = encoder.encode({"text": document(1)}).windows
    assert [window.record["ids"] for _, window in windows] == [
        [first, *inner[at : at + 7], last] for at in range(0, len(inner), 7)
    ]
    assert all(encoder.encode(content).record == window.record for content, window in windows)


def test_a_folder_of_documents_is_trained_whole_and_each_stays_in_one_split(sft_recipe, docs, tiny_llama):
    prepared, tokenizer = prepare(sft_recipe(*SPLIT, "train.max_steps=1")), AutoTokenizer.from_pretrained(tiny_llama)
    found, splits = {}, {}
    for split in ("train", "validation", "test"):
        for record in prepared.data.split(split):
            found.setdefault(record["index"], []).extend(labels(record))
            splits.setdefault(record["index"], set()).add(split)
    assert found == {n: [*tokenizer.encode(document(n))[1:], tokenizer.eos_token_id] for n in range(20)}
    assert {len(own) for own in splits.values()} == {1}
    summary = prepared.data.summary
    assert (summary.rows_read, summary.rows_kept, summary.truncated, summary.lengths["max"]) == (20, 20, 0, 32)

    prepared.train()
    model, windows = AutoModelForCausalLM.from_pretrained(tiny_llama), prepared.data.split("test")["ids"]
    with torch.no_grad():
        losses = [model(torch.tensor(ids), labels=torch.tensor(ids)).loss * (len(ids[0]) - 1) for ids in windows]
    expected = sum(losses) / sum(len(ids[0]) - 1 for ids in windows)
    assert prepared.evaluate()[0].metrics["loss"] == pytest.approx(float(expected), rel=1e-5)


def test_a_masked_lm_trains_and_is_scored_on_windows_that_each_have_their_own_masks(docs):
    Path("mlm.yaml").write_text(
        "method: mlm\nmodel: {name: from-scratch, config: {hidden_size: 32, num_hidden_layers: 1, vocab_size: 300}}\n"
        "data: {train: docs, long_text: split, max_length: 16}\ntrain: {max_steps: 1}"
    )
    prepared = prepare(load_recipe("mlm.yaml"))
    trainer = prepared.trainer()
    windows = [row for row in trainer.train_dataset if len(row["ids"]) == 16]
    masks = {tuple(trainer.batch_items(row, 0)[0].payload.predicted) for row in windows}
    assert len(masks) > 2 * len({row["index"] for row in windows})
    prepared.train()
    assert len(prepared.evaluate()[1].rows) == prepared.data.summary.rows.test > 5


def test_a_masked_lm_is_scored_on_all_of_a_document_that_was_not_prepared_for_it(docs):
    from tuneyard.methods import encoding
    from tuneyard.methods.loading import starting_model
    from tuneyard.store.samples import SampleRow, read_sample
    from tuneyard.worker.evaluate import score_model

    texts = [document(50), "Hello sky", document(51)]
    write_rows(Path("held.jsonl"), [{"text": text} for text in texts])
    Path("mlm.yaml").write_text(
        "method: mlm\nmodel: {name: from-scratch, config: {hidden_size: 32, num_hidden_layers: 1, vocab_size: 300}}\n"
        "data: {train: docs, test: held.jsonl, long_text: split, max_length: 16}"
    )
    ours = prepare(load_recipe("mlm.yaml"))
    tokenizer = encoding("mlm").load_processor(ours.data.processor, ours.recipe)
    scoring = (ours.recipe, ours.start, starting_model(ours.recipe, ours.start, tokenizer), tokenizer)
    documents = [SampleRow({"text": text}) for text in texts]
    whole, windows = score_model(*scoring, documents), score_model(*scoring, read_sample(ours.data, 500))
    assert len(windows.rows) > 10 and whole.metrics == pytest.approx(windows.metrics, rel=1e-5)
    assert ([row.reference for row in whole.rows], whole.truncated) == (texts, 0)
    ours.recipe.data.max_length = 8  # as for a model that takes less than the one that the windows were cut for
    assert score_model(*scoring, read_sample(ours.data, 500)).rows[0].reference == windows.rows[0].reference
    ours.recipe.data.long_text = "truncate"
    assert score_model(*scoring, documents).truncated == 2


def test_eval_warns_of_a_document_that_it_cuts_unless_it_is_split(docs, tiny_llama, tuneyard, plain_flows):
    write_rows(Path("held.jsonl"), [{"text": document(1)}, {"text": "Hello sky"}])
    command = ("eval", tiny_llama, "--data", "held.jsonl", "data.max_length=32", "--json")
    cut, whole = (
        " ".join(tuneyard(*command, f"data.long_text={how}").json["warnings"]) for how in ("truncate", "split")
    )
    assert "only a part of 1 of these 2 rows" in cut and "only a part" not in whole


def test_check_gives_the_share_of_tokens_that_truncation_loses_and_suggests_windows(sft_recipe, tuneyard, tiny_llama):
    texts, tokenizer = [document(1, 30_000), document(2), "Hello sky"], AutoTokenizer.from_pretrained(tiny_llama)
    sft_recipe(rows=[{"text": text} for text in texts])
    lengths = [len(tokenizer.encode(text)) + 1 for text in texts]
    result = tuneyard("check", "colours.yaml", "--json").json
    kept = sum(min(length, 512) for length in lengths) / sum(lengths)
    assert 1 - result["truncated_fraction"] == pytest.approx(kept, rel=1e-3)
    assert any(f"{1 - kept:.1%} of the tokens" in one and "data.long_text: split" in one for one in result["warnings"])


def test_the_turns_after_a_cut_count_as_lost():
    tokenizer, answer = make_tokenizer(), document(1)
    messages = [user("Hi"), assistant(answer), user(answer), assistant(answer)]
    whole = len(tokenizer.apply_chat_template(messages)["input_ids"])
    assert encoder_for(tokenizer, 40).encode({"messages": messages}).lost_tokens == pytest.approx(whole - 40, rel=0.05)


def test_without_the_setting_a_line_is_a_row_and_markdown_is_skipped_with_a_hint(sft_recipe, docs, caplog):
    summary = prepare(sft_recipe("data.train=docs")).data.summary
    assert summary.rows_read == sum(len(document(number).split("\n\n")) for number in range(0, 20, 2))
    assert "10 .txt files are read as one row a line" in " ".join(summary.warnings)
    assert "a .md file is read as one document" in caplog.text
    with pytest.raises(UserError, match=r"data\.long_text: split"):
        prepare(sft_recipe("data.train=docs/01.md"))


def read(location):
    files = find_files([str(location)], "train", Path("cache").absolute(), documents=True)
    return [row.problem.reason if row.problem else row.fields for file in files for row in read_rows(file, {"text"})]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_document_as_people_save_it_reads_like_a_clean_one(docs, encoding):
    text = '  {"text": "Café"} is JSON.\n\n\tSo “quoted”, it costs 5 €.'
    (docs / "01.md").write_bytes(f"\n \n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    assert read(docs / "01.md") == [{"text": text}]


def test_only_text_files_of_a_folder_or_glob_are_documents(docs):
    (folder := docs / "more").mkdir()
    for name, text in {
        "a.txt": "x\ny",
        "empty.md": "\n",
        "README.md": "z",
        "testing.md": "t",
        "training.md": "u",
    }.items():
        (folder / name).write_text(text)
    write_rows(folder / "rows.txt", [{"text": "1"}, {"text": "2"}])
    rows = [{"text": "x\ny"}, "empty document", *({"text": text} for text in "12tu")]
    fsspec.filesystem("memory").put(str(folder), "/documents", recursive=True)
    assert read(folder) == read(folder / "*") == read("memory://documents/") == rows
    assert read(folder / "a.txt") == [{"text": "x"}, {"text": "y"}]


def test_a_document_that_is_named_like_paperwork_is_not_skipped_silently(docs, caplog):
    for name in ("notice-period.txt", "_index.md", ".hidden.md"):
        (docs / name).write_text("z")
    fsspec.filesystem("memory").put(str(docs), "/paperwork", recursive=True)
    for location in (docs, docs / "*", "memory://paperwork/"):
        caplog.clear()
        assert len(read(location)) == 20
        assert caplog.text.count("Skipped _index.md, notice-period.txt:") == 1
