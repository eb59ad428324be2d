"""Imports the scripts in benchmarks/, which are no package."""

import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch


def benchmark(name):
    with patch.object(sys, "path", [str(Path(__file__).parents[2] / "benchmarks"), *sys.path]):
        return import_module(name)
