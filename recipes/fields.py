"""The kinds of value that a recipe holds, and how those that name files are made absolute."""

import glob
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from .reward_models import NamedRewardModel

_HUB_ID = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?([@:][\w.@:/-]+)?")
# `Path` turns s3://bucket into s3:/bucket, and fsspec chains protocols with ::. One letter is a drive.
_URL = re.compile(r"\s*[A-Za-z][\w+.-]+(::[\w+.-]+)*:[/\\]")
_STORE_URL = re.compile(r"(?P<protocol>[a-z][a-z0-9+]+)://[\w.@-]+(/[^/?#*\\\x00-\x1f]+)*")
_NO_STORES = ("file", "local", "http", "https", "hf")
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|smi|parquet|arrow|xlsx?|gz|ya?ml)$", re.IGNORECASE)
TASK_PREFIX = "lm-eval:"


class Settings(BaseModel):
    """A section of a recipe. It refuses keys that it does not know."""

    model_config = ConfigDict(
        extra="forbid",
        serialize_by_alias=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _skip_empty_sections(cls, values: Any) -> Any:
        """YAML reads a heading whose keys are all commented out as null."""
        if not isinstance(values, dict):
            return values
        sections = {field.alias or name for name, field in cls.model_fields.items() if field.default_factory}
        return {key: value for key, value in values.items() if value is not None or key not in sections}


@dataclass(frozen=True)
class Anchor:
    """Marks a field that may name a file: `resolve(value, folder)` makes it absolute."""

    resolve: Callable[[str, Path], str]


def is_url(value: str) -> bool:
    return "://" in value or bool(_URL.match(value))


def _path(value: str, folder: Path) -> str:
    """A URL stays as it is, for the field's check to find."""
    return value if is_url(value) else os.path.normpath(folder / Path(value).expanduser())


def _path_or_remote(value: str, folder: Path) -> str:
    if is_url(value) or value.startswith(TASK_PREFIX):
        return value
    path = _path(value, folder)
    if Path(path).exists() or glob.has_magic(value):
        return path
    return value if _HUB_ID.fullmatch(value) and not _DATA_FILE.search(value) else path


def _folder_or_name(value: str, folder: Path) -> str:
    path = _path(value, folder)
    return path if Path(path).is_dir() or value.startswith((".", "~")) else value


def is_task(location: str) -> bool:
    """Whether a set's `data` is an lm-eval task."""
    return location.startswith(TASK_PREFIX) or location.endswith((".yaml", ".yml"))


def _code(value: str, folder: Path) -> str:
    if named := NamedRewardModel.in_text(value):
        return str(named._replace(location=_path(named.location, folder)) if named.is_path else named)
    module, _, name = value.rpartition(":")
    if not module or is_url(value):
        return value
    if module.endswith(".py"):
        return f"{_path(module, folder)}:{name}"
    file = _path(module.replace(".", "/") + ".py", folder)
    return f"{file}:{name}" if Path(file).is_file() else value


def _location_or_code(value: str, folder: Path) -> str:
    return (_code if ":" in Path(value).name else _path_or_remote)(value, folder)


def _path_or_name(value: str, folder: Path) -> str:
    path = _path(value, folder)
    return value if value.isidentifier() and not Path(path).is_file() else path


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return [_as_text(item) for item in (value if isinstance(value, list | tuple | set) else [value])]


def _local(value: Any) -> Any:
    if isinstance(value := _as_text(value), str) and (named := NamedRewardModel.in_text(value)):
        if not named.name:
            raise ValueError("this names no run. Write reward-model:NAME, with the name of the reward model's recipe")
        return str(named._replace(location=_local_or_store(named.location)))
    if isinstance(value, str) and is_url(value):
        raise ValueError(
            "this is a URL, and only a local path will do. Name a path on this machine or on a mounted volume"
        )
    return value


def _local_list(value: Any) -> Any:
    return [_local(item) for item in _as_list(value)]


def _local_or_hub(value: Any) -> Any:
    if isinstance(value := _as_text(value), str) and value.startswith("file:///"):
        return value.removeprefix("file://")
    if isinstance(value, str) and is_url(value):
        raise ValueError("this is a URL. Give a Hub id such as owner/name, or download it and name its folder")
    return value


def is_store_url(url: str) -> bool:
    match = _STORE_URL.fullmatch(url.rstrip("/"))
    return match is not None and match["protocol"] not in _NO_STORES and not {".", ".."} & set(url.split("/"))


def store_url(url: str) -> str:
    """A place for runs in object storage, without a slash at its end. The error quotes none of it."""
    if not is_store_url(url):
        raise ValueError(
            "this is a URL, but not of a place in object storage. Write it as text, like s3://bucket/runs, with "
            "credentials in the environment. Or name a local path"
        )
    return url.rstrip("/")


def _local_or_store(value: Any) -> Any:
    return store_url(value) if isinstance(value := _as_text(value), str) and is_url(value) else value


def _model_location(value: Any) -> Any:
    """A run in object storage too."""
    return store_url(value) if isinstance(value, str) and is_store_url(value) else _local_or_hub(value)


def paths_or_whole_urls(value: Any) -> Any:
    locations = _as_list(value)
    if any(isinstance(item, str) and is_url(item) and "://" not in item for item in locations):
        raise ValueError("a URL needs two slashes, as in s3://bucket. In Python, give it as text and not as a Path")
    return locations


def _path_or_whole_url(value: Any) -> Any:
    paths_or_whole_urls(value)
    return _as_text(value)


DATA_ANCHOR = Anchor(_path_or_remote)

PathOrStore = Annotated[str, Anchor(_path), BeforeValidator(_local_or_store)]
OptionalPath = Annotated[str | None, Anchor(_path), BeforeValidator(_local)]
PathOrName = Annotated[str | None, Anchor(_path_or_name), BeforeValidator(_local)]
Location = Annotated[str, Anchor(_path_or_remote), BeforeValidator(_model_location)]
FolderOrName = Annotated[str, Anchor(_folder_or_name), BeforeValidator(_as_text)]
OptionalLocation = Annotated[str | None, Anchor(_path_or_remote), BeforeValidator(_model_location)]
LocationOrCode = Annotated[str | None, Anchor(_location_or_code), BeforeValidator(_local_or_hub)]
DataLocation = Annotated[str, DATA_ANCHOR, BeforeValidator(_path_or_whole_url)]
Locations = Annotated[list[str], DATA_ANCHOR, BeforeValidator(paths_or_whole_urls)]
NameOrCode = Annotated[str | None, Anchor(_code), BeforeValidator(_local)]
GivenNameOrCode = Annotated[str, Anchor(_code), BeforeValidator(_local)]
NamesOrCode = Annotated[list[str], Anchor(_code), BeforeValidator(_local_list)]
Names = Annotated[list[str], BeforeValidator(_as_list)]


def seconds_in(duration: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|m|h|d|w|(?:second|minute|hour|day|week)s?)", duration.strip())
    if match is None:
        raise ValueError("must be a number and a unit (s, m, h, d or w), such as 36h")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}[match[2][0]]


