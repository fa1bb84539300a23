"""Reads the input's JSON Lines, allowing for the encodings and padding that editors add."""

import io
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from genq.batch.errors import Unusable
from genq.sizes.json_size import TooManyValues, leading_fields, measure_json
from genq_protocol.limits import MAX_JSON_DEPTH, MAX_REQUEST_BYTES
from genq_protocol.schema import check_depth

_UNDECODED = re.compile("[\udc80-\udcff]")
# Joining files leaves a byte-order mark at the start of a line, and on Windows a Ctrl-Z at the end.
_PADDING = " \t\n\f\N{NO-BREAK SPACE}\N{BYTE ORDER MARK}\x1a"
_PIECE_CHARACTERS = 2**20
_KEPT_BYTES = 2**16  # This much is kept of a line that is too large, which is enough to find its custom_id.
_ARRAY_ADVICE = "Put each row on a line of its own: jq -c '.[]' does that"


@dataclass(frozen=True)
class Line:
    number: int
    data: bytes  # UTF-8, because a Python string can take four times the memory.
    is_whole: bool  # Otherwise the line was too long, and `data` is only its start.
    fields: dict[str, Any]  # Empty if the line is no JSON object.
    problem: str | None

    @classmethod
    def parse(cls, number: int, data: bytes, is_whole: bool = True) -> Self:
        problem: str | None
        if excess := _excess(data, is_whole):
            advice = f". {_ARRAY_ADVICE}" if data.startswith(b"[") else ""
            fields = leading_fields(data[:_KEPT_BYTES])
            problem = f"it is too large: {excess}{advice}"
        else:
            fields, problem = _parse(data.decode(errors="surrogatepass"))
        if isinstance(fields.get("custom_id"), float) and not math.isfinite(fields["custom_id"]):
            del fields["custom_id"]  # NaN, which is how a table spells an empty cell.
        return cls(number, data, is_whole, fields, problem)

    @property
    def is_openai(self) -> bool:
        return "body" in self.fields or "url" in self.fields

    @property
    def model(self) -> str | None:
        settings = self.fields.get("body") if self.is_openai else self.fields
        model = settings.get("model") if isinstance(settings, dict) else None
        return model if model and isinstance(model, str) else None


def read_lines(file: io.BufferedReader) -> Iterator[Line]:
    """The lines that are not blank, numbered as an editor numbers them."""
    encoding = json.detect_encoding(file.peek(4)[:4])
    try:
        with io.TextIOWrapper(file, encoding, errors="surrogateescape") as decoded:
            raw_lines = iter(partial(_read_line, decoded), None)
            for number, (data, is_whole) in enumerate(raw_lines, 1):
                if data:
                    yield Line.parse(number, data, is_whole)
    except UnicodeError:
        raise Unusable(f"The input starts as {encoding} text, and goes on as something else.") from None


def _read_line(file: io.TextIOWrapper) -> tuple[bytes, bool] | None:
    """The next line without its padding, and whether all of it was kept. None at the end of the file."""
    line = io.BytesIO()
    if not (piece := file.readline(_PIECE_CHARACTERS)):
        return None
    while piece:
        following = "" if piece.endswith("\n") else file.readline(_PIECE_CHARACTERS)
        if not line.tell():
            piece = piece.lstrip(_PADDING)
        if not following:
            piece = piece.rstrip(_PADDING)
        if line.tell() <= MAX_REQUEST_BYTES:
            line.write(piece.encode(errors="surrogatepass"))
        piece = following
    is_whole = line.tell() <= MAX_REQUEST_BYTES
    if not is_whole:
        line.truncate(_KEPT_BYTES)
    return line.getvalue(), is_whole


def _excess(data: bytes, is_whole: bool) -> str | None:
    if not is_whole:
        return f"it has more than {MAX_REQUEST_BYTES:,} bytes"
    try:
        measure_json(data)
    except TooManyValues as error:
        return str(error)
    return None


def _parse(text: str) -> tuple[dict[str, Any], str | None]:
    fields, problem = _parse_object(text)
    if _UNDECODED.search(text):
        problem = "it is not valid UTF-8. Save the file as UTF-8"
    return fields, problem


def _parse_object(text: str) -> tuple[dict[str, Any], str | None]:
    if text in ("[", "{"):
        return {}, "it opens JSON that spans lines. Put each row on one line: jq -c '.[]' does that for an array"
    try:
        fields = json.loads(text)
        check_depth(fields, 2 * MAX_JSON_DEPTH)  # Room for the deepest schema, and the row around it.
    except json.JSONDecodeError as error:
        return {}, f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    except (ValueError, RecursionError):
        return {}, "it is nested too deep, or has too long a number"
    if isinstance(fields, list):
        return {}, f"it is not a JSON object but an array. {_ARRAY_ADVICE}"
    if not isinstance(fields, dict):
        return {}, 'it is not a JSON object. Write one on each line, such as {"prompt": "Hi"}'
    return fields, None
