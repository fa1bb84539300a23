"""A schema is enforced or refused, never ignored in part, unless it is lenient."""

import datetime
import json
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, BaseModel, Field, IPvAnyAddress, SecretStr, TypeAdapter, ValidationError

from genq_engine.constraints.grammars import answer_grammar
from genq_engine.constraints.schemas.leniency import leniency_hint
from genq_protocol import Sampling
from tests.support.grammars import accepts, start

TEXT, NUMBER, LIST, OBJECT = ({"type": name} for name in ("string", "number", "array", "object"))
RECORD = OBJECT | {"additionalProperties": NUMBER}
LENIENT = {"x-guidance": {"lenient": True}}


def written(schema, values):
    grammar = answer_grammar(Sampling(json_schema=schema))
    return [value for value in values if accepts(grammar, json.dumps(value, ensure_ascii=False))]


def tagged(tag):
    return OBJECT | {"properties": {"tag": {"const": tag}}, "required": ["tag"]}


@pytest.mark.parametrize(
    "idle",
    [
        {"propertyNames": TEXT},
        {"propertyNames": True},
        {"propertyNames": {"title": "Key", "minLength": 0}},
        {"propertyNames": {"$ref": "#/$defs/key"}, "$defs": {"key": TEXT}},
        {"uniqueItems": True, "contains": NUMBER, "format": "anything"},
        {"not": False},
        {"not": {"type": "null"}},
        {"if": {"required": ["a"]}},
        {"then": False, "else": False},
        {"dependentRequired": {"a": []}, "dependentSchemas": {"a": {}}, "dependencies": {}},
        {"dependentRequired": {"b": ["a"]}, "required": ["a"]},
        {"unevaluatedProperties": False},
        {"$dynamicAnchor": "node", "deprecated": True},
    ],
    ids=str,
)
def test_a_keyword_that_rules_out_no_object_is_accepted(idle):
    assert written(RECORD | idle, [{"a": 1, "b": 2}, {"a": "x"}]) == [{"a": 1, "b": 2}]


@pytest.mark.parametrize(
    "idle",
    [
        {"uniqueItems": False},
        {"uniqueItems": True, "maxItems": 1},
        {"contains": TEXT, "minContains": 0},
        {"contains": {}, "minItems": 1},
        {"minContains": 2, "maxContains": 3},
        {"unevaluatedItems": False},
    ],
    ids=str,
)
def test_a_keyword_that_rules_out_no_array_is_accepted(idle):
    assert written(LIST | {"items": NUMBER} | idle, [[1], ["x"]]) == [[1]]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (RECORD | {"propertyNames": TEXT | {"enum": ["a", "b"]}}, [{}, {"a": 1, "b": 1}], [{"c": 1}, {"a": ""}]),
        (RECORD | {"propertyNames": TEXT | {"pattern": r"^k\d$"}}, [{"k1": 1, "k2": 1}], [{"k": 1}, {"k1": ""}]),
        (RECORD | {"propertyNames": {"minLength": 2}}, [{"ab": 1}], [{"é": 1}]),
        (TEXT | {"format": "starts_with", "pattern": r"^a\..*"}, ["a.b"], ["ab"]),
        (TEXT | {"format": "ends_with", "allOf": [{"pattern": "^a.*"}, {"pattern": ".*b$"}]}, ["axb"], ["a", "b"]),
        (TEXT | {"pattern": "^[.].$"}, [".a"], ["aa", ".\r"]),
        (TEXT | {"pattern": "^[[:digit:].]+$"}, ["1.2"], ["1a2"]),
        (TEXT | {"pattern": "^[].]+$"}, ["]."], ["]a"]),
        (TEXT | {"maxLength": 2**53}, ["a"], [1]),
        ({"anyOf": [{"not": {}}, TEXT]}, ["a"], [1]),
        (OBJECT | {"properties": {"a": {"not": {}}}}, [{}], [{"a": 1}]),
        (OBJECT | {"properties": {"a": NUMBER}, "unevaluatedProperties": TEXT}, [{"a": 1, "b": ""}], [{"b": 1}]),
        (LIST | {"prefixItems": [TEXT], "unevaluatedItems": False}, [["a"]], [["a", 1]]),
        (LIST | {"prefixItems": [TEXT], "additionalItems": False}, [["a"]], [[1]]),
        (LIST | {"items": [TEXT], "allOf": [{}], "additionalItems": False}, [["a"]], [["a", 1]]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [-5, 2**62], [2**63]),
        ({"type": "integer", "maximum": 2**60 + 255}, [2**60], [2**60 + 256]),
        (NUMBER | {"minimum": 0, "maximum": 1.7976931348623157e308}, [5.5], [-1]),
        (OBJECT | {"properties": {"a": {"$ref": "#", "nullable": True}}}, [{"a": {"a": {}}}], [{"a": 1}]),
        (
            {"oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "$defs": {"a": tagged("a"), "b": tagged("b")}},
            [{"tag": "a"}, {"tag": "b"}],
            [{"tag": "c"}],
        ),
    ],
    ids=lambda value: str(value)[:70] if isinstance(value, dict) else "",
)
def test_what_schema_libraries_write_is_enforced(schema, good, bad):
    assert written(schema, good + bad) == good


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(BaseModel):
    kind: Literal["branch"] = "branch"
    parts: list[Annotated["Branch | Leaf", Field(discriminator="kind")]]


