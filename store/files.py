"""Files and folders that appear whole or not at all, locks, and content hashes."""

import fcntl
import hashlib
import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

logger = logging.getLogger(__name__)

PARTIAL = ".partial-"


class path_in_folder:
    """A class attribute that gives the path `name` in its object's `folder`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, holder: Any, _: type) -> Path:
        return holder.folder / self.name if holder else Path(self.name)


def write_text(path: Path, text: str) -> None:
    with _partial(path) as partial:
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A file to write, which replaces `path` once the block ends without an error."""
    with _partial(path) as partial:
        yield partial
        with partial.open("rb") as handle:
            os.fsync(handle.fileno())
        partial.replace(path)


@contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """A folder that is deleted when the block ends, or after a kill by the next command that writes there."""
    remove_abandoned(beside.parent)
    with _partial(beside) as partial:
        partial.mkdir()
        yield partial


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which replaces `path` once the block ends without an error."""
    with scratch_folder(path) as partial:
        yield partial
        move_into_place(partial, path)


def move_into_place(folder: Path, path: Path) -> None:
    for file in _files(folder):
        follow_umask(file)
        with file.open("rb") as handle:
            os.fsync(handle.fileno())
    remove_folder(path)
    folder.rename(path)


def follow_umask(file: Path) -> None:
    """safetensors writes files that only their owner can read. The file's new folder shows what the umask allows."""
    with suppress(OSError):  # some volumes have no modes
        if file.stat().st_nlink == 1:
            file.chmod(file.parent.stat().st_mode & 0o666)


def remove_folder(path: Path) -> None:
    """Renames first, so that a kill leaves no half-deleted folder under the real name."""
    remove_abandoned(path.parent)
    if path.exists():
        with _partial(path) as partial:
            path.rename(partial)


def remove_abandoned(folder: Path) -> None:
    """Delete what killed writers left in `folder`, unless a live one is at work there."""
    # Where a folder cannot be locked, as on NFS, it is left to `remove_partials`.
    with suppress(OSError), folder_lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        for path in folder.glob(f"{PARTIAL}{'[0-9a-f]' * 8}-*"):
            _remove(path)


def remove_partials(folder: Path, of: str = "") -> None:
    """Delete what killed writers left in `folder`, or only those `of` one name. The caller holds its lock."""
    for path in folder.glob(f"{PARTIAL}*{of}"):
        _remove(path)


@contextmanager
def locked(path: Path, what: str) -> Iterator[None]:
    """Hold the operating system's lock on `path`, which ends with the process that holds it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(timeout=2)
    except Timeout:
        logger.info("Waiting for another process that is working on %s.", what)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def is_locked(path: Path) -> bool:
    if not path.exists():
        return False
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # the folder is read-only
        return False


def link_to(target: Path, link: Path) -> None:
    """A reader of `link` finds the old target or the new one, and never nothing."""
    if link.is_symlink() and link.readlink() == target:
        return
    with _partial(link) as partial:
        partial.symlink_to(target)
        if not link.is_symlink():
            # A copy that followed links has put a folder in its place.
            remove_folder(link)
        partial.replace(link)


def copy_file(file: Path, target: Path) -> None:
    with _partial(target) as partial:
        shutil.copyfile(file, partial).replace(target)


def link_or_copy(file: Path | str, target: Path | str) -> None:
    """For a file that never changes. Some volumes have no links."""
    try:
        os.link(file, target)
    except OSError:
        shutil.copyfile(file, target)


def file_sizes(folder: Path) -> dict[str, int]:
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in _files(folder)}


def has_files(folder: Path, sizes: dict[str, int]) -> bool:
    """Whether each file that `file_sizes` listed is still there, and whole."""
    return all((folder / name).is_file() and (folder / name).stat().st_size == size for name, size in sizes.items())


def folder_hash(folder: Path) -> str:
    return value_hash({file.relative_to(folder).as_posix(): file_hash(file) for file in _files(folder)})


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def value_hash(*values: Any) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def _files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*") if file.is_file())


@contextmanager
def _partial(path: Path) -> Iterator[Path]:
    """A temporary name beside `path`. A shared lock on their folder tells `remove_abandoned` that it is in use."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}-{path.name}")
    with ExitStack() as held:
        with suppress(OSError):
            held.enter_context(folder_lock(path.parent, fcntl.LOCK_SH))
        try:
            yield partial
        finally:
            _remove(partial)


@contextmanager
def folder_lock(folder: Path, kind: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)
