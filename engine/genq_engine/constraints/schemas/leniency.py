"""What happens to the parts of a schema that cannot be enforced: an error or, if it is `lenient`, nothing."""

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
    member,
    required_keys,
    subschemas,
)

_CANNOT_BE_ENFORCED = re.compile(
    "cannot be enforced|Unknown format|Unimplemented keys|regex parse error|not supported|only supported"
    "|disjoint|Failed to generate regex|too many digits|Unable to determine|retrieving it failed"
)


def is_lenient(root: Schema) -> bool:
    return member(root, "x-guidance", {}).get("lenient") is True


def leniency_hint(reason: str) -> str:
    """What to add to the reason why a schema was refused."""
    hint = '. To leave that unenforced, add "x-guidance": {"lenient": true} to the schema.'
    return hint if _CANNOT_BE_ENFORCED.search(reason) else ""


def refuse_what_would_slip(root: Schema) -> None:
    """llguidance accepts these, and can then write an answer that does not fit."""
    for part in subschemas(root):
        has_free_keys = part.get("additionalProperties") is not False or part.get("patternProperties")
        if has_free_keys and member(part, "minProperties", 0) > len(required_keys(part)) + 1:
            raise ValueError("minProperties cannot be enforced, as the model could write one key twice")
        for value in listed_values(part) or []:
            if isinstance(value, int) and (abs(value) >= 2**63 or float(value) != value):
                raise ValueError(f"the value {value} cannot be enforced, as it would be rounded")


def loosen(root: Schema) -> None:
    """Give up more and more, until llguidance accepts the schema. One that nothing fits stays an error."""
    reason = _refusal(root)
    for give_up, helps_with in _GIVE_UP:
        if reason and re.search(helps_with, reason):
            for part in subschemas(root):
                give_up(part)
            reason = _refusal(root)


def _refusal(schema: Schema) -> str:
    grammar = LLMatcher.grammar_from_json_schema(schema, overrides={"lenient": True})
    reason = LLMatcher.validate_grammar(grammar)
    return "" if "Unsatisfiable" in reason else reason


def _keywords_refused_alone(schema: Schema) -> None:
    if (pattern := member(schema, "pattern", "")) and _refusal({"pattern": pattern}):
        schema["pattern"] = without_lookarounds(pattern)
    kept: Schema = {}
    for keyword in list(schema):
        if keyword in KEYWORDS_BY_TYPE["string"] | KEYWORDS_BY_TYPE["number"] | {"const", "enum"}:
            if _refusal(kept | {keyword: schema[keyword]}):
                del schema[keyword]
            else:
                kept[keyword] = schema[keyword]
    patterns = member(schema, "patternProperties", {})
    if patterns and _refusal({"patternProperties": dict.fromkeys(patterns, True)}):
        _patterns_of_keys(schema)


def _patterns_of_keys(schema: Schema) -> None:
    if patterns := member(schema, "patternProperties", {}):
        del schema["patternProperties"]
        schema["additionalProperties"] = {"anyOf": [*patterns.values(), schema.get("additionalProperties", False)]}


def _references_to_other_documents(schema: Schema) -> None:
    if not member(schema, "$ref", "#").startswith("#"):
        del schema["$ref"]


def _keywords_beside_combiners(schema: Schema) -> None:
    """llguidance cannot intersect a schema with one that it is still reading, as in recursion."""
    combiner = min(COMBINERS.intersection(schema), default=None)
    if combiner and "properties" not in schema:
        for keyword in assertions(schema).keys() - {combiner}:
            del schema[keyword]


def _all_patterns(schema: Schema) -> None:
    _patterns_of_keys(schema)
    schema.pop("pattern", None)


def _intersections(schema: Schema) -> None:
    if "properties" in schema:
        for combiner in COMBINERS:
            schema.pop(combiner, None)
    elif member(schema, "allOf", []):
        del schema["allOf"][1:]


# What to give up, mildest first, and the words in a refusal that it may help with. llguidance reports only the first
# fault that it meets, so the steps for faults that lie between keywords come round twice.
_GIVE_UP: list[tuple[Callable[[Schema], None], str]] = [
    (_references_to_other_documents, "retriev"),
    (_keywords_refused_alone, ""),
    *[
        (_keywords_beside_combiners, "circular|stack level|too large"),
        (_intersections, "circular|stack level|too large"),
        (_all_patterns, "regex"),
    ]
    * 2,
]
