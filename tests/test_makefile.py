"""What `make` installs, and from where. Stand-ins for uv and for the new environment's Python note their calls."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")

PROGRAMS = {
    "uv": 'for last; do :; done; echo "uv $last $UV_INDEX_URL $UV_FIND_LINKS" >> calls',
    ".venv/bin/python": f'case "$2" in *execvpe*) exec "{sys.executable}" "$@";; esac',
}


@pytest.fixture(autouse=True)
def checkout(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy2(Path(__file__).parents[1] / name, tmp_path)
    (tmp_path / ".venv" / "bin").mkdir(parents=True)
    for name, script in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)


def test_uv_installs_into_an_environment_that_has_no_pip(tmp_path):
    (tmp_path / "pip.py").write_text("raise SystemExit('No module named pip')")
    env = {"PATH": os.pathsep.join([str(tmp_path), os.environ["PATH"]])}
    subprocess.run(["make", "demo"], cwd=tmp_path, env=env, check=True, capture_output=True)
    assert (tmp_path / "calls").read_text().split() == ["uv", "."]


def test_the_demo_installs_no_test_tools_the_tests_add_them_and_uv_looks_where_pip_would(tmp_path):
    (tmp_path / "pip.conf").write_text("[global]\nindex-url = https://mirror.test/simple\nfind-links = /old\n")
    env = {
        "PATH": os.pathsep.join([str(tmp_path), os.environ["PATH"]]),
        "PIP_CONFIG_FILE": str(tmp_path / "pip.conf"),
        "PIP_FIND_LINKS": "/a /b",
    }
    for target in ("demo", "demo", "test", "demo", "test"):
        subprocess.run(["make", target], cwd=tmp_path, env=env, check=True, capture_output=True)
    places = "https://mirror.test/simple /a,/b"
    assert (tmp_path / "calls").read_text().splitlines() == [f"uv . {places}", f"uv .[dev] {places}"]
