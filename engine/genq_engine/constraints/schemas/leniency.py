"""Refuses the parts of a schema that cannot be enforced, or drops them if the schema is `lenient`."""

import re
from collections.abc import Callable

from llguidance import LLMatcher

from genq_engine.constraints.schemas.patterns import without_lookarounds
from genq_engine.constraints.schemas.subschemas import (
    COMBINERS,
    KEYWORDS_BY_TYPE,
    Schema,
    assertions,
    listed_values,
    required_keys,
    subschemas,
    value_of,
)

_CANNOT_BE_ENFORCED = re.compile(
    "cannot be enforced|Unknown format|Unimplemented keys|regex parse error|not supported|only supported"
    "|disjoint|Failed to generate regex|too many digits|Unable to determine|retrieving it failed"
)


def is_lenient(root: Schema) -> bool:
    return value_of(root, "x-guidance", {}).get("lenient") is True


def leniency_hint(reason: str) -> str:
    """What to add to the reason why a schema was refused."""
    hint = '. To leave that unenforced, add "x-guidance": {"lenient": true} to the schema.'
    return hint if _CANNOT_BE_ENFORCED.search(reason) else ""


def refuse_unenforced(root: Schema) -> None:
    """Refuse the keywords that llguidance accepts but does not fully enforce."""
    for part in subschemas(root):
        has_free_keys = part.get("additionalProperties") is not False or part.get("patternProperties")
        if has_free_keys and value_of(part, "minProperties", 0) > len(required_keys(part)) + 1:
            raise ValueError("minProperties cannot be enforced, as the model could write one key twice")
        for value in listed_values(part) or []:
            if isinstance(value, int) and (abs(value) >= 2**63 or float(value) != value):
                raise ValueError(f"the value {value} cannot be enforced, as it would be rounded")


def loosen(root: Schema) -> None:
    """Drop more and more keywords, until llguidance accepts the schema. An unsatisfiable schema stays an error."""
    reason = _refusal(root)
    for remedy, errors_cured in _REMEDIES:
        if reason and re.search(errors_cured, reason):
            for part in subschemas(root):
                remedy(part)
            reason = _refusal(root)


def _refusal(schema: Schema) -> str:
    grammar = LLMatcher.grammar_from_json_schema(schema, overrides={"lenient": True})
    reason = LLMatcher.validate_grammar(grammar)
    return "" if "Unsatisfiable" in reason else reason


def _drop_keywords_refused_alone(schema: Schema) -> None:
    if (pattern := value_of(schema, "pattern", "")) and _refusal({"pattern": pattern}):
        schema["pattern"] = without_lookarounds(pattern)
    kept: Schema = {}
    for keyword in list(schema):
        if keyword in KEYWORDS_BY_TYPE["string"] | KEYWORDS_BY_TYPE["number"] | {"const", "enum"}:
            if _refusal(kept | {keyword: schema[keyword]}):
                del schema[keyword]
            else:
                kept[keyword] = schema[keyword]
    patterns = value_of(schema, "patternProperties", {})
    if patterns and _refusal({"patternProperties": dict.fromkeys(patterns, True)}):
        _drop_patterns_of_keys(schema)


def _drop_patterns_of_keys(schema: Schema) -> None:
    if patterns := value_of(schema, "patternProperties", {}):
        del schema["patternProperties"]
        schema["additionalProperties"] = {"anyOf": [*patterns.values(), schema.get("additionalProperties", False)]}


def _drop_references_to_other_documents(schema: Schema) -> None:
    if not value_of(schema, "$ref", "#").startswith("#"):
        del schema["$ref"]


def _drop_keywords_beside_combiners(schema: Schema) -> None:
    """llguidance cannot intersect a schema with one that it is still reading, as in recursion."""
    combiner = min(COMBINERS.intersection(schema), default=None)
    if combiner and "properties" not in schema:
        for keyword in assertions(schema).keys() - {combiner}:
            del schema[keyword]


def _drop_all_patterns(schema: Schema) -> None:
    _drop_patterns_of_keys(schema)
    schema.pop("pattern", None)


def _drop_intersections(schema: Schema) -> None:
    if "properties" in schema:
        for combiner in COMBINERS:
            schema.pop(combiner, None)
    elif value_of(schema, "allOf", []):
        del schema["allOf"][1:]


# What to drop, mildest first, each with a pattern for the errors that it may cure. llguidance reports only its first
# error, so the remedies for errors that involve several keywords are tried twice.
_REMEDIES: list[tuple[Callable[[Schema], None], str]] = [
    (_drop_references_to_other_documents, "retriev"),
    (_drop_keywords_refused_alone, ""),
    *[
        (_drop_keywords_beside_combiners, "circular|stack level|too large"),
        (_drop_intersections, "circular|stack level|too large"),
        (_drop_all_patterns, "regex"),
    ]
    * 2,
]
