"""The schema from which the Prefect UI draws a deployment's run form."""

from typing import Any

from prefect import Flow

from ..recipes import Recipe

Schema = dict[str, Any]


def form_schema(flow: Flow[..., Any], recipe: Recipe) -> Schema:
    """The flow's parameters, where `recipe` has its method's fields, and their values as defaults."""
    typed = type(recipe).model_json_schema()
    typed = _inlined(typed, typed.pop("$defs"))
    fields = {name: _field(name, schema, {}) for name, schema in flow.parameters.properties.items() if name != "recipe"}
    # An empty list says the same as None, and is one click nearer to an override.
    lists = {"type": "array", "items": {"type": "string"}, "default": []}
    fields["overrides"] = {key: value for key, value in fields["overrides"].items() if key != "anyOf"} | lists
    about = {"description": flow.parameters.properties["recipe"].get("description", "")}
    fields["recipe"] = _section("recipe", typed | about, recipe.model_dump(mode="json"))
    del fields["recipe"]["properties"]["method"]
    # The short parameters go first: below the recipe's hundred fields nobody would find them.
    return {"title": "Parameters", "type": "object", "properties": _in_order(fields)}


def release_form_schema(flow: Flow[..., Any], folder: str) -> Schema:
    """That of the promote or rollback flow."""
    fields = {name: _field(name, schema, {}) for name, schema in flow.parameters.properties.items()}
    fields["folder"]["default"] = folder
    return flow.parameters.model_dump_for_openapi() | {"properties": _in_order(fields)}


def form_defaults(schema: Schema) -> dict[str, Any]:
    """What an untouched form sends."""
    fields = schema.get("properties", {})
    sections = {name: form_defaults(field) for name, field in fields.items() if "properties" in field}
    return sections | {name: field["default"] for name, field in fields.items() if "default" in field}


def _inlined(part: Any, definitions: Schema) -> Any:
    """With each reference replaced by what it names."""
    if isinstance(part, list):
        return [_inlined(item, definitions) for item in part]
    if not isinstance(part, dict):
        return part
    named = definitions[part["$ref"].rpartition("/")[2]] if "$ref" in part else {}
    return {key: _inlined(value, definitions) for key, value in (named | part).items() if key != "$ref"}


def _section(name: str, schema: Schema, values: dict[str, Any]) -> Schema:
    fields = {}
    for key, field in schema["properties"].items():
        if "properties" in field:
            fields[key] = _section(key, field, values[key])
        else:
            fields[key] = _field(key, field, {"default": values[key]})
    return {"title": name, "description": schema["description"], "type": "object", "properties": _in_order(fields)}


def _field(name: str, schema: Schema, default: Schema) -> Schema:
    field = {**schema, **default, "title": name}
    branches = field.get("anyOf", [])
    if "oneOf" in field.get("items", {}):
        field["items"] = _entry(field["items"]["oneOf"], field["default"])
    elif branches and all(branch.get("type") == "boolean" or "const" in branch for branch in branches):
        # As tabs, the switch would show "off" and send nothing until it is touched.
        del field["anyOf"]
        field["enum"] = [*(branch["const"] for branch in branches if "const" in branch), True, False]
    elif branches:
        field["anyOf"] = [branch | {"title": branch["const"]} if "const" in branch else branch for branch in branches]
    return field


def _entry(branches: list[Schema], entries: list[Any]) -> Schema:
    """An entry of `data.train`, of the one kind that the recipe's are: the form cannot choose within a union."""
    location, table = branches
    if isinstance(entries[0], str):
        return location
    # A key that is left empty must stay out, since null means another thing.
    fields = {
        key: field.get("anyOf", [field])[0] | {"title": key, "description": field["description"]}
        for key, field in table["properties"].items()
    }
    return {"type": "object", "properties": _in_order(fields), "required": table["required"]}


def _in_order(fields: dict[str, Schema]) -> dict[str, Schema]:
    """PostgreSQL does not keep the order of an object's keys."""
    return {name: field | {"position": position} for position, (name, field) in enumerate(fields.items())}
