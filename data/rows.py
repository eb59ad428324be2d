"""What a method tells the shared pipeline about its rows: how to read one, and how to encode it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ..errors import BadRow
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


@dataclass(frozen=True, slots=True)
class Encoded:
    """A row as model input."""

    record: dict[str, Any]  # by the encoder's schema
    tokens: int
    trained_tokens: int
    truncated: str | None = None  # what was cut
    warnings: tuple[str, ...] = ()  # each is shown once, however many rows carry it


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
    known = {name.lower() for name in (*row_format.columns, *row_format.aliases, *data.columns.values())}
    warnings = warnings or RowWarnings()
    for file in files:
        warnings.add(file.warnings)
        for source in read_rows(file, known):
            try:
                rows = _read(source, row_format, data, warnings, slices)
            except BadRow as problem:
                yield source, problem
            else:
                for row in rows:
                    yield source, row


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
