"""What a method tells the shared pipeline about its rows: how to read one, and how to encode it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ..errors import BadRow, UnusableRow
from ..recipes.base import DataSettings
from ..store.records import RowText
from .columns import Columns, check_mapping
from .files.readers import read_rows
from .files.source_row import SourceRow
from .files.sources import DataFile
from .notes import RowWarnings
from .slices import slice_values

if TYPE_CHECKING:
    import pyarrow as pa

WINDOW = "window"  # the key of a row's content that says which part of a long text it is


@dataclass(frozen=True, slots=True)
class Row:
    """A row in its method's one shape."""

    content: dict[str, Any]  # plain JSON; what `tuneyard rows` prints
    group: str  # rows with the same group land in the same split
    warning: str | None = None  # shown once, however many rows carry it
    guessed: bool = False  # its shape was a last resort, and `data.columns` may be what is missing
    slices: dict[str, str] | None = None  # its values in the columns of `evaluate.slices`
    opening: str | None = None  # the group that it would have had, where `data.columns.group` names another


# What a rated answer is paired with in its Exchange, so that a changed vote is a swapped pair.
THUMBS_DOWN = "(thumbs down)"


class Exchange(NamedTuple):
    """What a row asks and answers, by which it is known again in another night's feed or in a set."""

    later_prompt: str = ""  # what it asks after its opening
    answer: str = ""
    rejected: str = ""  # in a preference pair


@dataclass(frozen=True)
class RowFormat:
    """How a method reads rows. It loads no model library."""

    columns: Sequence[str]  # our names, which `data.columns` may map
    # Takes the row's columns and the recipe's `data`; raises BadRow. One source row may hold several rows.
    read: Callable[[Columns, Any], list[Row]]
    # The files that a row's content points at, such as images. A change in one makes it other data.
    linked_files: Callable[[dict[str, Any]], list[Path]] | None = None
    aliases: Sequence[str] = ()  # other column names that `read` detects
    # Gives another tool's columns our names. `read` does so itself; this is for rows that are only asked.
    standardize: Callable[[Columns], None] = lambda columns: None
    exchange: Callable[[dict[str, Any]], Exchange] = lambda content: Exchange()

    def known_columns(self, mapping: Mapping[str, str]) -> set[str]:
        """In lower case, the names by which a table's header is found."""
        return {name.lower() for name in (*self.columns, *self.aliases, *mapping.values())}


@dataclass(frozen=True, slots=True)
class Encoded:
    """A row as model input."""

    record: dict[str, Any]  # by the encoder's schema
    tokens: int
    trained_tokens: int
    truncated: str | None = None  # what was cut
    warnings: tuple[str, ...] = ()  # each is shown once, however many rows carry it
    lost_tokens: int = 0  # those that were cut
    # The rows that stand in for a long text, each with its content.
    windows: tuple[tuple[dict[str, Any], "Encoded"], ...] = ()


class Encoder(Protocol):
    schema: "pa.Schema"
    forks: bool  # whether copies may run in forked processes; not so for one that runs a model
    uses_index: bool  # whether training depends on a row's place in the files, as a masked LM's masks do

    def encode(self, content: dict[str, Any]) -> Encoded:
        """Raises BadRow or UnusableRow for this row, and UserError for a fault that stops the run."""

    def show(self, record: dict[str, Any]) -> RowText: ...


def parse_rows(
    files: Iterable[DataFile],
    row_format: RowFormat,
    data: DataSettings,
    warnings: RowWarnings | None = None,
    slices: Sequence[str] = (),
) -> Iterator[tuple[SourceRow, Row | BadRow]]:
    """Every row of the files, in order, or what is wrong with it. `warnings` collects what the good rows leave out."""
    check_mapping(data.columns, row_format.columns)
    warnings = warnings or RowWarnings()
    for file in files:
        own = data.for_source(file.source)
        check_mapping(own.columns, row_format.columns, f"data.train.{file.source}.columns")
        warnings.add(file.warnings)
        for source in read_rows(file, row_format.known_columns(own.columns)):
            try:
                rows = _read(source, row_format, own, warnings, slices)
            except BadRow as problem:
                yield source, _for_its_source(problem, data, file.source)
            else:
                for row in rows:
                    yield source, row


def _for_its_source(problem: BadRow, data: DataSettings, number: int | None) -> BadRow:
    """In a mixture, a source's columns are mended in its own entry."""
    if number is None or "data.columns" not in problem.detail:
        return problem
    if not data.is_mixture:
        if len(data.sources) == 1 or problem.reason != "missing column":
            return problem
        entry = "{path: FILE, columns: {...}}"
        return BadRow(problem.reason, f"{problem.detail}, or give this file its own in data.train, as {entry}")
    key = f"data.train.{number}.columns"
    detail = problem.detail.replace("data.columns", key)
    if data.columns and data.sources[number].columns is None:
        detail = f"{detail.rstrip('.')}. Without that key it takes data.columns, and with {{}} they are detected"
    return (UnusableRow if isinstance(problem, UnusableRow) else BadRow)(problem.reason, detail)


def fitting_columns(files: Sequence[DataFile], row_format: RowFormat, data: DataSettings) -> dict[str, str]:
    """The mapping for other files than a recipe's own. In a mixture, that of the source which they look like."""
    if not data.is_mixture:
        return data.columns
    mappings = [data.for_source(number).columns for number in (data.main_source, None, *range(len(data.train)))]
    known = {name for mapping in mappings for name in row_format.known_columns(mapping)}
    present = {str(key).lower() for file in files for row in islice(read_rows(file, known), 200) for key in row.fields}
    return max(mappings, key=lambda mapping: sum(theirs.lower() in present for theirs in mapping.values()))


def _read(
    source: SourceRow, row_format: RowFormat, data: DataSettings, warnings: RowWarnings, slices: Sequence[str]
) -> list[Row]:
    if source.problem:
        raise source.problem
    columns = Columns(source.fields, data.columns, source.folder, slices)
    rows = row_format.read(columns, data)
    if "group" in data.columns:
        rows = [replace(row, group=columns.text("group"), opening=row.group) for row in rows]
    if slices:
        values = slice_values(source.fields, slices)
        rows = [replace(row, slices=values | (row.slices or {})) for row in rows]
    notes = columns.notes
    columns.note_unused()
    for row in rows:
        if row.warning:
            notes.warn(row.warning)
    if notes.warnings or notes.unused:
        warnings.add(notes.warnings, notes.unused)
    return rows
