"""`tuneyard rows`: a data file as it is read."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from ..data.files.downloads import shown_url
from ..data.files.source_row import SourceRow
from ..data.inputs import training_files
from ..data.notes import RowWarnings
from ..data.row_log import RowLog, describe
from ..data.rows import Row, parse_rows
from ..errors import BadRow, UserError
from ..methods import row_format
from ..recipes import Recipe, load_recipe
from ..recipes.loading import RECIPE_ENDINGS, build_recipe
from ..recipes.methods import recipe_class
from .terminal import log_plainly, print_json, printable

_BAD_ROWS_SHOWN = 20  # for each reason


def command(arguments: Namespace) -> None:
    log_plainly()
    is_recipe = arguments.file.endswith(RECIPE_ENDINGS)
    if is_recipe:
        recipe = load_recipe(arguments.file, arguments.overrides)
    else:
        recipe = recipe_for_file(arguments.method, arguments.file, arguments.overrides)
    files = training_files(recipe)
    warnings = RowWarnings()
    with Path(os.devnull).open("w", encoding="utf-8", errors="replace") as nowhere:
        row_log = RowLog(nowhere)
        try:
            read = _print_rows(
                parse_rows(files, row_format(recipe.method), recipe.data, warnings, recipe.evaluate.slices), row_log
            )
        finally:  # also when the output is cut short, as by `head`
            for warning in warnings.lines():
                print(f"Warning: {printable(warning)}", file=sys.stderr)
    if not read:
        raise UserError(f"{shown_url(arguments.file)} holds no rows.")
    if row_log.bad == read and not is_recipe:
        print("Here a recipe's keys are given as --method M and data.columns.prompt=COLUMN.", file=sys.stderr)
    row_log.stop_if_too_many_are_bad(row_log.bad, read, recipe.data.max_bad_fraction)
    if row_log.dropped:
        counts = ", ".join(f"{reason}: {count:,}" for reason, count in row_log.dropped.items())
        print(f"Skipped {row_log.dropped.total():,} of {read:,} rows ({counts}).", file=sys.stderr)


def _print_rows(rows: Iterable[tuple[SourceRow, Row | BadRow]], row_log: RowLog) -> int:
    """Returns how many rows there were."""
    read = 0
    for read, (source, row) in enumerate(rows, 1):
        if not isinstance(row, BadRow):
            print_json(row.content)
            continue
        row_log.drop(source.file, source.line, row)
        # While no row has been good, the closing error may be all that there is to say.
        if row_log.dropped[row.reason] <= _BAD_ROWS_SHOWN and (row_log.bad < read or read == 1):
            print(printable(f"Skipped {describe(source.file, source.line, row.detail)}"), file=sys.stderr)
    return read


def recipe_for_file(method: str, file: str, overrides: list[str]) -> Recipe:
    """A recipe that is good for reading rows, and for nothing else."""
    return build_recipe(recipe_class(method), {"model": {"name": "none"}, "data": {"train": file}}, overrides)
