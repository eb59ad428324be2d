"""The entries of `data.train`, as a file, an override, the run form and a stored recipe give them."""

import pytest
from prefect.utilities.schema_tools import validate

from tuneyard import flows
from tuneyard.deployments.form import form_defaults, form_schema
from tuneyard.deployments.paths import Volume, with_job_paths
from tuneyard.errors import UserError
from tuneyard.flows.parameters import deployed_recipe
from tuneyard.recipes import load_recipe
from tuneyard.recipes.loading import dump_recipe
from tuneyard.recipes.search_space import own_choice, search_space, with_choice
from tuneyard.recipes.secrets import sealed, secret_values
from tuneyard.recipes.sources import source_names

MIXTURE = "[a.csv, {path: b.jsonl, weight: 0.2, columns: {prompt: 007}, system_prompt: null}]"


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(train, *overrides):
        file = tmp_path / "mix.yaml"
        file.write_text(
            f"model: {{name: a/b}}\ndata:\n  system_prompt: Hi\n  columns: {{prompt: q}}\n  train: {train}\n"
        )
        return load_recipe(file, overrides)

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    return load


def test_a_source_takes_from_data_what_it_does_not_set_and_null_is_none_also_once_stored(load, tmp_path):
    (tmp_path / "stored.yaml").write_text(dump_recipe(load(MIXTURE)))
    for data in (load(MIXTURE).data, load_recipe(tmp_path / "stored.yaml").data):
        assert [source.path for source in data.sources] == [str(tmp_path / "a.csv"), str(tmp_path / "b.jsonl")]
        read = [(data.for_source(number).columns, data.for_source(number).system_prompt) for number in (0, 1, None)]
        assert read == [({"prompt": "q"}, "Hi"), ({"prompt": "007"}, None), ({"prompt": "q"}, "Hi")]


def test_a_table_with_only_a_path_is_a_plain_location(load):
    assert load("[{path: a.csv}, b.csv]") == load("[a.csv, b.csv]")


def test_overrides_give_a_mixture_or_change_one_source(load, tmp_path):
    here = tmp_path / "elsewhere"
    assert load("a.csv", "data.train={path: c.csv, max_rows: 5}").data.model_dump()["train"] == [
        {"path": str(here / "c.csv"), "max_rows": 5}
    ]
    changes = ["data.train.1.weight=0.4", "data.train.0.path=c.csv", "data.train.1.columns.completion=no"]
    assert load(MIXTURE, *changes, "data.train.0.system_prompt=Say: this").data.model_dump()["train"] == [
        {"path": str(here / "c.csv"), "system_prompt": "Say: this"},
        {"path": str(tmp_path / "b.jsonl"), "weight": 0.4, "system_prompt": ""}
        | {"columns": {"prompt": "007", "completion": "no"}},
    ]


@pytest.mark.parametrize(
    ("train", "override", "message"),
    [
        (
            "[a.csv, {path: b.csv, wieght: 1}]",
            "seed=1",
            "data.train.1.wieght is not a setting. Did you mean .*1.weight",
        ),
        ("[a.csv, {weight: 0.5}]", "seed=1", r"data.train.1.path is missing"),
        ("[a.csv, {path: b.csv, weight: 0}]", "seed=1", "data.train.1.weight should be greater than 0"),
        ("[a.csv, {path: b.csv, weight: 20}]", "seed=1", "data.train: the weights add up to 20.*such as 0.2"),
        ("[{path: 's3:/b/c', weight: 1}]", "seed=1", "data.train.0.path: a URL needs two slashes"),
        (MIXTURE, "data.train.2.weight=0.1", "by its place in data.train.*has 2 sources"),
        (MIXTURE, "data.train.weight=0.1", "by its place in data.train"),
        ("a.csv", "data.long_text=split method=dpo", "data.long_text: the rows of dpo cannot be split"),
    ],
)
def test_a_mistake_names_its_key(load, train, override, message):
    with pytest.raises(UserError, match=message):
        load(train, *override.split())


@pytest.mark.parametrize("values", ["[0.2, 0.4]", "{low: 0.1, high: 0.5}"])
def test_a_sweep_searches_one_sources_weight(load, values):
    recipe = load(MIXTURE, f"sweep.space.data.train.1.weight={values}")
    assert own_choice(recipe, search_space(recipe)) == {"data.train.1.weight": 0.2}
    assert with_choice(recipe, {"data.train.1.weight": 0.4}) == load(MIXTURE, "data.train.1.weight=0.4")
    with pytest.raises(UserError, match=r"sweep\.space: the list has no entry 2"):
        search_space(load(MIXTURE, f"sweep.space.data.train.2.weight={values}"))


def test_a_method_without_system_turns_refuses_a_sources_system_prompt(tmp_path):
    (tmp_path / "r.yaml").write_text("method: mlm\nmodel: {name: a/b}\ndata: {train: {path: a.csv, system_prompt: Hi}}")
    with pytest.raises(UserError, match=r"data\.train\.0\.system_prompt: the rows of mlm have no system turn"):
        load_recipe(tmp_path / "r.yaml")


def test_a_key_in_a_sources_url_is_sealed_and_is_no_part_of_its_name(load):
    recipe = sealed(load("[a.csv, {path: 'https://host/x/b.csv?key=SECRET', weight: 0.1}]"))
    assert "SECRET" not in dump_recipe(recipe)
    assert (list(secret_values(recipe).values()), recipe.data.source_names) == (["SECRET"], ["a.csv", "b.csv"])


def test_sources_have_short_names_that_differ():
    names = {"/d/en/a.csv": "en/a.csv", "/d/de/a.csv": "de/a.csv", "/d/x/*.csv": "x/*.csv", "acme/b::c": "acme/b::c"}
    assert source_names([*names, "s3://bucket/t/", "s3://bucket/t/"]) == [*names.values(), "t", "t (2)"]


def test_a_sources_path_is_moved_into_the_job(load, tmp_path):
    moved = with_job_paths(load(MIXTURE), [Volume(str(tmp_path), "/data")])
    assert [source.path for source in moved.data.sources] == ["/data/a.csv", "/data/b.jsonl"]


@pytest.mark.parametrize("train", [MIXTURE, "[a.csv, b.csv]"])
def test_the_run_form_has_no_union_in_the_sources_and_gives_them_back_untouched(load, train):
    recipe = load(train)
    schema = form_schema(flows.sft_flow, recipe)
    field = schema["properties"]["recipe"]["properties"]["data"]["properties"]["train"]
    assert "Of'" not in str(field) and "default" not in field["items"].get("properties", {}).get("columns", {})
    assert validate(form_defaults(schema), schema) == []
    assert deployed_recipe(recipe.model_dump(), form_defaults(schema)["recipe"], [], "sft") == recipe
