"""Keeps the local folder of a run or a release line like the one in object storage, and fetches what is asked for.

Every function leaves a folder that mirrors nothing alone.
"""

import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from ..errors import DamagedFile, UserError
from ..recipes.fields import is_url
from .files import PARTIAL, file_hash, has_files, is_locked, link_to, locked, new_file, write_text
from .journal import Entry, Journal, Version, newest_name, stays_inside
from .locations import address, is_mirrored, local_path
from .objects import Listed, ObjectStore, in_parallel
from .records import StoredRecord, warn_once
from .registry import Registry

logger = logging.getLogger(__name__)

# The journals, and where the content of the files lies.
OF_RUN, OF_LINE, OF_LEASE, OBJECTS = ".versions", ".registry", ".lease", ".objects"
CHECKPOINTS = "checkpoints"
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".distcp")
_DEEPEST = 3  # levels from a run's folder down to the deepest that a user may name


class _Copy(StoredRecord):
    """The version that the local folder follows."""

    file_name = ".mirror.json"

    journal: str
    version: Version
    is_own: bool = False  # its lease was taken in this folder

    @classmethod
    def stored_in(cls, folder: Path) -> Self | None:
        """It is never fetched."""
        return super().stored_in(folder) if (folder / cls.file_name).is_file() else None


@dataclass(frozen=True)
class Mirror:
    folder: Path
    journal_name: str

    @classmethod
    def holding(cls, path: Path) -> Self | None:
        """The nearest mirrored folder at or above `path`."""
        for folder in filter(is_mirrored, (path, *path.parents) if is_mirrored(path) else ()):
            if copy := _Copy.stored_in(folder):
                return cls(folder, copy.journal)
        return None

    @cached_property
    def store(self) -> ObjectStore:
        return ObjectStore(address(self.folder))

    @property
    def lock(self) -> Path:
        """Held by the process that has the lease."""
        return self.folder / ".lease.lock"

    def journal(self) -> Journal:
        return Journal(self.store, self.journal_name)

    def version(self) -> Version:
        return copy.version if (copy := _Copy.stored_in(self.folder)) else Version()

    def own_writer(self) -> str | None:
        """Of a lease that was taken in this folder and not given back."""
        copy = _Copy.stored_in(self.folder)
        return copy.version.writer if copy and copy.is_own and copy.version.held_until else None

    def is_written_here(self) -> bool:
        return bool(self.own_writer()) and is_locked(self.lock)

    def note(self, version: Version, is_own: bool) -> None:
        _Copy(journal=self.journal_name, version=version, is_own=is_own).save_in(self.folder)

    def noted_at_ns(self) -> int:
        """By the file system's clock, which is coarser than Python's."""
        return (self.folder / _Copy.file_name).stat().st_mtime_ns

    def being_followed(self) -> AbstractContextManager[None]:
        return locked(self.folder / ".mirror.lock", address(self.folder))

    def local_files(self) -> dict[str, os.stat_result]:
        """Those that belong in the store. A line's subfolders are its runs, which have journals of their own."""
        files = {}
        for folder, folders, names in os.walk(self.folder):
            is_run = self.journal_name == OF_RUN
            folders[:] = [name for name in folders if is_run and not name.startswith(".")]
            for path in (Path(folder, name) for name in names):
                # A run's own lock is named ".lock", which has no suffix.
                is_lock = path.name.endswith(".lock")
                is_private = is_lock or path.name.startswith(PARTIAL) or path.name == _Copy.file_name
                with suppress(FileNotFoundError):
                    if not is_private and path.is_file() and not path.is_symlink():
                        files[path.relative_to(self.folder).as_posix()] = path.stat()
        return files

    def local_links(self) -> dict[str, str]:
        links = {path.name: path.readlink() for path in self.folder.glob("[!.]*") if path.is_symlink()}
        return {name: to.as_posix() for name, to in links.items() if not to.is_absolute() and ".." not in to.parts}

    def pull(self, listed: Mapping[str, Listed] | None = None) -> None:
        """Follow the store's newest version. `listed` is a listing of the journal that the caller has already."""
        listed = self.store.list(self.journal_name) if listed is None else listed
        name, known = newest_name(listed), self.version()
        is_known = name is not None and listed[name].stamp == known.stamp
        if is_known and self.journal_name == OF_RUN:
            return
        version = known if is_known else self.journal().newest(listed)
        if not version.files and not known.files:
            return
        with self.being_followed():
            if self.is_written_here():
                return
            if self.version().number > version.number:  # a process here has written since the listing
                version = self.journal().newest()
            is_own = version.held_until is not None and version.writer == self.own_writer()
            self.follow(version, keep_changes=is_own and self.journal_name == OF_RUN)
            self.note(version, is_own)
        if not version.number and self.journal_name == OF_RUN:
            shutil.rmtree(self.folder, ignore_errors=True)

    def follow(self, version: Version, keep_changes: bool) -> None:
        """Write the version's small records, and delete each file that is not as it says. The rest awaits `fetch`."""
        present = self.local_files()
        records = {name for name, one in version.files.items() if one.key is None or self.journal_name == OF_LINE}
        for name in () if keep_changes else list(present):
            if not self._is_as_listed(name, present[name], version.files.get(name)):
                del present[name]
                if name not in records:  # of those, a reader finds the old one or the new one
                    self._delete(name)
        for name in sorted(records - present.keys()):
            self._fetch(name, version.files[name])
        for name in () if keep_changes else self.local_links().keys() - version.links.keys():
            (self.folder / name).unlink()
        for name, target in version.links.items():
            with suppress(OSError):  # some volumes have no links
                link_to(Path(target), self.folder / name)

    def fetch(self, entries: Mapping[str, Entry]) -> None:
        """Those that are not here."""
        is_changing = self.is_written_here()

        def missing() -> list[str]:
            sizes = {name: file.stat().st_size for name in entries if (file := self.folder / name).is_file()}
            cut = [name for name in sizes if is_heavy(name) and sizes[name] != entries[name].size and not is_changing]
            return [*(entries.keys() - sizes.keys()), *cut]

        if missing():
            with locked(self.folder / ".fetch.lock", address(self.folder)):
                names = missing()
                if size := sum(entries[name].size for name in names if is_heavy(name)):
                    logger.info("Fetching %.1f MB of weights from %s.", size / 1e6, address(self.folder))
                in_parallel(lambda name: self._fetch(name, entries[name]), names)

    def _fetch(self, name: str, entry: Entry) -> None:
        file = self.folder / name
        if entry.key is None:
            write_text(file, entry.text or "")
        else:
            try:
                with new_file(file) as partial:
                    self.store.download(f"{OBJECTS}/{entry.key}", partial)
                    if file_hash(partial) != entry.sha256:
                        raise FileNotFoundError
            except FileNotFoundError:
                problem = f"{address(file)} is missing or damaged in the store ({OBJECTS}/{entry.key})."
                if is_heavy(name) and not name.startswith(f"{CHECKPOINTS}/"):
                    raise DamagedFile(f"{problem} Restore it, or run that run's recipe again.") from None
                # The rest is passed over or made again, as on a local disk. A live run replaces its log all the time.
                if not self.version().is_held or self.own_writer():
                    warn_once(problem)
                return
        os.utime(file, ns=(entry.modified_ns, entry.modified_ns))

    def _is_as_listed(self, name: str, status: os.stat_result, entry: Entry | None) -> bool:
        if entry is None or entry.size != status.st_size:
            return False
        return is_unchanged(name, status, entry) or file_hash(self.folder / name) == entry.sha256

    def _delete(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)
        with suppress(OSError):  # not empty
            for folder in Path(name).parents[:-1]:
                (self.folder / folder).rmdir()


