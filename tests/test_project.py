"""What ships: the wheel's files, the example recipes and the generated reference and schema."""

import json
import runpy
import subprocess
import tomllib
from fnmatch import fnmatch
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from tuneyard.errors import UserError
from tuneyard.recipes import load_recipe

ROOT = Path(__file__).parents[1]
NOT_SHIPPED = ("tests/", "docs/", "benchmarks/", ".")
SCHEMA = Draft7Validator(json.loads((ROOT / "docs" / "recipe.schema.json").read_text(encoding="utf-8")))


def test_the_package_list_covers_every_source_and_data_file():
    listing = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True, check=False)
    if listing.returncode:
        pytest.skip("not a git checkout")
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    for name in (name for name in listing.stdout.splitlines() if "/" in name and not name.startswith(NOT_SHIPPED)):
        package = ".".join(["tuneyard", *Path(name).parent.parts])
        data = settings["package-data"].get(f"tuneyard.{name.split('/')[0]}", [])
        is_source = name.endswith(".py") and package in settings["packages"]
        assert is_source or any(fnmatch(name, pattern) for pattern in data), name


def test_no_file_of_the_tests_or_of_a_run_gets_into_the_wheel():
    rules = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]
    from_the_root = [*rules.get("*", []), *rules["tuneyard"]]
    assert [pattern for pattern in from_the_root if "/" in pattern] == []


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/**/*.yaml")), ids=lambda file: file.name)
def test_an_example_recipe_loads_for_its_folders_method_and_fits_the_schema(file):
    recipe = load_recipe(file)
    assert recipe.method == file.relative_to(ROOT).parts[1]
    SCHEMA.validate(yaml.safe_load(file.read_bytes()))
    SCHEMA.validate(recipe.model_dump())


@pytest.mark.parametrize(("name", "maker"), [("recipe.md", "reference"), ("recipe.schema.json", "schema")])
def test_a_generated_file_is_current(name, maker):
    made = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))[maker]()
    assert (ROOT / "docs" / name).read_text(encoding="utf-8") == made, "run docs/make_reference.py"


def test_the_schema_is_well_formed():
    Draft7Validator.check_schema(SCHEMA.schema)


@pytest.mark.parametrize(
    ("text", "accepted"),
    [
        ("data: {train: [a.csv, b.csv], validation: c.csv, test: null}", True),
        ("model: gpt2", True),
        ("model: {name: gpt2, tokenizer: gpt2, quantization: null, revision: 2024, class: 'mine:Model'}", True),
        ("lora: {target_modules: all-linear}, train: null, evaluate: {metrics: null}", True),
        ("compute: {processes: auto, micro_batch_tokens: 64, env: {OMP_NUM_THREADS: 2}}, wandb: {tags: 7}", True),
        ("method: dpo, dpo: {loss_type: [hinge]}", True),
        ("method: mlm, masking: {probability: 0.3}", True),
        ("method: speech, train: {loss_weights: {codebooks: [1, 0.1]}}", True),
        ("method: vlm, model: {name: gpt2, freeze_vision: false}", True),
        ("epochs: 3", False),
        ("train: {lr: 0.1}", False),
        ("method: mlm, model: {name: gpt2, tokenizer: {knd: text}}", False),
        ("dpo: {beta: 0.2}", False),
        ("method: mlm, data: {train: a.csv, system_prompt: Hello}", False),
        ("method: ppo", False),
        ("method: dpo, dpo: {loss_type: [hinge, ipo]}", False),
        ("method: speech, train: {loss_weights: {codebooks: 1}}", False),
        ("data: {train: []}", False),
        ("data: {test: a.csv}", False),
        ("train: {batch_size: 0}", False),
        ("train: {keep: first}", False),
    ],
)
def test_the_schema_and_the_loader_agree(tmp_path, text, accepted):
    values = {"model": {"name": "gpt2"}, "data": {"train": "a.csv"}} | yaml.safe_load(f"{{{text}}}")
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(values))
    try:
        loads = bool(load_recipe(tmp_path / "recipe.yaml"))
    except UserError:
        loads = False
    assert (SCHEMA.is_valid(values), loads) == (accepted, accepted)
