import json
from pathlib import Path

import pytest

from tuneyard.errors import UserError
from tuneyard.recipes import SFTRecipe, load_recipe
from tuneyard.recipes.fields import Anchor, fields_of, section_of
from tuneyard.recipes.loading import dump_recipe, with_overrides
from tuneyard.recipes.methods import RECIPES

MINIMAL = "model: {name: owner/model}\ndata: {train: rows.csv}\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sub").mkdir()

    def load(text=MINIMAL, *overrides, encoding="utf-8"):
        (tmp_path / "sub" / "tickets.yaml").write_text(text, encoding=encoding)
        return load_recipe("sub/tickets.yaml", overrides)

    return load


def test_paths_are_relative_to_the_file_and_in_overrides_to_the_working_directory(load, tmp_path):
    (tmp_path / "sub" / "mine.py").touch()
    recipe = load(MINIMAL + "evaluate: {metrics: [mine:f1]}", "data.test=[held.csv,owner/set]")
    assert recipe.data.train == [str(tmp_path / "sub" / "rows.csv")]
    assert recipe.data.test == [str(tmp_path / "held.csv"), "owner/set"]
    assert recipe.evaluate.metrics == [f"{tmp_path}/sub/mine.py:f1"]
    assert (recipe.name, recipe.model.name, recipe.output_dir) == ("tickets", "owner/model", str(tmp_path / "runs"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_as_windows_saves_it_reads_like_a_clean_one(load, encoding):
    text = MINIMAL + "name: 2026-01-31\ntrain:\n  learning_rate: 1e-3\nhub:\n  # repo_id: a/b\n"
    recipe = load(text.replace("\n", "\r\n"), encoding=encoding)
    assert (recipe.name, recipe.train.learning_rate) == ("2026-01-31", 0.001)


def test_an_override_keeps_the_other_values_of_its_section(load):
    recipe = with_overrides(load(MINIMAL + "train: {batch_size: 4}"), ["train.max_steps=3", "model.revision=007"])
    assert (recipe.train.batch_size, recipe.train.max_steps, recipe.model.revision) == (4, 3, "007")


def test_a_recipe_is_the_same_after_yaml_and_after_json(load):
    recipe = load(MINIMAL, "model.class=my.models:Net", "data.system_prompt=no", "train.optim_args.eps=1e-8")
    assert load(dump_recipe(recipe)) == recipe == SFTRecipe.model_validate(json.loads(recipe.model_dump_json()))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "train: {learning_rte: 1}",
            "tickets.yaml: train.learning_rte is not a setting. Did you mean train.learning_rate?",
        ),
        ("train: {per_device_train_batch_size: 1}", "Here that is train.batch_size."),
        ("learning_rate: 1", "Did you mean train.learning_rate?"),
        ("train: {batch_size: 0}", "train.batch_size should be greater than or equal to 1."),
        ("compute: {processes: many}", "compute.processes should be a valid integer or 'auto'."),
        ("train: 3", "train is a section."),
        ("method: stf", 'no method "stf"'),
        ("gate: {metric: valid_json}", "Add it to evaluate.metrics"),
        ("evaluate: {metrics: [bleu]}", 'no metric "bleu"'),
        ("name: ../up", "name: names a folder"),
        ("seed: 1\nseed: 2", 'line 4: "seed" is given twice'),
        ("train:\n\tbatch_size: 1", "line 4"),
        ("train:\n\xa0\xa0batch_size: 1", "line 4: a no-break space"),
        ("seed:\xa01", "line 3: a no-break space"),
        ("wandb:\n  name: You are the #1 agent", 'line 4: the text is cut at the # after "You are the"'),
        ("wandb:\n  name: {answer}", "wandb.name should be text. Put quotes"),
    ],
)
def test_a_mistake_is_named_with_its_mend(load, text, message):
    with pytest.raises(UserError) as error:
        load(MINIMAL + text)
    assert message in str(error.value)


@pytest.mark.parametrize(
    "override",
    [
        "hub.token=SECRET",
        "compute.env.HF_TOKEN=SECRET",
        "data.train=https://me:SECRET@host/a.csv",
        f"wandb.name=hf_SECRET{'x' * 30}",
    ],
)
def test_a_secret_in_a_recipe_is_refused_and_not_repeated(load, override):
    with pytest.raises(UserError, match="environment") as error:
        load(MINIMAL, override)
    assert "SECRET" not in str(error.value)


@pytest.mark.parametrize("method", RECIPES)
def test_every_field_has_a_description(method):
    sections = [RECIPES[method]]
    for section in sections:
        for name, field in fields_of(section).items():
            assert field.description, name
            sections += filter(None, [section_of(field)])