def is_record(name: str) -> bool:
    """A small one is kept in the version itself, so one request tells all about a run."""
    return "/" not in name and name.endswith((".json", ".yaml"))


def is_heavy(name: str) -> bool:
    """Such files are fetched only when they are asked for, and are never changed in place."""
    return name.endswith(_WEIGHTS) or name.startswith(f"{CHECKPOINTS}/")


def is_unchanged(name: str, status: os.stat_result, entry: Entry | None) -> bool:
    """False for a record, which may be written twice within one tick of the clock."""
    same = entry is not None and (entry.size, entry.modified_ns) == (status.st_size, status.st_mtime_ns)
    return same and not is_record(name)


def pull_all(folder: Path) -> bool:
    """Bring the records of a release line, or of all lines in an `output_dir`, up to date. True if there are any."""
    if not is_mirrored(folder):
        return False
    objects = ObjectStore(address(folder)).list()
    journals: dict[Mirror, dict[str, Listed]] = defaultdict(dict)
    for name, listed in objects.items():
        *above, journal, version = ["", *name.split("/")]
        if journal in (OF_RUN, OF_LINE) and stays_inside(name):
            journals[Mirror(folder.joinpath(*above), journal)][version] = listed
    if Registry.file_name in objects and Mirror(folder, OF_LINE) not in journals:
        raise UserError(
            f"{address(folder)} has a {Registry.file_name} and no {OF_LINE}/, as when a local folder is copied there. "
            f"Its releases cannot be read. Restore {OF_LINE}/, or choose another name or output_dir."
        )
    for file in (file for depth in ("", "*/", "*/*/") for file in folder.glob(depth + _Copy.file_name)):
        if (mirror := Mirror.holding(file.parent)) and mirror.journal_name != OF_LEASE and mirror not in journals:
            mirror.pull()  # it has been deleted in the store, or made since the listing
    in_parallel(lambda mirror: mirror.pull(journals[mirror]), [one for one in journals if one.journal_name == OF_RUN])
    for line in (mirror for mirror in journals if mirror.journal_name == OF_LINE):
        pull_current(line.folder, journals[line])
    return bool(journals)


