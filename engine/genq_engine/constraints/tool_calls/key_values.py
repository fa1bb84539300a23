"""Writes a tool's schema as a grammar, for calls whose arguments are not JSON: tags, Python or Gemma's notation."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from genq_engine.constraints.lark_writer import LarkWriter, quoted
from genq_engine.constraints.schemas import enforceable
from genq_engine.constraints.schemas.choices import choices
from genq_engine.constraints.schemas.leniency import is_lenient
from genq_engine.constraints.schemas.subschemas import Schema
from genq_engine.constraints.tool_calls.bare_strings import bare_string
from genq_engine.frontend.replies.call_shapes import CallShape, KeyValueSyntax
from genq_engine.frontend.replies.formats import ReplyFormat
from genq_engine.frontend.replies.response_templates import TAG

_MOST_TRACKED_KEYS = 64  # Each takes one bit of a Lark rule's 64-bit parameter.
_WORD = r"/[\w.-]+/"
_NUMBER_KEYWORDS = {"type", "const", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_UNIMPLEMENTED = {
    *("allOf", "oneOf", "not", "if", "dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("uniqueItems", "contains", "unevaluatedItems"),
}


class _Members(NamedTuple):
    """How an object is written. Each text is a part of a rule."""

    opening: str
    separator: str
    closing: str
    empty: str | None  # The whole of an object with no keys.
    key: Callable[[str], str]
    other_key: Callable[[list[str]], str]  # Matches any key that is not in the list.
    value: Callable[[object], str | None]  # All that follows a key. None if no value fits the schema.


class KeyValueRules:
    """The rules for one tool. Keys may come in any order, since some models are taught to sort them."""

    def __init__(self, writer: LarkWriter, reply_format: ReplyFormat, root: Schema) -> None:
        field = reply_format.call_field
        options = field.get("content_args", {})
        self._writer = writer
        self._root = enforceable(root)
        self._is_lenient = is_lenient(root)
        self._is_untyped = reply_format.has_untyped_arguments
        self._is_python = field.get("content") == "python-call-list"
        self._has_bare_keys = bool(options.get("unquoted_keys"))
        self._delimiters: list[str] | None = next(iter(options.get("string_delims", ())), None)
        self._comma, self._colon = ('","', '":"') if self._has_bare_keys else ("/, ?/", "/: ?/")
        self._rules: dict[str, str] = {}  # By their schema's JSON, so that one can refer to itself.

    def after_name(self, shape: CallShape, pairs: KeyValueSyntax, closing: str) -> str:
        """All that follows the tool's name, up to and including `closing`, which takes the place of `shape.after`."""
        end_of_value = ""
        if self._is_untyped and not pairs.after_string:
            end_of_value = _end_of_value([pairs.before_next_key, closing])
        banned = TAG.findall(pairs.after_string + pairs.before_next_key + shape.after)
        literal = self._writer.literal

        def after_key(schema: object) -> str | None:
            alternatives = []
            for choice in self._choices(schema):
                if self._is_untyped and choice["type"] == "string":
                    text = self._delimited(choice, pairs.after_string or end_of_value, banned)
                    alternatives.append(f"{literal(pairs.before_string)} {text}")
                else:
                    other = self._of_one_type(choice, is_python=self._is_python or self._is_untyped)
                    alternatives.append(f"{literal(pairs.before_other)} {other} {literal(end_of_value)}")
            return self._writer.rule(alternatives) if alternatives else None

        empty = pairs.without_arguments
        if empty is not None and closing != shape.after:
            call_end = shape.after.removeprefix(end_of_value)
            empty = empty.removesuffix(call_end) + closing.removeprefix(end_of_value)
        members = _Members(
            opening=literal(shape.before_arguments),
            separator=literal(pairs.before_next_key.removeprefix(end_of_value)),
            closing=literal(closing.removeprefix(end_of_value)),
            empty=None if empty is None else literal(empty),
            key=quoted,
            other_key=self._other_word,
            value=after_key,
        )
        objects = [choice for choice in self._choices(self._root) if choice["type"] == "object"]
        return _any_of([self._object(choice, members) for choice in objects])

    def _choices(self, schema: object) -> list[Schema]:
        found = list(choices(schema, self._root))
        for choice in found:
            unmet = sorted(_UNIMPLEMENTED.intersection(choice))
            if unmet and not self._is_lenient:
                raise ValueError(f"Unimplemented keys: {unmet}")
        return [_with_const_spelt_out(choice) for choice in found]

    def _value(self, schema: object) -> str | None:
        """A value inside an array or an object. None if no value fits the schema."""
        key = json.dumps(schema)
        if key not in self._rules:
            if not (found := self._choices(schema)):
                return None
            self._rules[key] = self._writer.new_name()
            self._writer.define(self._rules[key], [self._of_one_type(choice, self._is_python) for choice in found])
        return self._rules[key]

    def _of_one_type(self, schema: Schema, is_python: bool) -> str:
        """With `is_python`, the reader also takes `True`, `False` and `None`."""
        match schema["type"]:
            case "string":
                return self._string(schema)
            case "number" | "integer":
                return self._writer.schema({key: schema[key] for key in schema if key in _NUMBER_KEYWORDS})
            case "boolean" | "null":
                values = [None] if schema["type"] == "null" else [True, False]
                fitting = [value for value in values if value is schema.get("const", value)]
                spellings = [json.dumps, repr] if is_python else [json.dumps]
                return _any_of([quoted(spell(value)) for value in fitting for spell in spellings])
            case "array":
                return self._array(schema)
            case "object":
                members = _Members('"{"', self._comma, '"}"', '"{" "}"', self._key, self._other_key, self._after_key)
                return self._object(schema, members)
        raise ValueError(f"Invalid type: {schema['type']}")

    def _string(self, schema: Schema) -> str:
        if self._delimiters:
            opener, closer = self._delimiters
            return f"{self._writer.literal(opener)} {self._delimited(schema, closer, [opener, chr(1), chr(2)])}"
        options = {"x-guidance": {"lenient": self._is_lenient}}
        kept = {"type", "const", "minLength", "maxLength", "pattern", "format"}
        as_json = self._writer.schema({key: schema[key] for key in schema if key in kept} | options)
        if not self._is_python or re.search(r"['\\\n\r]", schema.get("const", "")):
            return as_json
        in_single_quotes = self._delimited(schema, "'", ["\\", "\n", "\r"])
        return _any_of([as_json, f'"\'" {in_single_quotes}'])

    def _delimited(self, schema: Schema, closer: str, banned: list[str]) -> str:
        """A terminal takes all the text that it can, so it has to include the closer, or it would run into it."""
        text = bare_string(schema, [closer.strip() or closer, *banned], self._is_untyped, self._is_lenient)
        first, *rest = self._writer.terms(closer)
        if first.startswith('"'):
            return " ".join([self._writer.terminal(f"{text} {first}"), *rest])
        return " ".join([self._writer.terminal(text), first, *rest])

    def _array(self, schema: Schema) -> str:
        first, further = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(further, list):  # As older drafts write a tuple.
            first, further = further, schema.get("additionalItems", True)
        fewest, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        items = [self._value(item) for item in first or [further]][:most]
        repeated = self._value(further)
        # Working back from the end, `rest` is all that may follow the item at `place`.
        rest = '""'
        if repeated and (most is None or most > len(items)):
            bounds = f"{max(fewest - len(items), 0)},{'' if most is None else most - len(items)}"
            rest = f"({self._comma} {repeated}){{{bounds}}}"
        elif fewest > len(items):
            raise ValueError("Unsatisfiable schema: an array needs more items than it may have")
        for place, item in reversed(list(enumerate(items))):
            if item is None and place < fewest:
                raise ValueError("Unsatisfiable schema: an array needs an item that no value fits")
            separator = self._comma if place else ""
            rest = f"({separator} {item} {rest}){'' if place < fewest else '?'}" if item else '""'
        return f'"[" {rest} "]"'

    def _object(self, schema: Schema, syntax: _Members) -> str:
        """A rule's parameter has a bit for each key, which is set once the key has been written."""
        listed = schema.get("properties", {})
        required = list(dict.fromkeys(schema.get("required", [])))
        unlisted = schema.get("additionalProperties", True)
        values = {key: syntax.value(listed.get(key, unlisted)) for key in [*required, *listed]}
        if len(required) > _MOST_TRACKED_KEYS or not all(values[key] for key in required):
            raise ValueError(f"An object can require {_MOST_TRACKED_KEYS} keys at most, and each needs a value")
        members = [self._writer.rule([f"{syntax.key(key)} {value}"]) for key, value in values.items() if value]
        tracked, untracked = members[:_MOST_TRACKED_KEYS], members[_MOST_TRACKED_KEYS:]
        # As in a constrained answer, an object gets only the keys that it lists, unless it says otherwise.
        if (not listed or "additionalProperties" in schema) and (value := syntax.value(unlisted)):
            untracked.append(self._writer.rule([f"{syntax.other_key(list(values))} {value}"]))
        alternatives = [] if required or syntax.empty is None else [syntax.empty]
        if tracked:
            rest = self._writer.new_name()
            ending = f"{syntax.closing} %if is_ones([0:{len(required)}])" if required else syntax.closing
            further = [f"{member} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(tracked)]
            further += [f"{member} {rest}::_" for member in untracked]
            self._writer.define(f"{rest}::_", [ending, *(f"{syntax.separator} {each}" for each in further)])
            firsts = [f"{member} {rest}::{1 << bit:#x}" for bit, member in enumerate(tracked)]
            firsts += [f"{member} {rest}::0x0" for member in untracked]
            alternatives.append(f"{syntax.opening} {_any_of(firsts)}")
        elif untracked:
            member = _any_of(untracked)
            alternatives.append(f"{syntax.opening} {member} ({syntax.separator} {member})* {syntax.closing}")
        return _any_of(alternatives)

    def _after_key(self, schema: object) -> str | None:
        value = self._value(schema)
        return value and f"{self._colon} {value}"

    def _key(self, key: str) -> str:
        is_bare = self._has_bare_keys and re.fullmatch(r"\w+", key)
        return quoted(key) if is_bare else self._string({"type": "string", "const": key})

    def _other_key(self, listed: list[str]) -> str:
        if listed:
            word = self._other_word(listed)
            return word if self._has_bare_keys else f'"\\"" {word} "\\""'
        any_string = self._string({"type": "string"})
        return _any_of([_WORD, any_string]) if self._has_bare_keys else any_string

    def _other_word(self, listed: list[str]) -> str:
        return self._writer.terminal(f"{_WORD} & ~{_any_of(list(map(quoted, listed)))}") if listed else _WORD


def _any_of(alternatives: list[str]) -> str:
    if not alternatives:
        raise ValueError("Unsatisfiable schema: no arguments fit it")
    return f"({' | '.join(alternatives)})"


def _end_of_value(what_may_follow: list[str]) -> str:
    """The tag or the line break that ends a bare value, whether another key follows or the call ends."""
    first = re.match(rf"\s*(?:{TAG.pattern})|\n", what_may_follow[0])
    if not first or not all(text.startswith(first.group()) for text in what_may_follow):
        raise ValueError("this model's calls have no marker at the end of each value")
    return first.group()


def _with_const_spelt_out(schema: Schema) -> Schema:
    """A constant array or object as a schema of its parts."""
    value = schema.get("const")
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    if isinstance(value, dict):
        properties = {key: {"const": item} for key, item in value.items()}
        return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
    return schema
