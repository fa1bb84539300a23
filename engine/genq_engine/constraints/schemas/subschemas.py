"""Helpers for walking a JSON Schema. They tolerate a malformed one, which llguidance reports later."""

from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}
KEYWORDS_BY_TYPE = {
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "uniqueItems"),
        *("minItems", "maxItems", "contains", "minContains", "maxContains"),
    },
    "object": {
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
        *("minProperties", "maxProperties", "required", "dependencies", "dependentRequired", "dependentSchemas"),
    },
}
_FOR_ANY_TYPE = {"type", "const", "enum", "not", "if", "then", "else", "$dynamicRef", "$recursiveRef"}
_ASSERTIONS = _FOR_ANY_TYPE.union(COMBINERS, *KEYWORDS_BY_TYPE.values())
_HOLD_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_HOLD_DIRECTLY = {
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "additionalProperties", "unevaluatedProperties"),
    *("propertyNames", "allOf", "anyOf", "oneOf"),
}
_JSON_TYPES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


def subschemas(root: Schema) -> list[Schema]:
    """The schemas that describe some part of an answer, each once. The root is the first."""
    found: dict[int, Schema] = {}
    pending: list[object] = [root]
    for schema in pending:
        if isinstance(schema, list):
            pending += schema
        elif isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending += [value for keyword, value in schema.items() if keyword in _HOLD_DIRECTLY]
            pending += [part for keyword in _HOLD_BY_NAME for part in value_of(schema, keyword, {}).values()]
            pending.append(_target(schema, root))
    return list(found.values())


def value_of(schema: Schema, keyword: str, default: Any) -> Any:
    """The keyword's value, or `default` if the value is missing or of another type than `default`."""
    value = schema.get(keyword)
    return value if isinstance(value, type(default)) else default


def assertions(schema: Schema) -> Schema:
    """Leaves out titles, descriptions and all else that says nothing about which answers fit."""
    return {keyword: value for keyword, value in schema.items() if keyword in _ASSERTIONS}


def allows_anything(schema: object) -> bool:
    return schema is True or (isinstance(schema, dict) and not assertions(schema))


def resolved(schema: object, root: Schema) -> Schema:
    """Follow `$ref` for as long as the schema has no other assertion. Returns {} for a schema that is not a dict."""
    seen = set()
    while isinstance(schema, dict) and assertions(schema).keys() == {"$ref"} and id(schema) not in seen:
        seen.add(id(schema))
        if not isinstance(target := _target(schema, root), dict):
            break
        schema = target
    return schema if isinstance(schema, dict) else {}


def listed_values(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else value_of(schema, "enum", []) or None


def possible_types(schema: Schema) -> set[str]:
    """Integers count as numbers."""
    if values := listed_values(schema):
        return {_JSON_TYPES.get(type(value), "number") for value in values}
    named = schema.get("type", [*_JSON_TYPES.values(), "number"])
    return {"number" if name == "integer" else str(name) for name in (named if isinstance(named, list) else [named])}


def required_keys(schema: Schema) -> set[str]:
    return set(map(str, value_of(schema, "required", [])))


def _target(schema: Schema, root: Schema) -> object:
    """What a `$ref` that is a JSON Pointer leads to."""
    start, *steps = unquote(value_of(schema, "$ref", "")).split("/")
    target: Any = root if start == "#" else None
    try:
        for step in steps:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target