ID = "123e4567-e89b-42d3-a456-426614174000"
DAYS = [f"{year}-{day}" for year in (1900, 2000, 2023, 2024) for day in ("01-31", "02-28", "02-29", "04-31", "12-29")]


@pytest.mark.parametrize(
    ("annotation", "values"),
    [
        (datetime.date, DAYS),
        (datetime.datetime, [f"{day}T10:20:{second}Z" for day in DAYS for second in (59, 60)]),
        (UUID4, [ID, ID.replace("-4", "-1")]),
        (dict[UUID4, int], [{ID: 1}, {"a": 1}]),
        (dict[Literal["a", "b"], list[int]], [{"b": [1]}, {"c": [1]}, {"a": 1}]),
        (dict[Annotated[str, Field(max_length=2)], int], [{"ab": 1}, {"abc": 1}]),
        (IPvAnyAddress, ["192.0.2.1", "2001:db8::1", "a"]),
        (tuple[Path, SecretStr, bytes], [["a", "b", "c"], ["a", "b"]]),
        (
            Branch,
            [{"kind": "branch", "parts": [part]} for part in ({"kind": "branch", "parts": []}, {"kind": "leaf"}, {})],
        ),
    ],
    ids=lambda value: "" if isinstance(value, list) else str(value)[:40],
)
def test_the_model_can_write_just_what_pydantic_accepts(annotation, values):
    adapter = TypeAdapter(annotation)

    def is_valid(value):
        try:
            adapter.validate_json(json.dumps(value))
        except ValidationError:
            return False
        return True

    assert written(adapter.json_schema(), values) == list(filter(is_valid, values))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TEXT | {"pattern": r"^(?!\.)(?!.*(\.\.))[a-z.]+@[a-z]+$"}, "a.b@c", "a.b"),
        (TEXT | {"pattern": r"^\b[(?=a]+(?<!\()$"}, "(?=a", "b"),
        (TEXT | {"pattern": r"^(a)\1$", "maxLength": 2}, "aa", "aaa"),
        (TEXT | {"format": "jwt"}, "a", 1),
        (NUMBER | {"multipleOf": 1e-12, "minimum": 0}, 1, -1),
        (LIST | {"items": NUMBER, "uniqueItems": True}, [1, 2], [""]),
        (LIST | {"contains": TEXT}, [""], 1),
        (RECORD | {"propertyNames": {"not": {"const": "b"}}}, {"a": 1}, {"a": ""}),
        (RECORD | {"dependentRequired": {"b": ["a"]}}, {"a": 1}, {"a": ""}),
        (RECORD | {"if": {"required": ["b"]}, "then": False}, {"a": 1}, {"a": ""}),
        (RECORD | {"minProperties": 2}, {"a": 1, "b": 1}, {"a": 1}),
        (
            OBJECT | {"patternProperties": {"^a": NUMBER, "b$": NUMBER}, "additionalProperties": False},
            {"a": 1},
            {"a": ""},
        ),
        (OBJECT | {"patternProperties": {"^(?!b)": NUMBER}, "additionalProperties": False}, {"a": 1}, {"a": ""}),
        (OBJECT | {"properties": {"a": OBJECT | {"$ref": "#"}}}, {"a": {}}, {"a": 1}),
        (OBJECT | {"properties": {"a": NUMBER | {"$ref": "other.json"}}}, {"a": 1}, {"a": ""}),
        ({"oneOf": [NUMBER, {"type": "integer"}]}, 1.5, ""),
        ({"enum": [1, 2**53 + 1]}, 1, 2),
    ],
    ids=lambda value: str(value)[:70] if isinstance(value, dict) else "",
)
def test_what_cannot_be_enforced_is_refused_and_leniency_keeps_the_rest(schema, good, bad):
    with pytest.raises((ValueError, AssertionError)) as refusal:
        start(answer_grammar(Sampling(json_schema=schema)))
    assert "lenient" in leniency_hint(str(refusal.value))
    assert written(schema | LENIENT, [good, bad]) == [good]


def test_leniency_does_not_hide_that_nothing_fits():
    with pytest.raises(AssertionError, match="Unsatisfiable"):
        written(NUMBER | {"minimum": 2, "maximum": 1} | LENIENT, [1])
