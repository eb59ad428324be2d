"""Keeps a model that was trained on text alone able to read images: servers refuse it without its processor."""

import json
from pathlib import Path

from ..store.files import write_text

_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def add_processor_files(folder: Path, base: Path | None) -> None:
    """Copy the base model's into a folder that holds a whole model with a vision tower, and no processor."""
    config = folder / "config.json"
    if (
        base is None
        or not config.is_file()
        or any((folder / name).is_file() for name in (*_FILES, "adapter_config.json"))
    ):
        return
    if "vision_config" not in json.loads(config.read_bytes()):
        return
    for name in _FILES:
        if (base / name).is_file():
            settings = json.loads((base / name).read_bytes())
            settings.pop("chat_template", None)  # it would be preferred to the one that was trained
            write_text(folder / name, json.dumps(settings, indent=2) + "\n")
