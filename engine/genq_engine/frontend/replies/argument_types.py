"""Tells the reply's parser the type of each argument of a strict tool."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from genq_engine.constraints.schemas import enforceable
from genq_engine.constraints.schemas.choices import choices
from genq_protocol.tools import Tool, is_strict


def typed_for_parser(call_field: dict[str, Any], tools: Sequence[Tool]) -> tuple[dict[str, Any], list[Tool]]:
    """Make the parser cast bare values by a strict tool's schema, and not by how they look.

    The parser does not follow references or unions, so each parameter is given a plain list of its types.
    """
    options = dict(call_field.get("content_args", {}))
    if (options.get("value_parser") or {}).get("args", {}).get("allow_non_json"):
        del options["value_parser"]
    return call_field | {"content_args": options}, [_typed(tool) if is_strict(tool) else tool for tool in tools]


def _typed(tool: Tool) -> Tool:
    types: dict[str, list[str]] = {}
    with suppress(ValueError, TypeError, AttributeError, RecursionError):  # Its grammar reports a bad schema.
        root = enforceable(tool["function"].get("parameters") or {})
        for arguments in choices(root, root):
            for key, schema in arguments.get("properties", {}).items():
                types.setdefault(key, []).extend(choice["type"] for choice in choices(schema, root))
    properties = {key: {"type": names} for key, names in types.items()}
    return tool | {"function": tool["function"] | {"parameters": {"properties": properties}}}
