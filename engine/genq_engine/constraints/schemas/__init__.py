"""Prepares a JSON Schema for llguidance."""

import copy

from genq_engine.constraints.schemas.leniency import is_lenient, loosen, refuse_what_would_slip
from genq_engine.constraints.schemas.rewrites import restate
from genq_engine.constraints.schemas.subschemas import Schema, member, required_keys, subschemas

_SPEAK_OF_OTHER_KEYS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties"}


def enforceable(schema: Schema) -> Schema:
    """What fits the result fits `schema`, unless that is `lenient`. Raises `ValueError`."""
    schema = copy.deepcopy(schema)
    restate(schema)
    _forbid_unlisted_keys(schema)
    if is_lenient(schema):
        loosen(schema)
    else:
        refuse_what_would_slip(schema)
    return schema


def _forbid_unlisted_keys(schema: Schema) -> None:
    """JSON Schema allows keys that an object does not list, and a model that may invent keys often never stops."""
    parts = subschemas(schema)
    if any(map(_joins_objects, parts)):
        return
    for part in parts:
        listed = member(part, "properties", {})
        if listed and required_keys(part) <= listed.keys() and _SPEAK_OF_OTHER_KEYS.isdisjoint(part):
            part["additionalProperties"] = False


def _joins_objects(part: Schema) -> bool:
    """Then one object's keys are listed in several places, or narrowing would hide that two choices overlap."""
    has_keys = not {"properties", "required"}.isdisjoint(part)
    extends = has_keys and not {"$ref", "anyOf", "oneOf"}.isdisjoint(part)
    return extends or "allOf" in part or "oneOf" in part
