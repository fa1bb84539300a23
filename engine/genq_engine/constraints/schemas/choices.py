"""Splits a schema into alternatives of one type each, following its references and unions."""

from collections.abc import Iterator

from genq_engine.constraints.schemas.subschemas import Schema, assertions, resolved

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_EVERY_TYPE = ["string", "number", "boolean", "null", "array", "object"]


def choices(schema: object, root: Schema) -> Iterator[Schema]:
    """Schemas that together mean the same, each with one `type` and at most one `const`. Raises `ValueError`."""
    if isinstance(schema, bool):
        yield from choices({}, root) if schema else ()
        return
    if not isinstance(schema, dict):
        raise ValueError("a schema is an object or a boolean")
    rest = assertions(schema)
    if "$ref" in rest:
        alternatives = [_referred_to(rest.pop("$ref"), root)]
    elif "anyOf" in rest:
        alternatives = rest.pop("anyOf")
    elif len(rest.get("allOf", ())) == 1:
        alternatives = rest.pop("allOf")
    else:
        yield from _of_one_type(rest)
        return
    for alternative in alternatives:
        yield from choices(_joined(alternative, rest), root)


def _of_one_type(schema: Schema) -> Iterator[Schema]:
    declared = schema.get("type", _EVERY_TYPE)
    types = [declared] if isinstance(declared, str) else declared
    if "const" not in schema and "enum" not in schema:
        yield from (schema | {"type": name} for name in types)
        return
    rest = {key: value for key, value in schema.items() if key != "enum"}
    for value in [schema["const"]] if "const" in schema else schema["enum"]:
        name = _TYPES.get(type(value), "null")
        if name in types or (name == "integer" and "number" in types):
            yield rest | {"type": name, "const": value}


def _joined(schema: object, siblings: Schema) -> object:
    if not isinstance(schema, dict):
        return siblings if schema is True else schema
    for key in schema.keys() & siblings.keys():
        if schema[key] != siblings[key]:
            raise ValueError(f"{key} is given both beside a reference or a choice and inside it")
    return siblings | schema


def _referred_to(reference: str, root: Schema) -> Schema:
    target = resolved({"$ref": reference}, root)
    if target.get("$ref") == reference:
        raise ValueError(f"$ref {reference!r} does not point to a schema")
    return target
