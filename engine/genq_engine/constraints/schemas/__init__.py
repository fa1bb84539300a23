"""Prepares a JSON Schema for llguidance."""

import copy

from genq_engine.constraints.schemas.leniency import is_lenient, loosen, refuse_unenforced
from genq_engine.constraints.schemas.rewrites import rewrite
from genq_engine.constraints.schemas.subschemas import Schema, required_keys, subschemas, value_of

_KEYWORDS_FOR_UNLISTED_KEYS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties"}


def enforceable(schema: Schema) -> Schema:
    """Returns a copy for llguidance. Its answers all fit `schema`, unless that is `lenient`. Raises `ValueError`."""
    schema = copy.deepcopy(schema)
    rewrite(schema)
    _forbid_unlisted_keys(schema)
    if is_lenient(schema):
        loosen(schema)
    else:
        refuse_unenforced(schema)
    return schema


def _forbid_unlisted_keys(schema: Schema) -> None:
    """JSON Schema allows keys that an object does not list, and a model that may invent keys often never stops."""
    parts = subschemas(schema)
    if any(map(_joins_objects, parts)):
        return
    for part in parts:
        listed = value_of(part, "properties", {})
        if listed and required_keys(part) <= listed.keys() and _KEYWORDS_FOR_UNLISTED_KEYS.isdisjoint(part):
            part["additionalProperties"] = False


def _joins_objects(part: Schema) -> bool:
    """Forbidding keys is unsafe if one object's keys are listed in several places, or two choices may overlap."""
    has_keys = not {"properties", "required"}.isdisjoint(part)
    extends = has_keys and not {"$ref", "anyOf", "oneOf"}.isdisjoint(part)
    return extends or "allOf" in part or "oneOf" in part
