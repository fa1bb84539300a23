"""Removes keywords that have no effect in their schema. llguidance would refuse many of them even so."""

from collections.abc import Callable

from genq_engine.constraints.schemas.subschemas import (
    KEYWORDS_BY_TYPE,
    Schema,
    allows_anything,
    assertions,
    possible_types,
    required_keys,
    value_of,
)

_FORMATS_OF_ANY_TEXT = ("binary", "password", "path")


def drop_redundant_keywords(schema: Schema) -> None:
    types = possible_types(schema)
    redundant = {keyword for name, keywords in KEYWORDS_BY_TYPE.items() if name not in types for keyword in keywords}
    redundant |= {
        keyword for keyword, is_redundant in _IS_REDUNDANT.items() if keyword in schema and is_redundant(schema)
    }
    for keyword in redundant:
        schema.pop(keyword, None)


def _has_no_effective_branch(schema: Schema) -> bool:
    return "if" not in schema or all(allows_anything(schema.get(branch, True)) for branch in ("then", "else"))


def _negates_nothing(schema: Schema) -> bool:
    negated = schema["not"]
    return negated is False or (isinstance(negated, dict) and not possible_types(negated) & possible_types(schema))


def _always_contains_enough(schema: Schema) -> bool:
    if "contains" not in schema:
        return True
    certain = value_of(schema, "minItems", 0) if allows_anything(schema["contains"]) else 0
    return "maxContains" not in schema and value_of(schema, "minContains", 1) <= certain


def _depends_on_nothing(keyword: str) -> Callable[[Schema], bool]:
    def is_redundant(schema: Schema) -> bool:
        required = required_keys(schema)
        return all(
            set(map(str, needs)) - {key} <= required if isinstance(needs, list) else allows_anything(needs)
            for key, needs in value_of(schema, keyword, {}).items()
        )

    return is_redundant


def _allows_any_name(schema: Schema) -> bool:
    names = schema["propertyNames"]
    if not isinstance(names, dict):
        return names is True
    demands = [demand for demand in assertions(names).items() if demand != ("minLength", 0)]
    return "string" in possible_types(names) and all(keyword == "type" for keyword, _ in demands)


def _has_room_for_all_keys(schema: Schema) -> bool:
    is_closed = schema.get("additionalProperties") is False and not schema.get("patternProperties")
    return is_closed and len(value_of(schema, "properties", {})) <= value_of(schema, "maxProperties", 0)


_IS_REDUNDANT: dict[str, Callable[[Schema], bool]] = {
    "$dynamicAnchor": lambda _: True,
    "$recursiveAnchor": lambda _: True,
    "additionalItems": lambda schema: not isinstance(schema.get("items"), list),
    "format": lambda schema: schema["format"] in _FORMATS_OF_ANY_TEXT,
    "maxProperties": _has_room_for_all_keys,
    "not": _negates_nothing,
    "propertyNames": _allows_any_name,
    "unevaluatedItems": lambda schema: (
        allows_anything(schema["unevaluatedItems"]) or isinstance(schema.get("items"), dict | bool)
    ),
    "unevaluatedProperties": lambda schema: (
        allows_anything(schema["unevaluatedProperties"]) or "additionalProperties" in schema
    ),
    "uniqueItems": lambda schema: schema["uniqueItems"] is False or value_of(schema, "maxItems", 2) < 2,
    **dict.fromkeys(("if", "then", "else"), _has_no_effective_branch),
    **dict.fromkeys(("contains", "minContains", "maxContains"), _always_contains_enough),
    **{keyword: _depends_on_nothing(keyword) for keyword in ("dependencies", "dependentRequired", "dependentSchemas")},
}
