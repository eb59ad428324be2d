"""Finds a row's columns by our names, through `data.columns` or in any letter case."""

import ast
import json
import math
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

from ..errors import BadRow, UserError
from ..recipes.mistakes import nearest
from .files.row_limits import problem_of, too_deep
from .notes import Notes, is_blank

# Python's parser takes some hundred bytes for each character.
_LONGEST_LITERAL = 200_000


def check_mapping(mapping: Mapping[str, str], names: Sequence[str], key: str = "data.columns") -> None:
    known = [*names, "group"]
    for ours, theirs in mapping.items():
        if ours not in known:
            fix = f" Ours goes first: {theirs}: {ours}." if theirs in known else nearest(ours, known)
            raise UserError(f'{key}: "{ours}" is not one of our columns ({", ".join(known)}).{fix}')


class Columns:
    """One row's values. A null, as a columnar file gives for a key that only other rows have, counts as absent.

    `get` only looks at a column. `value`, `text` and `structure` use it, and `unused` gives the columns that are left.
    """

    def __init__(
        self,
        fields: Mapping[str, Any],
        mapping: Mapping[str, str],
        folder: Path | None = None,
        slices: Sequence[str] = (),
    ) -> None:
        self.fields = fields
        self.mapping = mapping
        self.folder = folder
        self.slices = slices  # `evaluate.slices`: these columns have a use, whatever a reader does with them
        self.notes = Notes()
        self._used: set[str] = set()
        self._moved: set[str] = set()
        spelt = {folded(key): key for key in reversed(list(fields))}
        mapped = {
            ours: theirs if theirs in fields else spelt.get(folded(theirs), theirs) for ours, theirs in mapping.items()
        }
        # A column that the user gave one meaning is not also detected under its own name.
        taken = {key for ours, key in mapped.items() if ours != "group"}
        self._keys = {name: key for name, key in spelt.items() if key not in taken} | mapped

    def find(self, *names: str) -> str | None:
        """Which of these names for one thing the row uses: a mapped one, else one with a value, else any."""
        present = [name for name in names if name in self._keys]
        if len(present) < 2:
            return present[0] if present else None
        return min(present, key=lambda name: (name not in self.mapping, is_empty(self.get(name))))

    def names(self) -> list[str]:
        """By which the columns are found: ours where they are mapped, and otherwise their own in lower case."""
        return list(self._keys)

    def get(self, name: str | None) -> Any:
        return self.fields.get(self._keys[name]) if name in self._keys else None

    def label(self, name: str) -> str:
        """The column as the file spells it, quoted for a message."""
        return f'"{self._keys.get(name, name)}"'

    def value(self, name: str) -> Any:
        """The value of a column that must be filled."""
        if self._keys.get(name, name) not in self.fields:
            raise BadRow(
                "missing column",
                f"there is no column {self.label(name)}; the row has {self.listing}. Fix data.columns",
            )
        value = self.get(name)
        if is_empty(value):
            raise BadRow("empty value", f"{self.label(name)} is empty. Fill it in")
        self._used.add(self._keys[name])
        return value

    def text(self, name: str) -> str:
        return as_text(self.value(name), self.label(name))

    def optional_text(self, *names: str) -> str:
        name = self.find(*names)
        if name is None or (is_empty(self.get(name)) and self._keys[name] in self.fields):
            return ""
        return self.text(name)

    def structure(self, name: str) -> Any:
        """A list or object, which a table holds as JSON text."""
        return parse_json(self.value(name), self.label(name))

    def others(self, *names: str) -> list[str]:
        used = {self._keys.get(name) for name in (*names, *self.mapping)}
        return [str(key) for key in self.fields if key not in used and not self._is_slice(key)]

    def use(self, *names: str) -> None:
        """Accounts for columns that were read with `get`, or that a warning names already."""
        self._used.update(self._keys.get(name, name) for name in names)

    def is_used(self, name: str) -> bool:
        return self._keys.get(name) in self._used

    def unused(self) -> dict[str, Any]:
        return {key: value for key, value in self.fields.items() if key not in self._used and not self._is_slice(key)}

    def _is_slice(self, key: str) -> bool:
        return bool(self.slices) and any(f"{folded(name)}.".startswith(f"{folded(key)}.") for name in self.slices)

    def note_unused(self) -> None:
        """Call it once the row is read."""
        if rest := self.unused():
            has_turns = any(isinstance(self.fields.get(key), list) for key in self._used)
            self.notes.skip_columns(rest, is_plain=not (self._moved or has_turns))

    def remove(self, name: str) -> None:
        """Takes a column out, for a dialect that puts its content elsewhere."""
        key = self._keys.pop(name)
        self.fields = {other: value for other, value in self.fields.items() if other != key}
        self.mapping = {ours: theirs for ours, theirs in self.mapping.items() if ours != name}

    def put(self, key: str, value: Any) -> None:
        """Adds a column. If the row has another value under that name, the new one is noted as unused."""
        name = folded(key)
        if is_blank(self.get(name)) and name not in self.mapping:
            if not self._moved:
                self.fields = dict(self.fields)
            self._moved.add(name)
            cast(dict[str, Any], self.fields)[self._keys.setdefault(name, key)] = value
        elif self.get(name) != value:
            self.notes.skip({key: value})

    def is_moved(self, name: str) -> bool:
        """Whether a dialect put this column here."""
        return name in self._moved

    @property
    def listing(self) -> str:
        names = [f'"{str(key)[:40]}"' for key in self.fields]
        return ", ".join(names[:12]) + (", …" if len(names) > 12 else "") or "no columns"


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """A spreadsheet's "System Prompt" is system_prompt."""
    return "_".join(str(name).lower().split())


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, list) and not value) or (isinstance(value, float) and math.isnan(value))


def plain_text(columns: Columns, name: str) -> str:
    """A column that is trained as it is, with no prompt. There, a list or an object is a layout that was not read."""
    if isinstance(columns.value(name), list | dict):
        raise BadRow("wrong type", f"{columns.label(name)} holds a list or an object, not text. Store it as one string")
    return columns.text(name)


def as_text(value: Any, what: str) -> str:
    """Text stays as it is. A number or a structure becomes the JSON that a model would have to write."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        raise BadRow("wrong type", f"{what} holds bytes. Store it as text")
    if isinstance(value, bool | int | float | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def parse_json(value: Any, what: str) -> Any:
    """What a cell spells as JSON, or as Python does, which is how pandas saves a list."""
    if not isinstance(value, str):
        return value
    try:
        parsed = _structure(value)
    except RecursionError:
        raise too_deep() from None
    except (ValueError, SyntaxError, TypeError, MemoryError):
        raise BadRow("invalid JSON", f"{what} holds text that is not JSON. Write it as JSON") from None
    if problem := problem_of({what: parsed}):
        raise problem
    return parsed


def _structure(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        if len(text) > _LONGEST_LITERAL or not text.lstrip().startswith(("[", "{")):
            raise
    # NumPy parts an array's items with a line break, and no comma. Python writes no line break within a string.
    with warnings.catch_warnings(action="ignore"):
        return json.loads(json.dumps(ast.literal_eval(text.strip().replace("}\n {", "}, {"))))
