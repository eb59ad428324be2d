"""Tells a file's format, and which files of a folder hold rows."""

import logging
import mimetypes
import re
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath
from typing import Literal

from ...errors import UserError
from .text_files import open_bytes

logger = logging.getLogger(__name__)

# "arrow" includes Parquet. "text" has a row a line, and a "document" is one row.
Format = Literal["json", "csv", "tsv", "text", "document", "excel", "arrow"]

FORMATS: dict[str, Format] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
    ".smi": "text",
    ".xlsx": "excel",
    ".parquet": "arrow",
    ".arrow": "arrow",
}
ENDINGS = ", ".join(FORMATS)
MARKDOWN = ".md"
ABOUT_MARKDOWN = " With data.long_text: split, a .md file is read as one document."

_PAPERWORK = re.compile(
    r"(readme|licen[cs]es?|copying|notice|changelog|citation|sources)([-_.][^.]*)?\.(txt|md|rst)"
    r"|readme|licen[cs]es?|copying|notice|thumbs\.db|desktop\.ini|dataset_infos?\.json",
    re.IGNORECASE,
)


def format_of(path: Path, name: str, document_endings: Collection[str] = ()) -> Format:
    """By the first bytes where they settle it, and otherwise by the ending."""
    try:
        with open_bytes(path) as file:
            start = file.read(64)
    except (EOFError, zlib.error):
        raise UserError(f"{name} is damaged or cut short. Copy or export it again.") from None
    ending = _ending(path)
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{name} is a Git LFS pointer, not the data. Run: git lfs pull")
    if start.startswith((b"PAR1\x15", b"ARROW1\0")):
        return "arrow"
    if start.startswith(b"PK\x03\x04") and (ending in FORMATS or ending in ("", ".xlsm", ".xls")):
        return "excel"
    if ending in document_endings:
        return "document"
    if ending in FORMATS:
        return FORMATS[ending]
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
        return "json"
    fix = ABOUT_MARKDOWN if ending == MARKDOWN else f" Unpack it, or save it as one of {ENDINGS}."
    raise UserError(f"{name} is not in a format that can be read.{fix}")


def is_markdown(path: PurePath) -> bool:
    return _ending(path) == MARKDOWN


def are_documents(paths: Iterable[PurePath]) -> bool:
    """Whether these hold Markdown, and no data but plain text. A folder of .txt files alone may have a row a line."""
    endings = {_ending(path) for path in paths if not any(map(is_clutter, path.parts))}
    return MARKDOWN in endings and endings & FORMATS.keys() <= {".txt"}


def is_clutter(name: str) -> bool:
    """Hidden files, markers such as _SUCCESS, Office's lock files, READMEs and licences."""
    return name.startswith((".", "_", "~$")) or bool(_PAPERWORK.fullmatch(name))


def is_skipped_document(path: PurePath) -> bool:
    """Among documents, _index.md or notice-period.txt may well be one that the user wants."""
    return is_clutter(path.name) and not path.name.startswith((".", "~$")) and _ending(path) in (MARKDOWN, ".txt")


def row_files(paths: Iterable[PurePath], documents: bool = False) -> list[PurePath]:
    """Those of `paths`, which are relative to a folder, that hold rows; in order."""
    listed = sorted(path for path in paths if not any(map(is_clutter, path.parts[:-1])))
    visible = [path for path in listed if not is_clutter(path.name)]
    if documents and (skipped := list(filter(is_skipped_document, listed))):
        logger.warning(
            "Skipped %s: the name starts with _, or is like that of a README or a licence. To use one, rename it.",
            _first_of(skipped),
        )
    media = {path for path in visible if _is_media(path)}
    sidecars = {path.with_suffix(".json") for path in media if path.suffix.lower() == ".wav"}
    endings = {*FORMATS, *([MARKDOWN] if documents else [])}
    if unknown := [path for path in visible if path not in media and _ending(path) not in endings]:
        fix = ABOUT_MARKDOWN if any(map(is_markdown, unknown)) else ""
        known = f"{ENDINGS}, {MARKDOWN}" if documents else ENDINGS
        logger.warning("Skipped %s: a data file's name ends in one of %s.%s", _first_of(unknown, 1), known, fix)
    return [path for path in visible if _ending(path) in endings and path not in sidecars]


def _first_of(paths: list[PurePath], shown: int = 5) -> str:
    return ", ".join(map(str, paths[:shown])) + (f" and {len(paths) - shown} more" if paths[shown:] else "")


def _ending(path: PurePath) -> str:
    name = PurePath(path.name.lower().removesuffix(".gz"))
    # Notepad and browsers add .txt to a name that has its ending.
    inner = PurePath(name.stem).suffix
    return inner if name.suffix == ".txt" and inner in FORMATS else name.suffix


def _is_media(path: PurePath) -> bool:
    if _ending(path) in FORMATS:
        return False
    kind = mimetypes.guess_type(f"file{path.suffix}")[0] or ""
    return kind.startswith(("image/", "audio/", "video/")) or path.suffix.lower() in (".webp", ".flac", ".ogg")
