"""Folders in the system's temporary folder that a killed command does not leave there for good."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .files import folder_lock

_PREFIX = "tuneyard-scratch-"
_KEPT = ".kept"


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """It is deleted when the block ends, or after a kill by the next command."""
    remove_abandoned_folders()
    while True:
        with ExitStack() as held:
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
            held.callback(_remove, folder)
            with suppress(OSError):
                held.enter_context(folder_lock(folder, fcntl.LOCK_SH))
            # Until it was locked, another command could take it for abandoned.
            if folder.is_dir():
                yield folder
                return


@contextmanager
def temporary_log() -> Iterator[Path]:
    """It stays only if an error names it, or if it is given to `keep_log`."""
    with temporary_folder() as folder:
        log = folder / "engine.log"
        try:
            yield log
        except Exception as error:
            if str(log) in str(error):
                keep_log(log)
            raise


def keep_log(log: Path) -> None:
    with suppress(OSError):
        log.with_name(_KEPT).touch()


def remove_abandoned_folders() -> None:
    """Those of this user whose lock nobody holds."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid() and folder.is_dir():
                with folder_lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    _remove(folder)


def _remove(folder: Path) -> None:
    if not (folder / _KEPT).exists():
        shutil.rmtree(folder, ignore_errors=True)