@pytest.mark.parametrize("text", ["1.10", "007", "0x1F", "1_000", "1e3", "12:30", "no", "On", "2024-02-01", ".inf"])
def test_text_that_yaml_would_retype_stays_as_typed(load, text):
    recipe = load(
        f"model: {{name: a/b, revision: {text}}}\nwandb:\n  name: {text}\n  tags:\n  - {text}\n"
        f"data:\n  train: a.csv\n  system_prompt: {text}\n  columns:\n    prompt: {text}\n"
    )
    assert [recipe.model.revision, recipe.wandb.name, recipe.data.system_prompt, *recipe.wandb.tags] == [text] * 4
    assert recipe.data.columns == {"prompt": text}
    assert load(dump_recipe(recipe)) == recipe
    assert load(MINIMAL, f"wandb.tags=[{text}, b]").wandb.tags == [text, "b"]


def test_other_values_keep_their_types_and_a_leading_zero_is_not_octal(load):
    recipe = load(MINIMAL + "name: 1.10\nseed: 010 #7\ntrain: {extra: {a: no, b: 1e-3, c: null}}\nwandb: {name: null}")
    assert (recipe.name, recipe.seed, recipe.wandb.name) == ("1.10", 10, None)
    assert recipe.train.extra == {"a": False, "b": 0.001, "c": None}


def test_a_comment_after_a_sentence_is_a_comment_and_a_quoted_hash_is_text(load):
    recipe = load(MINIMAL + "wandb:\n  name: first try # of two\n  group: 'our #1 team'")
    assert (recipe.wandb.name, recipe.wandb.group) == ("first try", "our #1 team")


URLS = [
    "s3://a:b@team/runs",
    "S3://team/runs",
    "gs:/team/runs",
    " az://team",
    "file:///srv/runs",
    "simplecache::s3://team",
]


@pytest.mark.parametrize("url", URLS)
@pytest.mark.parametrize("method", RECIPES)
def test_a_url_of_no_store_in_output_dir_is_refused_wherever_it_comes_from(load, method, url):
    from tuneyard.flows.parameters import deployed_recipe

    values = {"method": method, "model": {"name": "a/b"}, "data": {"train": "a.csv"}}
    for attempt in (
        lambda: load(f"{MINIMAL}\nmethod: {method}\noutput_dir: '{url}'"),
        lambda: load(MINIMAL, f"method={method}", f"output_dir={url}"),
        lambda: RECIPES[method](**values, output_dir=Path(url)),
        lambda: deployed_recipe(values, {"output_dir": url}, [], None),
    ):
        with pytest.raises((UserError, ValueError), match=r"(?s)output_dir.*is a URL"):
            attempt()


def path_keys(settings, prefix=""):
    for key, field in fields_of(settings).items():
        if section := section_of(field):
            yield from path_keys(section, f"{prefix}{key}.")
        elif any(isinstance(item, Anchor) for item in field.metadata):
            yield prefix + key


@pytest.mark.parametrize("method", RECIPES)
def test_no_key_but_the_datas_takes_a_url_and_none_takes_it_for_a_path(load, method):
    keys = set(path_keys(RECIPES[method]))
    assert {"train.resume_from_checkpoint", "model.adapter", "evaluate.metrics"} < keys
    for key in keys:
        with pytest.raises(UserError, match=f"{key}: .*URL"):
            load(MINIMAL, f"method={method}", f"{key}=s3:/team/own.py:name")
        if key not in ("data.train", "data.validation", "data.test"):
            with pytest.raises(UserError, match=f"{key}: this is a URL") as error:
                load(MINIMAL, f"method={method}", f"{key}=https://host/file?key=SECRET")
            assert "SECRET" not in str(error.value)


@pytest.mark.parametrize(
    "arguments",
    [
        ("export", "colours", "URL"),
        ("export", "URL"),
        ("init", "sft", "--out", "URL"),
        ("predict", "colours", "hello", "--out", "URL"),
        ("predict", "colours", "--image", "URL"),
        *((command, "URL") for command in ("run", "check", "runs", "promote", "rollback", "push", "join")),
        ("deploy", "URL", "--pool", "any"),
    ],
    ids=" ".join,
)
def test_no_argument_takes_a_url_for_a_path(tuneyard, tmp_path, arguments):
    outcome = tuneyard(*("s3:/team/out" if word == "URL" else word for word in arguments))
    assert (outcome.code, " a URL" in outcome.err, list(tmp_path.iterdir())) == (2, True, [])


def test_a_url_that_was_made_absolute_earlier_still_loads_and_starts_no_run(load, tmp_path):
    from tuneyard.tasks.preflight import writable_release_line

    recipe = load(MINIMAL, f"output_dir={tmp_path}/s3:/team/runs")
    with pytest.raises(UserError, match="is a URL"):
        writable_release_line(recipe)
    assert not (tmp_path / "s3:").exists()


def test_lora_null_says_that_it_does_not_turn_lora_off(load, caplog):
    assert load(MINIMAL + "lora:\n").lora.enabled
    assert not load(MINIMAL, "lora=null", "lora.enabled=false").lora.enabled
    assert not caplog.text
    assert load(MINIMAL + "lora: {enabled: false}", "lora=null").lora.enabled
    assert "lora=null means the default LoRA adapter" in caplog.text and "lora.enabled=false" in caplog.text
