"""JSON Schema lets an object have keys that it does not list, and a model that may invent keys often never stops."""

import copy
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

_CHOICES = {"anyOf", "oneOf"}
_SPEAK_OF_OTHER_KEYS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties"}


def without_unlisted_keys(schema: Schema) -> Schema:
    """Narrow objects to the keys that they list, unless they say otherwise. What fits the result fits `schema`."""
    schema = copy.deepcopy(schema)
    parts = list(_subschemas(schema))
    if not any(map(_joins_objects, parts)):
        for part in parts:
            listed, required = part.get("properties"), part.get("required", [])
            is_sound = isinstance(listed, dict) and isinstance(required, list)  # llguidance reports what is not.
            lists_all = is_sound and listed and set(map(str, required)) <= set(listed)
            if lists_all and _SPEAK_OF_OTHER_KEYS.isdisjoint(part):
                part["additionalProperties"] = False
    return schema


def _joins_objects(part: Schema) -> bool:
    """Then one object's keys are listed in several places, or narrowing would hide that two choices overlap."""
    extends = not part.keys().isdisjoint({"properties", "required"}) and not part.keys().isdisjoint({"$ref", *_CHOICES})
    return extends or "allOf" in part or ("oneOf" in part and "discriminator" not in part)


def _subschemas(schema: object) -> Iterator[Schema]:
    if isinstance(schema, list):
        for item in schema:
            yield from _subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif keyword in ("items", "prefixItems", "additionalProperties", *_CHOICES):
                yield from _subschemas(value)