def fields_of(settings: type[BaseModel]) -> dict[str, Any]:
    """A section's fields, by the key that a recipe file uses."""
    return {field.alias or name: field for name, field in settings.model_fields.items()}


def section_of(field: Any) -> type[Settings] | None:
    annotation = field.annotation
    return annotation if isinstance(annotation, type) and issubclass(annotation, Settings) else None


def named_sections_of(annotation: Any) -> type[Settings] | None:
    """The class of the sections in a table that holds them by name, as `evaluate.sets` does."""
    inner = get_args(annotation)[-1] if get_origin(annotation) is dict else None
    return inner if isinstance(inner, type) and issubclass(inner, Settings) else None


def optional_section_of(annotation: Any) -> type[Settings] | None:
    """The class of a section that may be left out, as `evaluate.judge` may."""
    first, *rest = get_args(annotation) or [None]
    return first if rest == [type(None)] and isinstance(first, type) and issubclass(first, Settings) else None


def listed_sections_of(annotation: Any) -> type[Settings] | None:
    """The class of the sections in a list whose entries are text or sections, as those of `data.train` are."""
    inner = list(get_args(annotation)) if get_origin(annotation) is list else []
    for part in inner:
        if isinstance(part, type) and issubclass(part, Settings):
            return part
        inner += get_args(part)
    return None