def pull_current(line: Path, listed: Mapping[str, Listed] | None = None) -> None:
    """Only the registry and the current release. In this order, since a run is stored before it is released."""
    if is_mirrored(line):
        Mirror(line, OF_LINE).pull(listed)
        if (registry := Registry.stored_in(line)) and registry.current:
            Mirror(line / registry.current, OF_RUN).pull()


def opened(location: str | Path) -> Path:
    """The local path for an `output_dir`, a release line, a run or a folder in one, with fresh records around it."""
    path = local_path(location)
    if isinstance(location, Path) or not is_url(location):
        return path
    is_found = pull_all(path)
    if is_found and (mirror := Mirror.holding(path)) and mirror == Mirror(path, OF_RUN):
        pull_all(path.parent)
    for folder in () if is_found else filter(is_mirrored, path.parents[:_DEEPEST]):
        try:
            store = ObjectStore(address(folder))
            line = folder.parent if store.list(OF_RUN) else folder if store.list(OF_LINE) else None
        except UserError:  # the credentials may end at the location
            break
        if line:
            pull_all(line)
            break
    return path


def stored_files(path: Path) -> dict[str, Entry]:
    """The store's files at or below `path`, by their names in their run."""
    mirror = Mirror.holding(path)
    files = mirror.version().files if mirror else {}
    return {name: entry for name, entry in files.items() if mirror and (mirror.folder / name).is_relative_to(path)}


def was_not_uploaded(file: Path) -> bool:
    """Whether the store has another version of a run's file, and no command here is about to replace that."""
    entry, mirror = next(iter(stored_files(file).values()), None), Mirror.holding(file)
    return bool(entry and mirror and not mirror.is_written_here() and entry.sha256 != file_hash(file))


def fetched(path: Path) -> Path:
    """`path`, once all that the store has at or below it is here. Call this before a run's weights are read."""
    if is_mirrored(path) and (mirror := Mirror.holding(real := path.resolve())):
        mirror.fetch(stored_files(real))
    return path


def fetch_all_but_weights(path: Path) -> None:
    """At or below `path`."""
    entries = {name: entry for name, entry in stored_files(path).items() if not is_heavy(name)}
    # The lease's holder has fetched them all, and what is missing now it has deleted.
    if entries and (mirror := Mirror.holding(path)) and not mirror.is_written_here():
        mirror.fetch(entries)


def is_whole(folder: Path, sizes: dict[str, int]) -> bool:
    """Whether these files of `folder` are all here, or else all in the store."""
    if has_files(folder, sizes):
        return True
    if (mirror := Mirror.holding(folder)) is None:
        return False
    objects = mirror.store.list(OBJECTS)
    whole = {
        mirror.folder / name: entry.size for name, entry in stored_files(folder).items() if is_among(entry, objects)
    }
    return all(whole.get(folder / name) == size for name, size in sizes.items())


def is_among(entry: Entry, objects: Mapping[str, Listed]) -> bool:
    return entry.key is None or (entry.key in objects and objects[entry.key].size == entry.size)


def upload_loose(file: Path) -> None:
    """For a file that no version lists, since it needs no lease: the last to write it wins."""
    if is_mirrored(file):
        ObjectStore(address(file.parent)).upload(file, file.name)


def pull_loose(folder: Path, pattern: str) -> None:
    """Fetch those below `folder` whose names match."""

    def pull(name: str) -> None:
        with suppress(FileNotFoundError), new_file(folder / name) as partial:
            store.download(name, partial)

    if is_mirrored(folder):
        store = ObjectStore(address(folder))
        in_parallel(pull, [name for name in store.list() if Path(name).match(pattern) and stays_inside(name)])


def is_leased_elsewhere(folder: Path) -> bool:
    """As of the last pull."""
    mirror = Mirror.holding(folder)
    return bool(mirror and mirror.folder == folder and mirror.version().is_held and not mirror.own_writer())
