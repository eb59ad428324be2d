"""Reads a recipe from YAML and `key=value` overrides."""

import codecs
import logging
import os
import re
import shlex
from collections.abc import Sequence
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import ValidationError

from ..errors import UserError
from .base import Recipe
from .fields import (
    Settings,
    anchored,
    fields_of,
    is_url,
    listed_sections_of,
    named_sections_of,
    optional_section_of,
    section_of,
)
from .methods import recipe_class
from .mistakes import explain, nearest
from .secrets import secret_values, with_secret_values

logger = logging.getLogger(__name__)

RECIPE_ENDINGS = (".yaml", ".yml")
_DATA_ENDINGS = (".csv", ".tsv", ".jsonl", ".ndjson", ".xlsx", ".parquet", ".arrow")
# For a recipe that only scores, whose gate may name a metric that is left out.
WITHOUT_GATE = ("gate.metric=loss", "gate.floors={}")

R = TypeVar("R", bound=Recipe)


class _Loader(yaml.SafeLoader):
    """YAML as people mean it: 1e-3 and 010 are decimal numbers, a date is text, a key given twice is a mistake."""

    def construct_scalar(self, node: Any) -> str:
        text, end = super().construct_scalar(node), node.end_mark
        if not node.style and " " in text and re.match(r" #\S", end.buffer[end.pointer : end.pointer + 3]):
            raise yaml.MarkedYAMLError(problem=f'the text is cut at the # after "{text[-20:]}"', problem_mark=end)
        return text

    def construct_yaml_int(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdecimal() else super().construct_yaml_int(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f'"{key.value}" is given twice', problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), [*"-+0123456789"])
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)


class _TextLoader(_Loader):
    """Reads 1.10, 007 and no as the text that was typed."""


for _tag in ("int", "float", "bool"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: node.value)


def load_recipe(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Recipe:
    """Read a recipe file, and apply overrides such as `train.learning_rate=1e-3`.

    Paths in the file are relative to the file, and those in overrides to the working directory.
    """
    return read_recipe(Path(path), overrides, default_method="sft")


def read_recipe(file: Path, overrides: Sequence[str], default_method: str) -> Recipe:
    values, texts = _read_yaml(file)
    methods = [override.partition("=")[2] for override in overrides if override.startswith("method=")]
    settings = recipe_class(methods[-1] if methods else values.get("method", default_method))
    values = anchored(_with_texts(values, texts, settings), settings, file.absolute().parent)
    if values.get("name") is None:
        values["name"] = file.stem
    return build_recipe(settings, values, overrides, source=str(file))


def with_overrides(recipe: R, overrides: Sequence[str] = ()) -> R:
    """A copy of the recipe with the overrides applied and every path absolute."""
    return with_secret_values(build_recipe(type(recipe), recipe.model_dump(), overrides), secret_values(recipe))


def build_recipe(settings: type[R], values: dict[str, Any], overrides: Sequence[str] = (), source: str = "") -> R:
    values = anchored(values, settings, Path.cwd())
    for override in overrides:
        _apply(override, values, settings)
    try:
        recipe = settings.model_validate(values)
        _warn_that_lora_is_on(recipe, overrides)
        # Defaults such as output_dir are relative too.
        return settings.model_validate(anchored(recipe.model_dump(), settings, Path.cwd()))
    except ValidationError as error:
        overridden = [override.partition("=")[0] for override in overrides]
        raise UserError(explain(error, settings, source, overridden)) from None


def _warn_that_lora_is_on(recipe: Recipe, overrides: Sequence[str]) -> None:
    """null resets a section to its defaults. For this one, people expect it to mean no adapter."""
    last = next((override for override in reversed(overrides) if re.match(r"lora(\.enabled)?=", override)), "")
    if re.fullmatch(r"lora=\s*(null|Null|NULL|~)?\s*", last) and recipe.lora.enabled:
        logger.warning("%s means the default LoRA adapter. To train every weight, write lora.enabled=false.", last)


def dump_recipe(recipe: Recipe) -> str:
    return yaml.safe_dump(recipe.model_dump(), sort_keys=False, allow_unicode=True, width=120)


def _read_yaml(file: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The file's values as YAML types them, and as text."""
    if is_url(str(file)):
        raise UserError("A recipe cannot be read from a URL. Download it, and name the file.")
    if file.suffix.lower() in _DATA_ENDINGS:
        init = f"tuneyard init sft --data {shlex.quote(str(file))}"
        raise UserError(f"{file} is a data file, not a recipe. `{init}` writes a recipe for it.")
    try:
        content = file.read_bytes()
    except OSError as error:
        near = _similar_recipe(file) if isinstance(error, FileNotFoundError) else ""
        raise UserError(f"{file}: {error.strerror}.{near} Name a recipe file; `tuneyard init` writes one.") from None
    try:
        utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if utf16 else "utf-8-sig")
        if pasted := re.search(r"(?m)^(\xa0| {0,2}[a-z_]+:\xa0)", text):
            line = text.count("\n", 0, pasted.start()) + 1
            raise UserError(f"{file}, line {line}: a no-break space, as web pages have. Type a plain one in its place.")
        values, texts = deepcopy(_parsed(text))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{file}, line {line}: this is not UTF-8. Save the recipe as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{file}{place}: {error.problem}. Fix the YAML: indent with spaces, and put 'single quotes' around text "
            "that holds : # or \\."
        ) from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise UserError(f"{file} is not a YAML file. `tuneyard init` writes a recipe.") from None
    if not isinstance(values, dict):
        raise UserError(f"{file} holds no recipe. It needs at least model.name and data.train; see `tuneyard init`.")
    return values, texts


