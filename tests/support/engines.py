"""Skips a test where llama.cpp or Ollama is not installed, and lets an engine that is written in Python be forked."""

import shutil
import subprocess
from types import SimpleNamespace

import pytest

_MISSING = [name for name in ("llama-server", "llama-quantize", "ollama") if not shutil.which(name)]

needs_engines = pytest.mark.skipif(bool(_MISSING), reason=f"{', '.join(_MISSING)} not installed")

# A prelude for `Forks`.
FORKED_ENGINES = f"{__name__}:_start_without_the_shell"


def _start_without_the_shell():
    """The shell that watches an engine would start Python anew."""
    from tuneyard.launch import engines

    def start(command, **options):
        return subprocess.Popen(command[command.index("sh") + 1 :], **options)

    engines.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": start})
