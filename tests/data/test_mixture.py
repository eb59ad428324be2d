"""Several sources in `data.train`, each with its own share and its own way to be read."""

import json
from collections import Counter

import fsspec
import pytest

from support.steps import prepare, relative_error
from support.tiny import colour_rows, write_rows
from tuneyard.data.chat.classes import answer_of
from tuneyard.data.feed_changes import compare_feeds
from tuneyard.errors import Interrupted, UserError
from tuneyard.evaluation.answers import answered_row
from tuneyard.evaluation.grading import apply_metrics
from tuneyard.methods import encoding
from tuneyard.store.feed import FeedDigest
from tuneyard.store.prompt_defaults import prompt_defaults
from tuneyard.store.records import Scores
from tuneyard.store.trials import validation_sample

CHAT = "path: chat.jsonl, columns: {prompt: q, completion: a}, system_prompt: Be kind."
NO_SPLITS = ("data.test_fraction=0", "data.validation_fraction=0")


def chats(count):
    return [
        {"q": f"Hello number {n}", "a": f"Hello there, how are you? I am number {n} and I say yes."}
        for n in range(count)
    ]


@pytest.fixture
def mixture(sft_recipe, tmp_path, monkeypatch):
    """mixture(settings of the chat source, *overrides) mixes 120 colour rows with `chat`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.collect", lambda *generation: 0)

    def make(settings, *overrides, chat=40, rows=None):
        write_rows(tmp_path / "chat.jsonl", chats(chat) if isinstance(chat, int) else chat)
        return sft_recipe(f"data.train=[rows.jsonl, {{{CHAT}, {settings}}}]", *overrides, rows=rows)

    return make


def texts(prepared, split="train"):
    method = encoding(prepared.recipe.method)
    encoder = method.encoder(prepared.recipe, method.load_processor(prepared.data.processor, prepared.recipe))
    return [encoder.show(record).text for record in prepared.data.split(split)]


def counts(prepared, word, split="train"):
    return Counter(text for text in texts(prepared, split) if word in text)


@pytest.mark.parametrize(
    ("settings", "override", "colours", "times"),
    [
        ("weight: 0.2", "seed=1", 120, {1: 30}),
        ("weight: 0.5", "seed=1", 120, {3: 40}),
        ("weight: 0.4, max_rows: 30", "seed=1", 120, {3: 20, 2: 10}),
        ("max_rows: 7", "seed=1", 120, {1: 7}),
        ("weight: 0.2", "data.max_rows=50", 40, {1: 10}),
        ("weight: 0.25", "data.train.0.weight=1.5", 120, {1: 20}),
    ],
)
def test_each_source_has_its_share_of_the_rows_and_repeats_evenly(mixture, settings, override, colours, times):
    prepared = prepare(mixture(settings, override, *NO_SPLITS))
    assert list(counts(prepared, "system\nYou name colours.").values()) == [1] * colours
    assert Counter(counts(prepared, "system\nBe kind.").values()) == times
    summary = prepared.data.summary
    assert summary.rows.train == len(texts(prepared)) == colours + sum(time * rows for time, rows in times.items())
    assert (summary.rows_kept, summary.rows_kept + sum(summary.dropped.values())) == (
        colours + sum(times.values()),
        160,
    )


def test_the_sample_follows_the_seed_and_stays_when_another_source_grows(mixture):
    first, other = (prepare(mixture("weight: 0.1", f"seed={seed}")) for seed in (1, 2))
    assert counts(first, "Be kind") != counts(other, "Be kind")
    assert texts(first, "test") == texts(other, "test")
    grown = prepare(mixture("weight: 0.1", "seed=1", rows=colour_rows(200)))
    assert counts(first, "Be kind") < counts(grown, "Be kind")


def test_a_weight_names_the_run_and_settings_that_change_no_row_do_not(mixture, sft_recipe):
    assert prepare(mixture("weight: 0.5")).run != prepare(mixture("weight: 0.6")).run
    assert prepare(sft_recipe("data.train.0.max_rows=500")).run == prepare(sft_recipe()).run


@pytest.mark.parametrize("grouped", [False, True])
def test_held_out_rows_are_never_trained_though_repeated_or_in_two_sources(mixture, grouped):
    copies = [{"q": row["prompt"], "a": row["completion"], "user": n // 3} for n, row in enumerate(colour_rows(120))]
    prepared = prepare(mixture("weight: 0.8", *["data.train.1.columns.group=user"] * grouped, chat=copies))
    trained, validated, tested = (
        [text.partition("user\n")[2] for text in texts(prepared, split)] for split in ("train", "validation", "test")
    )
    assert validated and len(tested) > 30 and max(Counter(trained).values()) > 3
    assert max(Counter(texts(prepared, "test")).values()) == 1
    assert not (set(trained) & {*validated, *tested} or set(validated) & set(tested))
    assert ("held out in another source" in prepared.data.files.dropped_rows.read_text()) == grouped


def test_a_huge_source_is_warned_of_until_a_row_limit_thins_its_held_out_rows(mixture):
    whole, limited = (prepare(mixture(settings, chat=1000)).data for settings in ("weight: 0.1", "max_rows: 10"))
    assert "so it decides the scores" in " ".join(whole.summary.warnings)
    sources = Counter(json.loads(row["slices"])["source"] for row in limited.held_out(1000))
    assert sources["chat.jsonl"] == 100 and sources["rows.jsonl"] > 15
    assert {row["row"] for row in limited.held_out(1000)} < {row["row"] for row in whole.held_out(1000)}


def test_a_broken_or_empty_source_is_not_hidden_by_a_large_one(mixture, sft_recipe):
    with pytest.raises(UserError, match=r"1 of 4 rows in data\.train \(chat\.jsonl\) are bad"):
        prepare(mixture("weight: 0.1", chat=[*chats(3), {"q": "Hi", "a": ""}]))
    with pytest.raises(UserError, match=r"chat\.jsonl has no row to train on"):
        prepare(mixture("weight: 0.1", chat=[{"q": "long " * 600, "a": "Yes"}]))
    own = "data.columns={prompt: prompt, completion: completion}"
    with pytest.raises(UserError, match=r"Fix data\.train\.1\.columns\. Without that key it takes data\.columns"):
        prepare(sft_recipe("data.train=[rows.jsonl, {path: chat.jsonl, weight: 0.1}]", own))


def test_a_plain_list_of_files_with_other_columns_is_pointed_to_a_mixture(sft_recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "chat.jsonl", chats(40))
    with pytest.raises(UserError, match=r"chat\.jsonl, line 1: .* its own in data\.train, as \{path: FILE, columns"):
        prepare(sft_recipe("data.train=[rows.jsonl, chat.jsonl]", "data.columns={prompt: prompt}"))


def test_free_text_beside_labels_leaves_the_classes_and_a_dry_feed_in_sight(mixture):
    chat = [*chats(300), *({"q": f"Is it {n}?", "a": "Yes"} for n in range(30))]
    before = prepare(mixture("weight: 0.5", chat=chat)).data
    assert sorted(before.classes.counts) == [f"It is {colour}." for colour in ("black", "blue", "green", "white")]
    after = prepare(mixture("weight: 0.5", chat=chat, rows=colour_rows(50))).data
    (change,) = compare_feeds(FeedDigest.stored_in(after.folder), FeedDigest.stored_in(before.folder))
    assert (change.reason, change.holds) == ("The source rows.jsonl shrank from the release's 120 rows to 50.", True)


def test_the_main_sources_system_prompt_is_remembered(mixture):
    swapped = prepare(mixture("max_rows: 30", "data.train.0.weight=0.2"))
    assert (prepare(mixture("weight: 0.2")).data.prompt_defaults.system) == "You name colours."
    assert prompt_defaults(swapped.run).system == "Be kind."
    without = prepare(mixture("max_rows: 30", "data.train.0.weight=0.2", "data.train.1.system_prompt=null"))
    assert prompt_defaults(without.run).system is None


def test_a_source_may_be_remote(mixture, tmp_path):
    local = mixture("weight: 0.5")
    fsspec.filesystem("memory").pipe("/mix/chat.jsonl", (tmp_path / "chat.jsonl").read_bytes())
    remote = mixture("weight: 0.5", "data.train.1.path=memory://mix/chat.jsonl")
    assert prepare(remote).run == prepare(local).run


def test_a_resumed_mixture_ends_with_the_same_weights(mixture):
    recipe = mixture("weight: 0.6", "train.num_train_epochs=2", chat=4, rows=colour_rows(12))
    whole, broken = prepare(recipe), prepare(recipe, fresh=True)
    whole.train()
    with pytest.raises(Interrupted):
        broken.train(stop_after=2)
    assert broken.train().resumed_from_step
    assert relative_error(broken.weights(), whole.weights()) == 0


def test_check_shows_each_sources_share_and_one_of_its_rows(mixture, tuneyard):
    recipe = mixture("weight: 0.5", *NO_SPLITS)
    arguments = ["check", "colours.yaml", f"data.train={json.dumps(recipe.model_dump()['data']['train'])}", *NO_SPLITS]
    tokens = Counter()
    prepared = prepare(recipe)
    for text, record in zip(texts(prepared), prepared.data.split("train"), strict=True):
        tokens["Be kind" in text] += len(record["ids"][0])
    out = tuneyard(*arguments).out
    share = f"{tokens[True] / tokens.total():.1%}"
    assert f"chat.jsonl: 50.0% of the rows (120, its 40 repeated 3.0 times), {share} of the tokens" in out
    assert "A training row of chat.jsonl" in out and "0 rows, which loses 0.0% of the tokens" in out
    assert [source["tokens"] for source in tuneyard(*arguments, "--json").json["sources"]] == [
        tokens[False],
        tokens[True],
    ]


def test_a_mixture_is_retrained_scored_by_source_and_asked_in_each_sources_columns(mixture, tuneyard, inline_jobs):
    from tuneyard.flows import retrain_flow

    short = ("train.max_steps=1", "evaluate.metrics=[]", "evaluate.max_new_tokens=1", "gate.tolerance=9")
    first = retrain_flow(mixture("weight: 0.3", *short))
    assert "## By source" in (first.run_dir / "report.html").read_text().replace("<h2>", "## ")
    grown = retrain_flow(mixture("weight: 0.3", *short, rows=colour_rows(130)), start_from="release")
    assert grown.released and grown.run_id != first.run_id
    own = tuneyard("eval", "colours", "--json").json
    assert {one["value"] for one in own["models"][0]["slices"]} >= {"rows.jsonl", "chat.jsonl"}
    assert "system turn" not in " ".join(own["warnings"])
    assert tuneyard("eval", "colours", "--data", "chat.jsonl", "--json").json["models"][0]["rows"] == 40
    assert len(tuneyard("predict", "colours", "--file", "chat.jsonl", "--max-new-tokens", 1).lines) == 40


def test_a_held_out_row_is_not_trained_through_a_source_that_reads_its_file_the_other_way_round(sft_recipe, tmp_path):
    (tmp_path / "words.json").write_text(json.dumps([{"en": f"word {n}", "de": f"Wort {n}"} for n in range(100)]))
    sources = [
        {"path": str(tmp_path / "words.json"), "columns": {"prompt": asked, "completion": answer}}
        for asked, answer in (("en", "de"), ("de", "en"))
    ]
    prepared = prepare(sft_recipe(f"data.train={json.dumps(sources)}"))
    trained, validated, tested = (
        Counter(text.partition("word ")[2].partition("<")[0] for text in texts(prepared, split))
        for split in ("train", "validation", "test")
    )
    assert validated and tested and set(trained.values()) == {2}
    assert sorted([*trained, *validated, *tested], key=int) == list(map(str, range(100)))


def test_free_text_is_no_class_on_a_sweeps_validation_rows(mixture):
    chat = [*chats(300), *({"q": f"Is it {n}?", "a": "Yes"} for n in range(30))]
    prepared = prepare(mixture("weight: 0.5", "data.validation_fraction=0.2", chat=chat))
    rows = validation_sample(prepared.data, 1000)
    # Right on every colour, and wrong on all of the chat.
    answers = [answered_row(at, row, answer_of(row.content), True) for at, row in enumerate(rows)]
    for answer, row in zip(answers, rows, strict=True):
        if "Be kind." in json.dumps(row.content):
            answer.answer, answer.answer_message = "No", None
    scores = apply_metrics(prepared.recipe, Scores(metrics={}, rows=answers), rows, ["macro_f1"], prepared.data.classes)
    assert "Yes" in (answer.reference for answer in answers)
    assert scores.metrics["macro_f1"] == 1
