"""Finds a recipe's data files, and names the prepared data by all that decides its content."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..errors import TransientError
from ..recipes import Recipe
from ..recipes.secrets import secret_values
from ..store.cache import cache_folder, prepared_files, remembered_hash
from ..store.files import remove_folder, value_hash
from ..store.identity import data_settings, tokenizer_identity
from ..store.prepared import SPLITS
from ..store.records import StartingModel
from .files.snapshots import snapshot
from .files.sources import DataFile, find_files
from .rows import Row, RowFormat, parse_rows

# Raise this whenever the same files and settings would be prepared differently. It renames no run.
_PREPARATION = 5

Files = dict[str, list[DataFile]]


def data_files(recipe: Recipe, hub_token: str | None = None) -> Files:
    files = {"train": training_files(recipe, hub_token)}
    return files | {split: files_at(recipe, getattr(recipe.data, split), split, hub_token) for split in SPLITS[1:]}


def training_files(recipe: Recipe, hub_token: str | None = None) -> list[DataFile]:
    """Each knows its source. Only in a mixture may two sources read one file, as each reads it in its own way."""
    found: dict[object, DataFile] = {}
    for number, source in enumerate(recipe.data.sources):
        for file in files_at(recipe, [source.path], "train", hub_token):
            key = (file.identity, number if recipe.data.is_mixture else None)
            found.setdefault(key, file.model_copy(update={"source": number}))
    return list(found.values())


def files_at(recipe: Recipe, locations: Sequence[str], split: str, hub_token: str | None) -> list[DataFile]:
    cache, secrets = cache_folder(recipe), secret_values(recipe)
    return find_files(locations, split, cache, hub_token, secrets, recipe.data.has_documents)


def prepared_folder(recipe: Recipe, inputs: str) -> Path:
    """Where this version prepares the inputs with that key."""
    return prepared_files(recipe, prepared_name(recipe, inputs)).folder


def prepared_name(recipe: Recipe, inputs: str) -> str:
    names = recipe.data.source_names
    return value_hash(_PREPARATION, inputs, sorted(set(recipe.evaluate.slices)), names if len(names) > 1 else None)


def inputs_key(recipe: Recipe, start: StartingModel, files: Files, rows: RowFormat) -> str:
    """A hash of all the files and settings that are read. The first release's runs are found by it, so it is fixed."""
    return value_hash(
        1,
        data_settings(recipe),
        {split: [(file.content_hash, file.format) for file in files[split]] for split in SPLITS},
        list(linked_hashes(recipe, files, rows)),
        *tokenizer_identity(recipe, start),
        *([[file.source for file in files["train"]]] if recipe.data.is_mixture else []),
    )


@contextmanager
def steady_inputs(recipe: Recipe, start: StartingModel, files: Files, rows: RowFormat) -> Iterator[tuple[Files, str]]:
    """A snapshot of the files and its key, for a block that prepares them."""
    with snapshot(files, cache_folder(recipe)) as steady:
        times, key = _times(steady), inputs_key(recipe, start, steady, rows)
        yield steady, key
        # Large files, pictures and recordings are read in place. If one changed, the key stands for other rows.
        if _times(steady) != times or inputs_key(recipe, start, steady, rows) != key:
            remove_folder(prepared_folder(recipe, key))
            raise TransientError("A data file, picture or recording changed while the data was being read.")


def _times(files: Files) -> list[int]:
    paths = [path for split in SPLITS for file in files[split] if file.folder for path in file.paths]
    return [path.stat().st_mtime_ns for path in paths if path.exists()]


def linked_hashes(recipe: Recipe, files: Files, rows: RowFormat) -> Iterator[tuple[str, str | None]]:
    if rows.linked_files is None:
        return
    parsed = parse_rows([file for found in files.values() for file in found], rows, recipe.data)
    paths = {path for _, row in parsed if isinstance(row, Row) for path in rows.linked_files(row.content)}
    for path in sorted(paths):
        # Prepared rows point at these files, so their place counts too.
        yield str(path), remembered_hash(path, recipe) if path.is_file() else None
