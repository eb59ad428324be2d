"""Keeps standard error to our own plain lines, and standard output to results."""

import json
import logging
import os
import sys
from typing import Any


class _PlainLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        ours = getattr(record, "ours", False) or record.name.startswith("tuneyard")
        # Prefect repeats each failure for the task and the flow; the command reports it once, at the end.
        if not ours and (record.name.startswith("prefect") or record.levelno < logging.WARNING):
            return
        if getattr(record, "progress", False) and sys.stderr.isatty():
            return
        print(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), file=sys.stderr)


def log_plainly() -> None:
    """Call this after Prefect is imported, which installs a handler of its own."""
    logging.getLogger().handlers = [_PlainLines()]
    logging.getLogger("tuneyard").setLevel(logging.INFO)


def quiet_libraries() -> None:
    """Call this before a model library is imported."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def print_json(value: Any, indent: int | None = None) -> None:
    utf8 = (sys.stdout.encoding or "").lower().replace("-", "") == "utf8"
    print(json.dumps(value, ensure_ascii=not utf8, indent=indent, default=str))
