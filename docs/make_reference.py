"""Writes docs/recipe.md and docs/recipe.schema.json from the recipe classes: `python docs/make_reference.py`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BeforeValidator
from pydantic.json_schema import models_json_schema

from tuneyard.recipes.fields import (
    Settings,
    fields_of,
    listed_sections_of,
    named_sections_of,
    optional_section_of,
    section_of,
)
from tuneyard.recipes.methods import RECIPES

HEAD = """# Recipe reference

Generated from the recipe classes by `docs/make_reference.py`. A method's table lists only what differs from SFT's.

For completion and checks as you type, make this the first line of a recipe, with the path from the recipe to a copy of
[recipe.schema.json](recipe.schema.json). It is read by any editor that uses the YAML language server, such as VS Code
with Red Hat's YAML extension. The schema checks each key alone, and `tuneyard check` how they fit together.

```yaml
# yaml-language-server: $schema=docs/recipe.schema.json
method: sft
```
"""


def rows(settings: type[Settings], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, field in fields_of(settings).items():
        if section := section_of(field):
            yield from rows(section, f"{prefix}{name}.")
        elif prefix or name != "method":
            description = field.description.replace("|", "\\|")
            yield prefix + name, f"| `{prefix}{name}` | {default_of(field)} | {description} |"
            if inner := optional_section_of(field.annotation):
                yield from rows(inner, f"{prefix}{name}.")
            if inner := named_sections_of(field.annotation):
                yield from rows(inner, f"{prefix}{name}.NAME.")
            if inner := listed_sections_of(field.annotation):
                yield from rows(inner, f"{prefix}{name}.N.")


def default_of(field: Any) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "" if value in (None, [], {}) else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def reference() -> str:
    sft = dict(rows(RECIPES["sft"]))
    parts = [HEAD]
    for method in sorted(RECIPES, key=lambda name: (name != "sft", name)):
        own = dict(rows(RECIPES[method]))
        table = [row for key, row in own.items() if method == "sft" or sft.get(key) != row]
        parts.append("\n".join([f"## {method}\n", "| key | default | meaning |", "|---|---|---|", *table, ""]))
        if absent := [f"`{key}`" for key in sft if key not in own]:
            parts.append(f"It has no {', '.join(absent)}.\n")
    return "\n".join(parts)


def schema() -> str:
    """Draft 7, which editors know best."""
    models: list[Any] = [(recipe, "validation") for recipe in RECIPES.values()]
    references, whole = models_json_schema(models, ref_template="#/definitions/{model}")
    sections = {section.__name__: section for recipe in RECIPES.values() for section in sections_in(recipe)}
    definitions = whole["$defs"]
    for name, definition in definitions.items():
        del definition["title"]
        fields = fields_of(sections[name])
        definition["properties"] = {key: as_loaded(key, fields[key], definition["properties"][key]) for key in fields}
    branches = [
        {
            "if": {"properties": {"method": {"const": method}}} | ({} if method == "sft" else {"required": ["method"]}),
            "then": references[recipe, "validation"],
        }
        for method, recipe in RECIPES.items()
    ]
    root = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Tuneyard recipe",
        "type": "object",
        "properties": {"method": {"enum": sorted(RECIPES), "default": "sft", "description": "The training method."}},
        "allOf": branches,
        "definitions": definitions,
    }
    return json.dumps(root, indent=1) + "\n"


def sections_in(settings: type[Settings]) -> Iterator[type[Settings]]:
    yield settings
    for field in fields_of(settings).values():
        inner = (find(field.annotation) for find in (optional_section_of, named_sections_of, listed_sections_of))
        if section := section_of(field) or next(filter(None, inner), None):
            yield from sections_in(section)


def as_loaded(key: str, field: Any, strict: dict[str, Any]) -> dict[str, Any]:
    """pydantic describes a value after the loader has tidied it. This adds the forms that the loader tidies."""
    notes = {name: strict.pop(name) for name in ("description", "default") if name in strict}
    strict.pop("title", None)
    forms = strict.pop("anyOf", [strict])
    if strict.get("type") == "array" and any(isinstance(item, BeforeValidator) for item in field.metadata):
        forms.append(strict["items"])
    if key in ("model", "tokenizer"):
        forms.append({"type": "string"})
    if key == "loss_type":
        forms.append({"type": "array", "items": strict, "minItems": 1, "maxItems": 1})
    if field.default_factory or key == "quantization":
        forms.append({"type": "null"})
    if field.default_factory and not section_of(field):
        notes["default"] = field.default_factory()
    return notes | with_numbers_as_text({"anyOf": forms} if len(forms) > 1 else forms[0])


def with_numbers_as_text(form: Any) -> Any:
    if isinstance(form, list):
        return [with_numbers_as_text(item) for item in form]
    if not isinstance(form, dict):
        return form
    if form.get("type") == "string" and not {"enum", "const"} & set(form):
        return form | {"type": ["string", "number"]}
    return {name: with_numbers_as_text(value) for name, value in form.items()}


if __name__ == "__main__":
    Path(__file__).with_name("recipe.md").write_text(reference(), encoding="utf-8")
    Path(__file__).with_name("recipe.schema.json").write_text(schema(), encoding="utf-8")
