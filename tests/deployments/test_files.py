"""prefect.yaml and the image's files."""

import socket
import tomllib
from pathlib import Path

import pytest
import yaml
from prefect.flows import load_flow_from_entrypoint
from prefect.utilities.importtools import import_object
from prefect.utilities.templating import apply_values

from tuneyard.deployments.local_server import local_server
from tuneyard.errors import UserError
from tuneyard.recipes import load_recipe
from tuneyard.recipes.methods import RECIPES

ROOT = Path(__file__).parents[2]


def test_prefect_yaml_deploys_every_method_and_one_schedule(monkeypatch):
    monkeypatch.chdir(ROOT)
    project, scheduled, folders = yaml.safe_load((ROOT / "prefect.yaml").read_text()), {}, {}
    for deployment in project["deployments"]:
        [(step, inputs)] = deployment["build"][0].items()
        filled = apply_values(deployment, {inputs.pop("id"): import_object(step)(**inputs)})
        recipe, flow = filled["parameters"].get("recipe"), load_flow_from_entrypoint(filled["entrypoint"])
        if recipe is None:
            folders[flow.name] = Path(filled["parameters"]["folder"])
            continue
        assert flow.name in (f"tuneyard-{recipe['method']}", "tuneyard-retrain", "tuneyard-sweep")
        assert filled["tags"] == ["tuneyard", recipe["method"], filled["name"]]
        assert Path(recipe["data"]["train"][0]).parent == ROOT / "examples" / recipe["method"]
        scheduled[flow.name] = "schedules" in filled
    assert scheduled == {f"tuneyard-{name}": False for name in (*RECIPES, "sweep")} | {"tuneyard-retrain": True}
    runs = Path(load_recipe("examples/sft/triage.yaml").output_dir) / "triage"
    assert folders == {"tuneyard-promote": runs, "tuneyard-rollback": runs}
    assert callable(import_object(*project["push"][0]))


def test_the_image_gets_the_whole_package_and_nothing_else():
    build = pytest.importorskip("docker.utils.build")
    lines = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    sent = build.exclude_paths(str(ROOT), lines, "deployments/Dockerfile")
    for package in tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]:
        folder = ROOT.joinpath(*package.split(".")[1:])
        assert {str(file.relative_to(ROOT)) for file in folder.glob("*.py")} <= sent
    assert [path for path in sent if path.startswith((".git", ".venv", "tests", "runs"))] == []


def test_a_taken_port_is_reported_before_a_server_is_started():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        server = local_server(taken.getsockname()[1])
        with pytest.raises(UserError, match="Choose another with --port"), server:
            pass
