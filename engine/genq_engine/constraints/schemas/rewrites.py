"""Rewrites a schema in keywords that llguidance enforces. Whatever fits the result fits the original."""

import math
from itertools import chain, combinations, count, product

from genq_engine.constraints.schemas.patterns import with_javascript_dots
from genq_engine.constraints.schemas.redundant_keywords import drop_redundant_keywords
from genq_engine.constraints.schemas.subschemas import (
    COMBINERS,
    Schema,
    allows_anything,
    assertions,
    listed_values,
    possible_types,
    required_keys,
    resolved,
    subschemas,
    value_of,
)

_LARGEST_NUMBER = 2**63 - 1024  # llguidance holds a bound as a float, and then as a 64-bit integer.
_LONGEST_STRING = 2**31 - 1
_MOST_CHOICES = 200  # They are compared in pairs.
_IDENTIFIERS = {"$id", "id", "$anchor", "$defs", "definitions", "$schema"}

_STANDARD_FORMATS = {
    *("date-time", "date", "time", "duration", "uuid", "regex", "json-pointer", "relative-json-pointer"),
    *("email", "idn-email", "hostname", "idn-hostname", "ipv4", "ipv6"),
    *("uri", "uri-reference", "uri-template", "iri", "iri-reference"),
}
_HEX = "[0-9a-fA-F]"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"  # Two digits that four divides.
_REAL_DAY = f"(....-(0[^2]-..|1.-..|02-[01].|02-2[0-8])|(..{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_BASE64 = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
# llguidance knows these formats, but lets any year have a leap day and any minute a leap second.
_CALENDAR_PATTERNS = {"date": f"^{_REAL_DAY}$", "date-time": f"^{_REAL_DAY}...:..:[0-5]", "time": "^..:..:[0-5]"}
_FORMAT_PATTERNS = {
    **_CALENDAR_PATTERNS,
    "base64": _BASE64,
    "byte": _BASE64,
    "uuid": f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    **{f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$" for n in range(1, 9)},
}


def rewrite(root: Schema) -> None:
    parts = subschemas(root)
    for part in parts:
        _rewrite_unevaluated(part)
        drop_redundant_keywords(part)
        _rewrite_text(part)
        _rewrite_bounds(part)
        if allows_anything(part.get("not")):  # This is how zod says "never".
            del part["not"]
            part["enum"] = []
        if "additionalItems" in part:  # llguidance overlooks it unless it is next to `items`.
            part |= {keyword: part.pop(keyword) for keyword in ("items", "additionalItems")}
    may_rename = not any("/oneOf/" in value_of(part, "$ref", "") for part in parts)
    for part in parts:
        _rewrite_property_names(part, root)
        if may_rename:
            _rewrite_one_of(part, root)
        if part is not root and not COMBINERS.isdisjoint(part) and "oneOf" not in part:
            # llguidance cannot recurse through a reference that has an unknown keyword beside it.
            for keyword in part.keys() - assertions(part).keys() - _IDENTIFIERS:
                del part[keyword]


def _rewrite_unevaluated(schema: Schema) -> None:
    """In a schema that is not combined with others, "unevaluated" means "additional"."""
    if not COMBINERS.isdisjoint(schema) or not {"if", "dependentSchemas"}.isdisjoint(schema):
        return
    if "unevaluatedProperties" in schema:
        schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
    if "unevaluatedItems" in schema and "contains" not in schema:
        the_rest = "additionalItems" if isinstance(schema.get("items"), list) else "items"
        schema.setdefault(the_rest, schema.pop("unevaluatedItems"))


def _rewrite_text(schema: Schema) -> None:
    if pattern := value_of(schema, "pattern", ""):
        schema["pattern"] = with_javascript_dots(pattern)
    name = value_of(schema, "format", "")
    if name in _FORMAT_PATTERNS:
        schema.setdefault("pattern", _FORMAT_PATTERNS[name])
    # A format that JSON Schema does not define is only a name for the pattern that comes with it.
    pieces = [schema, *value_of(schema, "allOf", [])]
    if name and name not in _STANDARD_FORMATS and any(isinstance(part, dict) and "pattern" in part for part in pieces):
        del schema["format"]
    elif name == "ipvanyaddress" and "anyOf" not in schema:
        del schema["format"]
        schema["anyOf"] = [{"format": "ipv4"}, {"format": "ipv6"}]


def _rewrite_bounds(schema: Schema) -> None:
    """Move a bound inwards to one that llguidance can hold."""
    for keyword, sign in [("maximum", 1), ("exclusiveMaximum", 1), ("minimum", -1), ("exclusiveMinimum", -1)]:
        bound = schema.get(keyword)
        if isinstance(bound, int | float) and abs(bound) > 2**53 and sign * bound >= -_LARGEST_NUMBER:
            outwards = min(sign * bound, _LARGEST_NUMBER)
            held = float(outwards)
            schema[keyword] = sign * int(held if held <= outwards else math.nextafter(held, -math.inf))
    if value_of(schema, "maxLength", 0) > _LONGEST_STRING:
        schema["maxLength"] = _LONGEST_STRING


def _rewrite_property_names(schema: Schema, root: Schema) -> None:
    """A list of names becomes `properties`, and a pattern or a length `patternProperties`."""
    if not isinstance(schema.get("propertyNames"), dict) or "patternProperties" in schema:
        return
    names = assertions(resolved(schema["propertyNames"], root))
    if "string" not in possible_types(names):
        return
    names.pop("type", None)
    listed = value_of(schema, "properties", {})
    others = schema.get("additionalProperties", True)
    pattern = value_of(names, "pattern", "")  # Where it comes with a format, it spells out that format.
    if not names:
        del schema["propertyNames"]
        return
    if names.keys() in ({"enum"}, {"const"}):
        allowed = [name for name in listed_values(names) or [] if isinstance(name, str)]
        kept = {name: value if name in allowed else False for name, value in listed.items()}
        unlisted = [name for name in allowed if name not in listed]
        schema["properties"] = kept | dict.fromkeys(unlisted, _shared(others, root))
    elif listed:
        return
    elif names.keys() <= {"minLength", "maxLength"}:
        counts = f"{names.get('minLength', 0)},{names.get('maxLength', '')}"
        schema["patternProperties"] = {rf"^[\s\S]{{{counts}}}$": others}
    elif names.keys() <= {"pattern", "format"} and pattern and pattern not in _CALENDAR_PATTERNS.values():
        schema["patternProperties"] = {pattern: others}
    else:
        return
    schema["additionalProperties"] = False
    del schema["propertyNames"]


def _shared(schema: object, root: Schema) -> object:
    """Move the schema to `$defs`, and return a reference. With copies, nested records would grow exponentially."""
    if not isinstance(schema, dict):
        return schema
    definitions = root["$defs"] = value_of(root, "$defs", {})
    names = (f"shared-{number}" for number in count(len(definitions)))
    name = next(name for name in names if name not in definitions)
    definitions[name] = schema
    return {"$ref": f"#/$defs/{name}"}


def _rewrite_one_of(schema: Schema, root: Schema) -> None:
    """Where nothing fits two choices, `oneOf` means `anyOf`. llguidance cannot see that through a reference."""
    choices = [_alternatives(choice, root) for choice in value_of(schema, "oneOf", [])[: _MOST_CHOICES + 1]]
    if not 0 < sum(map(len, choices)) <= _MOST_CHOICES or "anyOf" in schema:
        return
    tag = value_of(value_of(schema, "discriminator", {}), "propertyName", "")
    for choice in chain.from_iterable(choices):
        if tag in value_of(choice, "properties", {}) and tag not in required_keys(choice):
            choice["required"] = [*value_of(choice, "required", []), tag]  # pydantic needs it even if it has a default.
    pairs = chain.from_iterable(product(ours, theirs) for ours, theirs in combinations(choices, 2))
    if all(_are_disjoint(one, other, root) for one, other in pairs):
        # The order of keywords is the order in which their keys are written.
        renamed = {"anyOf" if keyword == "oneOf" else keyword: value for keyword, value in schema.items()}
        renamed.pop("discriminator", None)
        schema.clear()
        schema |= renamed


def _alternatives(schema: object, root: Schema) -> list[Schema]:
    """Looks inside a schema that is only a union. Whatever fits the schema fits one of these."""
    found = []
    pending = [schema]
    for candidate in pending:
        alternative = resolved(candidate, root)
        inner = value_of(alternative, "anyOf", []) or value_of(alternative, "oneOf", [])
        if inner and len(assertions(alternative)) == 1 and len(pending) + len(inner) <= _MOST_CHOICES:
            pending += inner
        else:
            found.append(alternative)
    return found


def _are_disjoint(one: Schema, other: Schema, root: Schema) -> bool:
    if _share_no_value(one, other):
        return True
    ours, theirs = value_of(one, "properties", {}), value_of(other, "properties", {})
    tags = (required_keys(one) | required_keys(other)) & ours.keys() & theirs.keys()
    return possible_types(one) & possible_types(other) == {"object"} and any(
        _share_no_value(resolved(ours[tag], root), resolved(theirs[tag], root)) for tag in tags
    )


def _share_no_value(one: Schema, other: Schema) -> bool:
    ours, theirs = listed_values(one), listed_values(other)
    if ours and theirs and all(isinstance(value, str | int | float | None) for value in ours + theirs):
        return set(ours).isdisjoint(theirs)
    return possible_types(one).isdisjoint(possible_types(other))
