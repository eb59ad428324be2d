"""Opens a text file, gzipped or not, in the encoding that it was saved in."""

import gzip
import io
import json
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, TextIO, cast

from ...errors import UserError
from . import row_limits

logger = logging.getLogger(__name__)

_CHUNK = 1 << 20
_ANY_MESS = 100  # under the library's own limit, a line of prices or of Finnish is not text
# DOS tools end a file with Ctrl-Z, others with zero bytes, and joining files leaves byte order marks inside.
BLANK = " \t\r\n\f\v\xa0\ufeff\x1a\0"


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if gzipped else path.open("rb")


def open_text(path: Path, name: str) -> TextIO:
    """Every line ending reads as "\\n". An undecodable byte reads as a surrogate, which spoils only its own row."""
    encoding = _encoding(path, name)
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    return io.TextIOWrapper(open_bytes(path), encoding=encoding, errors=errors)


def numbered_lines(text: TextIO) -> Iterator[tuple[int, str | None]]:
    """Each line with its ending. A line past the size limit is None, and is never held whole.

    Zero bytes before or after a line are padding, which a crash or a fixed-size export leaves.
    """
    limit = row_limits.MAX_ROW_CHARACTERS
    for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
        if len(line) <= limit or line.endswith("\n"):
            yield number, line.removeprefix("\ufeff").strip("\0")
            continue
        while line and not line.endswith("\n"):
            line = text.readline(_CHUNK)
        yield number, None


def _encoding(path: Path, name: str) -> str:
    with open_bytes(path) as file:
        # Despite its home, this knows nothing of JSON: it looks at byte order marks and zero bytes.
        if (encoding := json.detect_encoding(start := file.read(200))) != "utf-8":
            return encoding
        file.seek(0)
        chunks = (chunk for chunk in iter(lambda: file.read(_CHUNK), b"") if not chunk.isascii())
        sample = b"".join(line for chunk in islice(chunks, 8) for line in chunk.splitlines(True) if not line.isascii())
    if b"\0\0" in start.rstrip(b"\0"):
        raise UserError(f"{name} is not a text file. Give it the ending of its format, or export it as CSV.")
    # The library rules UTF-8 out for one stray byte, and takes a short Cyrillic or Asian text for Windows-1252.
    text = sample.decode(errors="ignore")
    stray = len(sample) - len(text.encode())
    if stray <= len(text) - len(text.encode("ascii", errors="ignore")):
        return "utf-8"
    import charset_normalizer

    whole_words = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", sample))) > stray / 4
    western = charset_normalizer.from_bytes(sample, cp_isolation=["cp1252"], threshold=_ANY_MESS)
    if whole_words or not western or re.search("[á-ÿ‘’“”]", text):  # the last: some lines are UTF-8
        raise UserError(f'{name} is neither Unicode nor Windows-1252. Save it as UTF-8 (in Excel, "CSV UTF-8").')
    logger.warning("%s is not UTF-8, so it is read as Windows-1252. If letters look wrong, save it as UTF-8.", name)
    return "cp1252"
