"""Finds a recipe's data files, and names the prepared data by all that decides its content."""

from collections.abc import Iterator
from pathlib import Path

from ..data.rows import Row, parse_rows
from ..data.sources import DataFile, find_files
from ..data.splits import SPLITS
from ..errors import UserError
from ..recipes import Recipe
from ..recipes.user_code import code_identity
from ..store.files import file_hash, remembered_hash, value_hash
from ..store.records import StartingModel
from ..store.runs import cache_folder
from . import row_format

# Raised whenever the same files and settings would be prepared differently.
_PREPARATION = 1

Files = dict[str, list[DataFile]]


def data_files(recipe: Recipe, hub_token: str | None = None) -> Files:
    return {split: find_files(getattr(recipe.data, split), split, cache_folder(recipe), hub_token) for split in SPLITS}


def prepared_folder(recipe: Recipe, start: StartingModel, files: Files) -> Path:
    identity = recipe.data_identity()
    template = identity["data"].get("chat_template")
    if template and template != "chatml":
        if not Path(template).is_file():
            raise UserError(f"data.chat_template: there is no file {template}. Name a Jinja file, or chatml.")
        identity["data"]["chat_template"] = file_hash(Path(template))
    key = value_hash(
        _PREPARATION,
        identity,
        {split: [(file.content_hash, file.format) for file in files[split]] for split in SPLITS},
        list(_linked_hashes(recipe, files)),
        [source.commit for source in (start.base, start.tokenizer)],
        code_identity(tokenizer) if ":" in (tokenizer := recipe.model.tokenizer.name or "") else None,
    )
    return cache_folder(recipe) / "data" / key


def _linked_hashes(recipe: Recipe, files: Files) -> Iterator[tuple[str, str | None]]:
    rows = row_format(recipe.method)
    if rows.linked_files is None:
        return
    parsed = parse_rows([file for split in SPLITS for file in files[split]], rows, recipe.data)
    paths = {path for _, row in parsed if isinstance(row, Row) for path in rows.linked_files(row.content)}
    for path in sorted(paths):
        # Prepared rows point at these files, so their place counts too.
        yield str(path), remembered_hash(path, cache_folder(recipe)) if path.is_file() else None
