"""Skips a test where llama.cpp or Ollama is not installed."""

import shutil

import pytest

_MISSING = [name for name in ("llama-server", "llama-quantize", "ollama") if not shutil.which(name)]

needs_engines = pytest.mark.skipif(bool(_MISSING), reason=f"{', '.join(_MISSING)} not installed")
