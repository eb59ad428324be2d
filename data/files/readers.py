"""Reads the rows of a data file of any format, one at a time."""

import zlib
from collections.abc import Collection, Iterator
from typing import TextIO

from ...errors import BadRow, UnusableRow, UserError
from . import row_limits
from .csv_rows import csv_rows, is_table
from .excel_rows import excel_rows
from .file_kinds import is_markdown
from .json_rows import json_rows, opens_with_a_row
from .row_limits import Found
from .source_row import SourceRow
from .sources import DataFile
from .text_files import BLANK, numbered_lines, open_text


def read_rows(file: DataFile, columns: Collection[str] = ()) -> Iterator[SourceRow]:
    """Every row that is not blank. `columns`, in lower case, are names that help to find a table's header."""
    try:
        for line, row in _rows(file, columns):
            if isinstance(row, BadRow):
                yield SourceRow(file.name, line, file.folder, {}, row)
            elif problem := row_limits.problem_of(row):
                yield SourceRow(file.name, line, file.folder, {}, problem)
            elif row:
                yield SourceRow(file.name, line, file.folder, row)
    except (EOFError, zlib.error, UnicodeError):
        raise UserError(f"{file.name} is damaged or cut short. Copy or export it again.") from None
    except OSError as error:
        raise UserError(f"{file.name} cannot be read: {error.strerror or error}. Check the file.") from None


def _rows(file: DataFile, columns: Collection[str]) -> Iterator[Found]:
    if file.format == "arrow":
        from .arrow_rows import arrow_rows

        yield from arrow_rows(file.paths, file.name)
    elif file.format == "excel":
        yield from excel_rows(file.paths[0], file.name, columns)
    else:
        with open_text(file.paths[0], file.name) as text:
            if file.format == "document" and is_markdown(file.paths[0]):
                yield _document(text)
            elif file.format == "json" or opens_with_a_row(text, columns):
                yield from json_rows(text, file.name, columns)
            elif file.format == "document" and not is_table(text, columns):
                yield _document(text)
            elif file.format in ("text", "document"):
                yield from _text_rows(text, file.name, columns)
            else:
                yield from csv_rows(text, file.name, columns, "\t" if file.format == "tsv" else ",")


def _document(text: TextIO) -> Found:
    """Without the blank lines around it, which editors add and remove unasked."""
    whole = text.read(row_limits.MAX_ROW_CHARACTERS + 1)
    if len(whole) > row_limits.MAX_ROW_CHARACTERS:
        return 1, row_limits.too_large()
    if not (whole := whole.replace("\ufeff", "").rstrip(BLANK)):
        return 1, UnusableRow("empty document", "the file holds no text")
    start = whole.rfind("\n", 0, len(whole) - len(whole.lstrip(BLANK))) + 1
    return 1, {"text": whole[start:]}


def _text_rows(text: TextIO, name: str, columns: Collection[str]) -> Iterator[Found]:
    if is_table(text, columns):  # Excel saves a TSV as .txt
        yield from csv_rows(text, name, columns, "\t")
        return
    smiles = name.lower().removesuffix(".gz").endswith(".smi")
    for number, line in numbered_lines(text):
        if line is None:
            yield number, row_limits.too_large()
        elif line.strip(BLANK) and not smiles:
            yield number, {"text": line.removesuffix("\n")}
        elif line.strip(BLANK) and line.split()[0].lower() != "smiles":
            # A molecule may be followed by its name, and the first line may be a header.
            yield number, {"text": line.split()[0]}
