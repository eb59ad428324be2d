"""Keeps the held-out files of a folder out of training, and its training files out of the held-out splits."""

import re
from pathlib import Path

from .file_kinds import is_markdown

_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev", "eval"},
    "test": {"test", "testing", "holdout", "heldout"},
}
_NAMED = 5


def for_split(files: list[Path], root: Path, split: str, location: str) -> tuple[list[Path], list[str]]:
    """Those of a folder's or a glob's files that are for the recipe key `data.<split>`, and a warning about the rest.

    A file such as blood_test.csv may be named so by chance. Names count only where one of them says `split`.
    """
    splits = {file: _split_of(file.relative_to(root)) for file in files}
    others = [file for file in files if splits[file] not in (None, split)]
    if not others:
        return files, []
    if split not in splits.values():
        return files, [
            f"data.{split} ({location}) includes {_listed(others, root)}, whose name says another split. "
            f"It is used as data.{split}; if that is wrong, list the files one by one."
        ]
    kept = [file for file in files if splits[file] == split or (splits[file] is None and split == "train")]
    left = [file for file in files if splits[file] != split and (splits[file] or split != "train")]
    fix = "Name held-out files in data.validation and data.test" if split == "train" else "To use one, name it too"
    return kept, [f"data.{split} ({location}) leaves out {_listed(left, root)}, by name. {fix}."]


def _split_of(path: Path) -> str | None:
    """By the outermost folder or name that has a split's word. A page such as testing.md is named for its topic."""
    for part in (path.parent if is_markdown(path) else path).parts:
        words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", part)}
        if split := next((split for split, names in _WORDS.items() if words & names), None):
            return split
    return None


def _listed(files: list[Path], root: Path) -> str:
    names = ", ".join(file.relative_to(root).as_posix() for file in files[:_NAMED])
    return f"{names} and {len(files) - _NAMED:,} more" if len(files) > _NAMED else names