def _similar_recipe(file: Path) -> str:
    return nearest(file.name, (other.name for other in file.parent.glob("*.y*ml")), cutoff=0.7)


@lru_cache(maxsize=32)
def _parsed(text: str) -> tuple[Any, Any]:
    """Each step of a release reads the recipes of the runs that it touches."""
    return yaml.load(text, _Loader), yaml.load(text, _TextLoader)


def _with_texts(value: Any, text: Any, annotation: Any) -> Any:
    """`value`, with `text` in its place wherever the recipe wants text. Both are readings of one piece of YAML."""
    if annotation in (str, str | None, list[str], dict[str, str], dict[str, str] | None):
        return text
    if (named := named_sections_of(annotation)) and isinstance(value, dict) and len(value) == len(text):
        return {name: _with_texts(one, text[name], named) for name, one in zip(text, value.values(), strict=True)}
    if listed := listed_sections_of(annotation):
        if isinstance(value, list):
            return [_with_texts(one, typed, annotation) for one, typed in zip(value, text, strict=True)]
        return _with_texts(value, text, listed) if isinstance(value, dict) else text
    annotation = optional_section_of(annotation) or annotation
    if not (isinstance(annotation, type) and issubclass(annotation, Settings) and isinstance(value, dict)):
        return value
    return {key: _with_texts(item, text.get(key), _annotation([key], annotation)) for key, item in value.items()}


def _apply(override: str, values: dict[str, Any], settings: type[Settings]) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f'"{override}" is not an override. Write key=value, such as train.learning_rate=1e-3.')
    path = key.split(".")
    change: Any = _parse(text, _annotation(path, settings), key)
    if path[:2] == ["data", "train"] and path[2:]:
        path, change = path[:2], _with_changed_source(values, path[2:], change, key)
    for part in reversed(path):
        change = {part: change}
    _merge(values, anchored(change, settings, Path.cwd()))


def _with_changed_source(values: dict[str, Any], path: list[str], change: Any, key: str) -> list[Any]:
    """`data.train` after an override such as data.train.1.weight=0.3."""
    given = values["data"].get("train") if isinstance(values.get("data"), dict) else None
    entries = list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
    if len(path) < 2 or not path[0].isdecimal() or int(path[0]) >= len(entries):
        raise UserError(
            f"{key}: name a source by its place in data.train, from 0, and then its key, as in "
            f"data.train.0.weight=0.2. The recipe has {len(entries)} source{'s' * (len(entries) != 1)}."
        )
    entry = entries[int(path[0])]
    entries[int(path[0])] = entry = dict(entry) if isinstance(entry, dict) else {"path": entry}
    for part in reversed(path[1:]):
        change = {part: change}
    _merge(entry, change)
    return entries


def _annotation(path: list[str], settings: type[Settings]) -> Any:
    field = fields_of(settings).get(path[0])
    if field is None or len(path) == 1:
        return field and field.annotation
    if (named := named_sections_of(field.annotation)) and len(path) > 2:
        return _annotation(path[2:], named)
    if listed := listed_sections_of(field.annotation):
        return _annotation(path[2:], listed) if path[2:] else None
    section = section_of(field) or optional_section_of(field.annotation)
    if field.annotation == dict[str, str] | None:
        return str
    return _annotation(path[1:], section) if section else (get_args(field.annotation) or [None])[-1]


def _parse(text: str, annotation: Any, key: str) -> Any:
    """Text for a text field stays as typed, so a prompt may hold a colon or a #. Anything else is YAML."""
    is_one_location = listed_sections_of(annotation) and not re.match(r"\[|\{.*:.*\}$", text)
    if annotation in (str, str | None) or (annotation == list[str] and not text.startswith("[")) or is_one_location:
        return None if text in ("null", "") and annotation is not str else text
    try:
        return _with_texts(yaml.load(text, _Loader), yaml.load(text, _TextLoader), annotation)
    except (yaml.YAMLError, ValueError, RecursionError):
        raise UserError(f"{key}: the value is not valid YAML. Write a list as [a,b] and a table as {{a: b}}.") from None


def _merge(values: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, change in changes.items():
        if change and isinstance(change, dict) and isinstance(values.get(key), dict):
            values[key] = dict(values[key])
            _merge(values[key], change)
        else:
            values[key] = change
