"""`tuneyard init`: a short commented recipe to start from."""

import json
import os
import shlex
import sys
from argparse import Namespace
from importlib import resources
from itertools import islice
from pathlib import Path

from jinja2 import Template

from .. import methods
from ..data.files.file_kinds import are_documents
from ..data.files.readers import read_rows
from ..data.files.sources import DataFile, find_files
from ..data.rows import Row, parse_rows
from ..errors import OtherMethodRow, UserError
from ..recipes import KTORecipe
from ..recipes.methods import recipe_class
from ..store.cache import cache_folder
from ..store.files import write_text
from .column_guess import guess_columns
from .rows import recipe_for_file
from .terminal import log_plainly
from .vote_guess import ROWS_LOOKED_AT, guess_rated_columns


def command(arguments: Namespace) -> None:
    log_plainly()
    method = arguments.method
    documents = recipe_class(method).splits_text and bool(arguments.data) and _holds_documents(Path(arguments.data))
    out = Path(arguments.out or f"{method}.yaml")
    if arguments.out != "-" and out.exists():
        raise UserError(f"{out} exists. Remove it, or name another file with --out.")
    data, columns, notes = "train.jsonl", dict[str, str](), list[str]()
    if arguments.data:
        data, columns, notes = _look_at(method, arguments.data, out.parent, documents)
    starter = (resources.files(methods.method_package(method)) / "starter.yaml.jinja").read_text(encoding="utf-8")
    text = Template(starter, keep_trailing_newline=True, trim_blocks=True).render(
        data=_as_yaml(data), columns=columns and _as_yaml(columns), documents=documents
    )
    if arguments.out == "-":
        print(text, end="")
        return
    write_text(out, text)
    print(out)
    if columns:
        print(f"Guessed data.columns: {_as_yaml(columns)}. Change it if that is wrong.", file=sys.stderr)
    for note in notes:
        print(note, file=sys.stderr)
    first = "" if arguments.data else "Set data.train in it. "
    print(f"{first}Next: tuneyard check {shlex.quote(str(out))}", file=sys.stderr)


def _holds_documents(path: Path) -> bool:
    if os.path.isdir(path):  # noqa: PTH112 (never raises)
        return are_documents(file.relative_to(path) for file in path.rglob("*"))
    return are_documents([Path(path.name)])


def _look_at(method: str, location: str, folder: Path, documents: bool) -> tuple[str, dict[str, str], list[str]]:
    """The location as the recipe in `folder` names it, a guess at `data.columns` if the rows need one, and notes."""
    recipe, row_format = recipe_for_file(method, location, []), methods.row_format(method)
    absolute = recipe.data.sources[0].path
    files = find_files([absolute], "train", cache_folder(recipe), documents=documents)
    if Path(absolute).is_absolute() and not Path(location).is_absolute():
        location = os.path.relpath(absolute, folder.absolute())
    rows = [row for _, row in islice(parse_rows(files, row_format, recipe.data), 20)]
    is_read = any(isinstance(row, Row) and not row.guessed for row in rows)
    if not is_read and (other := next((row for row in rows if isinstance(row, OtherMethodRow)), None)):
        raise UserError(f"{location} holds rows for another method. Use `tuneyard init {other.method}`.")
    if isinstance(recipe, KTORecipe):
        log = (row.fields for file in files for row in read_rows(file, row_format.known_columns({})))
        columns, votes = guess_rated_columns(recipe, list(islice(log, ROWS_LOOKED_AT)))
        return location, columns, [votes]
    if is_read:
        return location, {}, _note_on_tabs(files[0], rows[0])
    fields = [row.fields for row in islice(read_rows(files[0]), 20)]
    columns = guess_columns(recipe.info.column_hints, fields)
    others = [name for name in fields[0] if name not in columns.values()] if columns else []
    return location, columns, [f"The other columns are not used: {_as_yaml(others)}."] if others else []


def _note_on_tabs(file: DataFile, first: object) -> list[str]:
    """Excel saves a table as .txt, and without a known heading that is read as prose."""
    if file.format == "text" and isinstance(first, Row) and "\t" in first.content.get("text", "").strip():
        return [f"{file.name} is read as plain text, one row a line. If it is a table, give it the ending .tsv."]
    return []


def _as_yaml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
