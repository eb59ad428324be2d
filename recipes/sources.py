"""The entries of `data.train`: plain locations, or the sources of a mixture with settings of their own."""

import glob
import re
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    SerializerFunctionWrapHandler,
    Tag,
    model_serializer,
    model_validator,
)

from .fields import DATA_ANCHOR, DataLocation, Settings, is_url, paths_or_whole_urls


class SourceSettings(Settings):
    path: DataLocation = Field(min_length=1, description="A file, folder, glob, fsspec URL or Hub data set.")
    weight: float | None = Field(
        None,
        gt=0,
        description="Its share of the rows trained on, reached by sampling or repeating it. Sources without a weight "
        "are trained once each, and fill the rest.",
    )
    columns: dict[str, str] | None = Field(None, description="In place of `data.columns`. `{}` detects them.")
    system_prompt: str | None = Field(None, description='In place of `data.system_prompt`. `""` or null for none.')
    max_rows: int | None = Field(None, ge=1, description="Use a seeded sample of at most this many of its rows.")

    @model_validator(mode="before")
    @classmethod
    def _null_is_nothing(cls, values: Any) -> Any:
        """A key that is left out takes its value from `data`. So one that is written as null must mean none."""
        if not isinstance(values, dict):
            return values
        nothing = {"columns": {}, "system_prompt": ""}
        return values | {key: empty for key, empty in nothing.items() if values.get(key, empty) is None}

    @model_serializer(mode="wrap")
    def _only_what_is_set(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value is not None}

    @property
    def own_settings(self) -> dict[str, Any]:
        return self.model_dump(exclude={"path"})


def _kind(entry: Any) -> str:
    return "table" if isinstance(entry, dict | SourceSettings) else "location"


def _all_tables_or_none(value: Any) -> Any:
    """So that a list has one type, as the run form needs."""
    entries = paths_or_whole_urls(value)
    if all(_kind(entry) == "location" for entry in entries):
        return entries
    return [entry if _kind(entry) == "table" else {"path": entry} for entry in entries]


def _with_fitting_weights(entries: list[Any]) -> list[Any]:
    tables = [entry for entry in entries if isinstance(entry, SourceSettings)]
    if tables and not any(table.own_settings for table in tables):
        return [table.path for table in tables]
    weights = [table.weight for table in tables if table.weight]
    if len(weights) < len(tables) and round(sum(weights), 9) >= 1:
        raise ValueError(
            f"the weights add up to {sum(weights):g}, which leaves no share for the sources without one. A weight is a "
            "share of the rows, such as 0.2. Lower them, or give every source a weight"
        )
    return entries


_Entry = Annotated[Annotated[str, Tag("location")] | Annotated[SourceSettings, Tag("table")], Discriminator(_kind)]
Sources = Annotated[
    list[_Entry], DATA_ANCHOR, BeforeValidator(_all_tables_or_none), AfterValidator(_with_fitting_weights)
]


def source_names(locations: Sequence[str]) -> list[str]:
    """A short name for each, which stays when its folder moves. It holds no host, login or query of a URL."""
    parts = [_parts(location) for location in locations]
    short = ["/".join(own[-2 if glob.has_magic(own[-1]) else -1 :]) for own in parts]
    places = Counter(name for name, _ in set(zip(short, locations, strict=True)))
    names = [name if places[name] == 1 else "/".join(own[-2:]) for name, own in zip(short, parts, strict=True)]
    return [name + (f" ({n})" if (n := names[: at + 1].count(name)) > 1 else "") for at, name in enumerate(names)]


def _parts(location: str) -> list[str]:
    if is_url(location):
        location = re.sub(r".*://[^/]*", "", re.split(r"[?#]", location)[0]) or "URL"
    elif not location.startswith("/"):
        return [location]  # a Hub data set
    return location.strip("/").split("/")