def is_by_place(value: Any) -> bool:
    """Whether a table names entries of a list, as a sweep's key data.train.1.weight does."""
    return isinstance(value, dict) and bool(value) and all(str(key).isdecimal() for key in value)


def anchored(values: dict[str, Any], settings: type[Settings], folder: Path) -> dict[str, Any]:
    """`values` with every relative path resolved against `folder`. Hub ids and URLs stay as they are."""
    return with_locations(values, settings, lambda key, value, anchor: anchor.resolve(value, folder))


def with_locations(
    values: dict[str, Any], settings: type[Settings], change: Callable[[str, str, Anchor], str], prefix: str = ""
) -> dict[str, Any]:
    """`values` with `change(dotted key, value, anchor)` in place of each value that may name a file."""
    result = dict(values)
    for key, field in fields_of(settings).items():
        value, section = values.get(key), section_of(field)
        if section and isinstance(value, str) and "name" in section.model_fields and key in ("model", "tokenizer"):
            value = {"name": value}
        if key == "sweep" and isinstance(value, dict) and isinstance(value.get("space"), dict):
            result[key] = value | {"space": _space_with_locations(value["space"], settings, change)}
        elif section and isinstance(value, dict):
            result[key] = with_locations(value, section, change, f"{prefix}{key}.")
        optional = optional_section_of(field.annotation)
        # Beside a base_url, a model is the server's name for it.
        if optional and isinstance(value, dict) and not value.get("base_url"):
            result[key] = with_locations(value, optional, change, f"{prefix}{key}.")
        if (named := named_sections_of(field.annotation)) and isinstance(value, dict):
            result[key] = {
                name: with_locations(one, named, change, f"{prefix}{key}.{name}.") if isinstance(one, dict) else one
                for name, one in value.items()
            }
        listed = listed_sections_of(field.annotation)
        if listed and isinstance(value, dict) and is_by_place(value):
            result[key] = {
                place: with_locations(one, listed, change, f"{prefix}{key}.{place}.") if isinstance(one, dict) else one
                for place, one in value.items()
            }
        elif listed and isinstance(value, list | dict):
            result[key] = value = [
                with_locations(one, listed, change, f"{prefix}{key}.{number}.") if isinstance(one, dict) else one
                for number, one in enumerate(value if isinstance(value, list) else [value])
            ]
        for anchor in (item for item in field.metadata if isinstance(item, Anchor)):
            if isinstance(value, str) and value:
                result[key] = change(prefix + key, value, anchor)
            elif isinstance(value, list):
                result[key] = [change(prefix + key, item, anchor) if isinstance(item, str) else item for item in value]
    return result


def _space_with_locations(
    space: dict[str, Any], settings: type[Settings], change: Callable[[str, str, Anchor], str]
) -> dict[str, Any]:
    """A sweep's choice for a key may name a file wherever the key itself may."""

    def changed(key: str, choice: Any) -> Any:
        return reduce(getitem, key.split("."), with_locations(nested(key, choice), settings, change, "sweep.space."))

    return {
        key: [changed(key, choice) for choice in values] if isinstance(values, list) else values
        for key, values in flattened(space).items()
    }


def nested(key: str, value: Any) -> dict[str, Any]:
    """A dotted key and its value, as tables inside each other."""
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def flattened(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
