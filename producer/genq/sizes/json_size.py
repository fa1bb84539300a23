"""Counts what is in a JSON text without parsing it. Parsed, a text such as `[{},{},...]` takes 25 times its size."""

from typing import Any, NamedTuple

from pydantic_core import from_json

from genq_protocol.limits import MAX_JSON_ITEMS, MAX_JSON_VALUES

_SLICE_BYTES = 2**16


class JsonSize(NamedTuple):
    values: int  # Of every type.
    items: int  # Strings, keys, objects and arrays.

    @property
    def memory(self) -> int:
        """About how many bytes Python's objects for them take, without the strings' characters."""
        return 40 * self.values + 100 * self.items


class TooManyValues(ValueError):
    """A JSON text is past a limit. Its first `fitting_bytes` are within the limits."""

    def __init__(self, limit: str, fitting_bytes: int) -> None:
        super().__init__(f"it has more than {limit}")
        self.fitting_bytes = fitting_bytes


def measure_json(data: bytes) -> JsonSize:
    """Raises `TooManyValues` as soon as a limit is passed. The text need not be valid."""
    values = 1
    containers = quotes = 0
    open_escape = b""
    for start in range(0, len(data), _SLICE_BYTES):
        text = open_escape + data[start : start + _SLICE_BYTES]
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if text.endswith(b"\\") else b""
        # Every quote that is left opens or closes a string, so every other piece is outside the strings.
        pieces = text.split(b'"')
        outside = b"".join(pieces[quotes % 2 :: 2])
        quotes += len(pieces) - 1
        containers += outside.count(b"{") + outside.count(b"[")
        values += outside.count(b",")
        if containers + quotes // 2 > MAX_JSON_ITEMS:
            raise TooManyValues(f"{MAX_JSON_ITEMS:,} JSON strings, objects and arrays", start)
        if values > MAX_JSON_VALUES:
            raise TooManyValues(f"{MAX_JSON_VALUES:,} JSON values", start)
    return JsonSize(values, containers + quotes // 2)


def leading_fields(start: bytes) -> dict[str, Any]:
    """The fields in the start of a JSON object. The last may be cut short, so its value is None."""
    try:
        fields = from_json(start, allow_partial="trailing-strings")
    except ValueError:
        return {}
    if not fields or not isinstance(fields, dict):
        return {}
    return fields | {next(reversed(fields)): None}
