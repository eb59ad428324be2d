"""Turns the locations in a recipe into files on this machine, each pinned to its content."""

import difflib
import glob
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ...errors import UserError
from ...recipes.secrets import unsealed_url
from ...store.files import file_hash, value_hash
from ...store.records import Record
from .downloads import download, shown_url
from .file_kinds import ENDINGS, MARKDOWN, Format, format_of, is_clutter, is_skipped_document, row_files
from .hub_datasets import fetch_dataset, pick_split
from .split_files import for_split


class DataFile(Record):
    name: str  # as messages name it
    content_hash: str
    format: Format
    paths: list[Path]  # one file, or the shards of a saved or Hub data set
    folder: Path | None = None  # what a relative path in a row is relative to; None for remote data
    modified: float | None = None  # seconds since 1970, where its store tells
    warnings: tuple[str, ...] = ()  # about how it was chosen among the files of its folder
    size: int | None = None  # in bytes, when it was hashed; None for a data set of shards
    source: int | None = None  # the place of its entry in `data.train`

    @property
    def identity(self) -> object:
        """Equal for two ways to name one file."""
        return tuple(path.resolve() for path in self.paths) if self.folder else (self.name, self.content_hash)


def find_files(
    locations: Sequence[str],
    split: str,
    cache: Path,
    hub_token: str | None = None,
    secrets: Mapping[str, str] | None = None,
    documents: bool = False,
) -> list[DataFile]:
    """The files of the recipe key `data.<split>`, in the order given, each once. Downloads go under `cache`.

    With `documents`, a .md file is one row, and so is a .txt file that is found in a folder or by a glob.
    """
    found: dict[object, DataFile] = {}
    for location in dict.fromkeys(locations):
        if "://" in location:
            location = unsealed_url(location, f"data.{split}", secrets or {})
        for file in _files_at(location, split, cache, hub_token, documents):
            found.setdefault(file.identity, file)
    return list(found.values())


def _files_at(location: str, split: str, cache: Path, hub_token: str | None, documents: bool) -> list[DataFile]:
    location = location.removeprefix("file://") if location.startswith("file:///") else location
    if "://" in location:
        name, files = shown_url(location), _remote_files(location, split, cache, documents)
    elif Path(location).is_absolute():
        name, files = _shown(Path(location)), _local_files(location, split, documents)
    else:
        content_hash, shards, modified = fetch_dataset(location, split, hub_token)
        return [DataFile(name=location, content_hash=content_hash, format="arrow", paths=shards, modified=modified)]
    if not files:
        raise UserError(f"data.{split}: there is no data file in {name}. A data file's name ends in one of {ENDINGS}.")
    return files


def _document_endings(documents: bool, is_one_file: bool) -> tuple[str, ...]:
    """A .txt file that is named by itself always has a row a line."""
    if not documents:
        return ()
    return (MARKDOWN,) if is_one_file else (MARKDOWN, ".txt")


def _remote_files(url: str, split: str, cache: Path, documents: bool) -> list[DataFile]:
    copy, name = download(url, split, cache, documents)
    endings = _document_endings(documents, not copy.is_dir())
    if not copy.is_dir():
        return [_data_file(path, name, None, endings) for path in _sources_in(copy, split, documents)]
    sources, warnings = for_split(_sources_in(copy, split, documents), copy, split, name)
    names = (name if path == copy else f"{name}/{path.relative_to(copy).as_posix()}" for path in sources)
    return [_data_file(path, own, None, endings, warnings) for path, own in zip(sources, names, strict=True)]


def _local_files(location: str, split: str, documents: bool) -> list[DataFile]:
    path = Path(location)
    try:
        if path.exists():
            root, sources = path, _sources_in(path, split, documents)
        elif glob.has_magic(location):
            matches = _matches(path)
            root = Path(os.path.commonpath([match.parent for match in matches])) if matches else path
            sources = _sources_among([file for match in matches for file in _walk(match)], root, split, documents)
        else:
            raise UserError(f"data.{split}: {_shown(path)} does not exist. {_nearest(path)}")
        sources, warnings = for_split(sources, root, split, _shown(path))
        endings = _document_endings(documents, path.is_file())
        return [_data_file(one, _shown(one), one if one.is_dir() else one.parent, endings, warnings) for one in sources]
    except OSError as error:
        name = _shown(Path(error.filename or path))
        raise UserError(f"data.{split}: {name} cannot be read: {error.strerror or error}. Check the file.") from None


def _matches(pattern: Path) -> list[Path]:
    """A folder that exists under the very name in the pattern is taken as it is, even if it is called [2024]."""
    folder, parts = Path(pattern.anchor), list(pattern.parts[1:])
    while len(parts) > 1 and (folder / parts[0]).is_dir():
        folder /= parts.pop(0)
    found = glob.glob(str(Path(*parts)), root_dir=folder, recursive=True)  # noqa: PTH207 (Path.glob takes hidden files)
    return sorted(folder / match for match in found)


def _sources_in(path: Path, split: str, documents: bool) -> list[Path]:
    if path.is_dir():
        return _sources_among(list(_walk(path)), path, split, documents)
    if not path.is_file():
        raise UserError(f"data.{split}: {_shown(path)} is a pipe or a device. Save the rows to a file.")
    return [path]


def _sources_among(files: list[Path], root: Path, split: str, documents: bool) -> list[Path]:
    """The data files among `files`, with the folder of a saved data set in place of its parts."""
    saved = [file.parent for file in files if file.name == "state.json" and _is_saved_dataset(file.parent)]
    groups = [file.parent for file in files if file.name == "dataset_dict.json"]
    sources = [folder for folder in saved if folder.parent not in groups]
    for group in groups:
        splits = sorted(folder.name for folder in group.iterdir() if _is_saved_dataset(folder))
        sources.append(group / pick_split(splits, split, f"data.{split}: {_shown(group)}", "Name its folder instead."))
    loose = (file.relative_to(root) for file in files if file.parent not in saved + groups)
    return sorted({*sources, *(root / file for file in row_files(loose, documents))})


def _walk(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:  # a link may lead back up
        for child in path.iterdir():
            if not is_clutter(child.name) or is_skipped_document(child):
                yield from _walk(child, above | {real})


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() and any(folder.glob("*.arrow"))


def _data_file(
    source: Path, name: str, folder: Path | None, document_endings: Sequence[str], warnings: Sequence[str] = ()
) -> DataFile:
    if source.is_dir():
        kind: Format = "arrow"
        paths = _shards(source, name)
        content_hash = value_hash(*map(file_hash, paths))
    else:
        kind, paths, content_hash = format_of(source, name, document_endings), [source], file_hash(source)
    modified = max((path.stat().st_mtime for path in paths), default=0) or None
    return DataFile(
        name=name,
        content_hash=content_hash,
        format=kind,
        paths=paths,
        folder=folder,
        modified=modified,
        warnings=tuple(warnings),
        size=None if source.is_dir() else source.stat().st_size,
    )


def _shards(folder: Path, name: str) -> list[Path]:
    """Only those that state.json lists: `datasets` leaves its caches beside them."""
    try:
        return [folder / shard["filename"] for shard in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{name}/state.json is damaged. Write the data set again with save_to_disk.") from None


def _nearest(path: Path) -> str:
    names = {other.name.lower(): other for other in path.parent.iterdir()} if path.parent.is_dir() else {}
    nearest = difflib.get_close_matches(path.name.lower(), names, n=1, cutoff=0.75)
    return f"Did you mean {_shown(names[nearest[0]])}?" if nearest else "Check the path."


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if Path.cwd() in path.parents else path)
