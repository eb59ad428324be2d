"""Writes docs/recipe.md from the recipe classes: `python docs/make_reference.py`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tuneyard.recipes.fields import Settings, fields_of, section_of
from tuneyard.recipes.loading import RECIPES

HEAD = """# Recipe reference

Generated from the recipe classes by `docs/make_reference.py`. A method's table lists only what differs from SFT's.
"""


def rows(settings: type[Settings], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, field in fields_of(settings).items():
        if section := section_of(field):
            yield from rows(section, f"{prefix}{name}.")
        elif prefix or name != "method":
            description = field.description.replace("|", "\\|")
            yield prefix + name, f"| `{prefix}{name}` | {default_of(field)} | {description} |"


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


if __name__ == "__main__":
    Path(__file__).with_name("recipe.md").write_text(reference(), encoding="utf-8")
