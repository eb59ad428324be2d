"""Copies local data files before they are read, so that a feed which keeps writing cannot change them meanwhile."""

import logging
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...errors import UserError
from ...store.cache import SNAPSHOTS
from ...store.files import file_hash, is_locked, locked, value_hash
from .sources import DataFile

logger = logging.getLogger(__name__)

# A file that has been left alone for this long is finished, even without a last line ending.
SECONDS_TO_FINISH_A_LINE = 5.0
# A large file that nobody has written to for a while is not worth the room for a copy.
_LARGE_BYTES, _QUIET_SECONDS = 2**28, 600
_CHUNK = 1 << 20
_GZIP = b"\x1f\x8b"


@contextmanager
def snapshot(files: Mapping[str, Sequence[DataFile]], cache: Path) -> Iterator[dict[str, list[DataFile]]]:
    """The files, with copies of those that may change. These last for the block, and have their own `content_hash`."""
    remove_abandoned_snapshots(cache)
    folder = cache / SNAPSHOTS / uuid.uuid4().hex
    try:
        with locked(folder.with_suffix(".lock"), "a copy of the data"):
            yield {
                split: [_steady(file, folder / f"{split}-{n}") for n, file in enumerate(found)]
                for split, found in files.items()
            }
    finally:
        _remove(folder)


def remove_abandoned_snapshots(cache: Path) -> None:
    for lock in (cache / SNAPSHOTS).glob("*.lock"):
        if lock.with_suffix("").is_dir() and not is_locked(lock):  # its process was killed
            _remove(lock.with_suffix(""))


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.with_suffix(".lock").unlink(missing_ok=True)


def _steady(file: DataFile, folder: Path) -> DataFile:
    copies = [folder / path.name for path in file.paths]
    try:
        # Downloads and Hub data sets have no folder. They are copies already.
        if not file.folder or _is_large_and_quiet(file):
            return file
        folder.mkdir(parents=True)
        if file.size is None:
            hashes = [file_hash(shutil.copyfile(path, copy)) for path, copy in zip(file.paths, copies, strict=True)]
            content_hash = value_hash(*hashes)
        else:
            content_hash = _copy_as_found(file, file.size, copies[0])
    except FileNotFoundError:
        raise UserError(f"{file.name} was removed before it could be read. Run again once it is back.") from None
    return file.model_copy(update={"paths": copies, "content_hash": content_hash})


def _is_large_and_quiet(file: DataFile) -> bool:
    statuses = [path.stat() for path in file.paths]
    if sum(status.st_size for status in statuses) < _LARGE_BYTES:
        return False
    return file.modified == max(status.st_mtime for status in statuses) < time.time() - _QUIET_SECONDS


def _copy_as_found(file: DataFile, size: int, copy: Path) -> str:
    """The first `size` bytes, which a file that has only grown still has. Returns the copy's hash."""
    source = file.paths[0]
    _copy_start(source, copy, size)
    if (content_hash := file_hash(copy)) != file.content_hash:
        content_hash = file_hash(shutil.copyfile(source, copy))
    size = copy.stat().st_size
    if file.format in ("arrow", "excel"):
        return content_hash
    whole = _end_of_last_line(copy)
    if 0 < whole < size and _goes_on(source, size):
        logger.info("%s is being written, so its unfinished last line is left for the next run.", file.name)
        with copy.open("r+b") as opened:
            opened.truncate(whole)
        return file_hash(copy)
    return content_hash


def _copy_start(source: Path, copy: Path, size: int) -> None:
    with source.open("rb") as reader, copy.open("wb") as writer:
        while chunk := reader.read(min(_CHUNK, size - writer.tell())):
            writer.write(chunk)


def _end_of_last_line(path: Path) -> int:
    """0 for a file without a line ending, and for one whose bytes are not its lines: gzip and UTF-16."""
    with path.open("rb") as file:
        if (start := file.read(200)).startswith(_GZIP) or b"\0" in start:
            return 0
        for position in reversed(range(0, path.stat().st_size, _CHUNK)):
            file.seek(position)
            if (found := file.read(_CHUNK).rfind(b"\n")) >= 0:
                return position + found + 1
    return 0


def _goes_on(source: Path, size: int) -> bool:
    """Whether the line that stops at `size` is continued, now or in the next few seconds."""
    age = abs(time.time() - source.stat().st_mtime)  # a file from another clock may be dated in the future
    deadline = time.monotonic() + SECONDS_TO_FINISH_A_LINE - age
    while source.stat().st_size == size and time.monotonic() < deadline:
        time.sleep(0.05)
    with source.open("rb") as file:
        file.seek(size)
        return file.read(1) not in (b"", b"\n", b"\r")
