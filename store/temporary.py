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


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """It is deleted when the block ends, or after a kill by the next command."""
    remove_abandoned_folders()
    while True:
        with ExitStack() as held:
            name = held.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True))
            with suppress(OSError):
                held.enter_context(folder_lock(Path(name), fcntl.LOCK_SH))
            # Until it was locked, another command could take it for abandoned.
            if Path(name).is_dir():
                yield Path(name)
                return


def remove_abandoned_folders() -> None:
    """Those of this user whose lock nobody holds."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid() and folder.is_dir():
                with folder_lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(folder)
