"""What ships: the wheel's files, the example recipes and the generated reference."""

import re
import runpy
import subprocess
import tomllib
from fnmatch import fnmatch
from pathlib import Path

import pytest

from tuneyard.recipes import load_recipe

ROOT = Path(__file__).parents[1]
NOT_SHIPPED = ("tests/", "docs/", "benchmarks/", ".")


def test_the_package_list_covers_every_source_and_data_file():
    listing = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True, check=False)
    if listing.returncode:
        pytest.skip("not a git checkout")
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    for name in (name for name in listing.stdout.splitlines() if "/" in name and not name.startswith(NOT_SHIPPED)):
        package = ".".join(["tuneyard", *Path(name).parent.parts])
        data = settings["package-data"]["*"] + settings["package-data"].get(f"tuneyard.{name.split('/')[0]}", [])
        is_source = name.endswith(".py") and package in settings["packages"]
        assert is_source or any(fnmatch(name, pattern) for pattern in data), name


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/**/*.yaml")), ids=lambda file: file.name)
def test_an_example_recipe_loads_for_its_folders_method(file):
    assert load_recipe(file).method == file.relative_to(ROOT).parts[1]


def test_the_recipe_reference_is_current():
    reference = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["reference"]()
    assert (ROOT / "docs" / "recipe.md").read_text(encoding="utf-8") == reference, "run docs/make_reference.py"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_a_pages_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
