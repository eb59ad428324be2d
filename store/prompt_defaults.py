"""The system turn and tools that a run's model expects with every prompt, and their copy in an exported folder."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .cache import prepared_files
from .records import PromptDefaults, StoredRecord
from .runs import Run

_FEWEST_HELD_OUT = 10


class ExportedDefaults(StoredRecord, PromptDefaults):
    file_name = "prompt_defaults.json"


def prompt_defaults(run: Run) -> PromptDefaults:
    """What all its training rows had, or all of a mixture's main source. Failing that, the recipe's system prompt."""
    shared, data = run.info().prompt_defaults or _of_held_out_rows(run), run.recipe().data
    system = shared.system or getattr(data.for_source(data.main_source), "system_prompt", None)
    return PromptDefaults(system=system, tools=shared.tools)


def export_defaults(run: Run, folder: Path) -> None:
    """Also when there are none, so that a comparison does not give it another run's."""
    ExportedDefaults(**dict(prompt_defaults(run))).save_in(folder)


def exported_defaults(folder: Path) -> PromptDefaults | None:
    """Of a folder that `tuneyard export` wrote. An older one has no record, but may still lie in its run."""
    if stored := ExportedDefaults.stored_in(folder):
        return PromptDefaults(system=stored.system, tools=stored.tools)
    run = Run(folder.parent)
    return prompt_defaults(run) if run.exists() else None


def _of_held_out_rows(run: Run) -> PromptDefaults:
    """Version 0.1.0 did not store them. Its cache has the text of the held-out rows alone, so those stand for all."""
    import pyarrow as pa

    recipe = run.recipe_here()
    tables = map(prepared_files(recipe, run.info().prepared_name).table, ("validation", "test"))
    try:
        columns = [pa.ipc.open_stream(pa.memory_map(str(table))).read_all()["row"] for table in tables]
    except (pa.ArrowException, OSError):
        return PromptDefaults()
    rows = (json.loads(row.as_py()) for column in columns for row in column)
    return shared_by(rows) if sum(map(len, columns)) >= _FEWEST_HELD_OUT else PromptDefaults()


def shared_by(rows: Iterable[Mapping[str, Any]]) -> PromptDefaults:
    """Of the rows' contents, as a method reads them. Rows without a dialogue do not count."""
    shared: dict[str, Any] | None = None
    for row in rows:
        turns = row.get("messages") or row.get("prompt")
        if not isinstance(turns, list) or not turns:
            continue
        system = turns[0]["content"] if turns[0]["role"] == "system" else None
        own = {"system": system if isinstance(system, str) else None, "tools": row.get("tools")}
        shared = {key: value for key, value in (shared or own).items() if value and value == own[key]}
        if not shared:
            break
    return PromptDefaults(**shared or {})
