"""Other ways to write a chat's tools, for templates that count on fields that OpenAI's format leaves optional."""

import json
from collections.abc import Callable
from typing import Any

from genq_engine.frontend.chat.template import Chat

_Schema = dict[str, Any]


def complete_functions(chat: Chat) -> Chat:
    """Every tool gets a description, and parameters with properties."""

    def completed(function: _Schema) -> _Schema:
        parameters = _with_defaults(function.get("parameters") or {}, type="object", properties={}, required=[])
        return _with_defaults(function, description="") | {"parameters": parameters}

    return _with_each_function(chat, completed)


def complete_parameters(chat: Chat) -> Chat:
    """Every parameter gets a description and one type."""

    def completed(schema: _Schema) -> _Schema:
        schema = _with_defaults(schema, description="") | {"type": _one_type(schema)}
        return _with_defaults(schema, items={}) if schema["type"] == "array" else schema

    return _with_each_parameter(chat, completed)


def spell_out_defaults(chat: Chat) -> Chat:
    """gpt-oss's template assumes that the default of an enum or a oneOf is a string."""

    def spelt_out(schema: _Schema) -> _Schema:
        if schema.keys().isdisjoint({"enum", "oneOf"}) or isinstance(schema.get("default", ""), str):
            return schema
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}

    return _with_each_parameter(chat, spelt_out)


def _with_defaults(fields: _Schema, **defaults: Any) -> _Schema:
    return fields | {name: value for name, value in defaults.items() if fields.get(name) is None}


def _one_type(schema: _Schema) -> str:
    """The first type named, other than null. Failing that, "object" for a `$ref` or properties, else "string"."""
    alternatives = schema.get("anyOf") or schema.get("oneOf")
    options = [schema, *alternatives] if isinstance(alternatives, list) else [schema]
    for option in options:
        named = option.get("type") if isinstance(option, dict) else None
        for name in named if isinstance(named, list) else [named]:
            if isinstance(name, str) and name != "null":
                return name
    return "object" if schema.keys() & {"$ref", "properties"} else "string"


def _with_each_function(chat: Chat, change: Callable[[_Schema], _Schema]) -> Chat:
    return chat._replace(tools=[tool | {"function": change(tool["function"])} for tool in chat.tools])


def _with_each_parameter(chat: Chat, change: Callable[[_Schema], _Schema]) -> Chat:
    """`change` is applied at every depth of properties and items."""

    def changed(schema: object) -> _Schema:
        return inside(change(schema if isinstance(schema, dict) else {}))  # `true` is a schema too.

    def inside(schema: _Schema) -> _Schema:
        if isinstance(properties := schema.get("properties"), dict):
            schema = schema | {"properties": {name: changed(each) for name, each in properties.items()}}
        return schema | {"items": changed(schema["items"])} if "items" in schema else schema

    def in_function(function: _Schema) -> _Schema:
        return function | {"parameters": inside(function["parameters"])} if function.get("parameters") else function

    return _with_each_function(chat, in_function)
