"""The cache in an `output_dir`. Everything in it can be made again."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ..recipes import Recipe
from .files import file_hash, remove_abandoned, remove_folder, value_hash, write_text
from .locations import CACHE, local_path
from .prepared import PreparedFiles

# Folders in the cache, and the file in each download that records its files' versions.
DOWNLOADS, SNAPSHOTS, DOWNLOAD_VERSIONS = "downloads", "snapshots", ".versions.json"
# A flow that began before the data changed may be about to start on the version before.
_VERSIONS_KEPT = 2
REFERENCE_TABLE = "log_probabilities.npy"  # in `reference_folder`, and in a run's own copy of it


def cache_folder(recipe: Recipe) -> Path:
    return local_path(recipe.output_dir) / CACHE


def prepared_files(recipe: Recipe, name: str) -> PreparedFiles:
    return PreparedFiles(cache_folder(recipe) / "data" / name)


def set_files(recipe: Recipe, name: str) -> PreparedFiles:
    return PreparedFiles(cache_folder(recipe) / "sets" / name)


def reference_folder(recipe: Recipe, key: str) -> Path:
    return cache_folder(recipe) / "reference" / key


def fit_log(recipe: Recipe) -> Path:
    cache_folder(recipe).mkdir(parents=True, exist_ok=True)
    return cache_folder(recipe) / "fit.log"


def fit_file(recipe: Recipe, key: str) -> Path:
    return cache_folder(recipe) / "fits" / f"{key}.json"


def audio_codes_file(recipe: Recipe, key: str) -> Path:
    return cache_folder(recipe) / "codes" / f"{key}.json"


def remembered_hash(path: Path, recipe: Recipe) -> str:
    """`file_hash`, without reading a large file again while it is untouched."""
    status = path.stat()
    if status.st_size < 2**26:
        return file_hash(path)
    note = (
        cache_folder(recipe)
        / "hashes"
        / value_hash(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    )
    if note.is_file():
        return note.read_text()
    content_hash = file_hash(path)
    # A run that has moved may name a cache where nothing can be written.
    with suppress(OSError):
        write_text(note, content_hash)
    return content_hash


def clear_up(recipe: Recipe) -> None:
    """Delete what killed commands left half written."""
    for folder in cache_folder(recipe).glob("[!.]*/"):
        remove_abandoned(folder)


def mark_version(recipe: Recipe, folder: Path) -> Path:
    """Call this before the data is prepared there. Data without a mark would never be deleted."""
    data, train = recipe.data, [source.path for source in recipe.data.sources]
    return _mark(folder, value_hash(recipe.data_identity(), train, data.validation, data.test, recipe.model.name))


def mark_set(recipe: Recipe, name: str, folder: Path) -> Path:
    return _mark(folder, value_hash(recipe.release_name, name, recipe.model.name))


def drop_old_versions(newest: Path, in_use: Collection[str] = ()) -> None:
    """Delete earlier data from the same source as the mark `newest`, except the names `in_use`."""
    marks = [mark for mark in newest.parent.glob(f"[!.]*{newest.suffix}") if mark.with_suffix("").is_dir()]
    marks.sort(key=lambda mark: (mark == newest, _written(mark)), reverse=True)
    for mark in marks[_VERSIONS_KEPT:]:
        if mark.stem not in in_use:
            files = PreparedFiles(mark.with_suffix(""))
            remove_folder(files.folder)
            files.log.unlink(missing_ok=True)
            mark.unlink(missing_ok=True)


def _mark(folder: Path, source: str) -> Path:
    write_text(mark := folder.with_suffix(f".{source}"), "")
    return mark


def _written(mark: Path) -> int:
    try:
        return mark.stat().st_mtime_ns
    except FileNotFoundError:  # another process is clearing up too
        return 0
