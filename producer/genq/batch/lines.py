"""Reads JSON Lines as people save them."""

import io
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from genq.batch.errors import Unusable
from genq_protocol.limits import MAX_JSON_DEPTH
from genq_protocol.schema import check_depth

_UNDECODED = re.compile("[\udc80-\udcff]")
# Joining files leaves a byte-order mark at the start of a line, and on Windows a Ctrl-Z at the end.
_PADDING = " \t\n\f\N{NO-BREAK SPACE}\N{BYTE ORDER MARK}\x1a"


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    fields: dict[str, Any]  # Empty if the text is no JSON object.
    problem: str | None

    @classmethod
    def parse(cls, number: int, text: str) -> Self:
        fields, problem = _parse(text)
        if _UNDECODED.search(text):
            problem = "it is not valid UTF-8. Save the file as UTF-8"
        return cls(number, text, fields, problem)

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
            for number, padded in enumerate(decoded, 1):
                if text := padded.strip(_PADDING):
                    yield Line.parse(number, text)
    except UnicodeError:
        raise Unusable(f"The input starts as {encoding} text, and goes on as something else.") from None


def _parse(text: str) -> tuple[dict[str, Any], str | None]:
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
        return {}, "it is not a JSON object but an array. Put each row on a line of its own: jq -c '.[]' does that"
    if not isinstance(fields, dict):
        return {}, 'it is not a JSON object. Write one on each line, such as {"prompt": "Hi"}'
    if isinstance(fields.get("custom_id"), float) and not math.isfinite(fields["custom_id"]):
        del fields["custom_id"]  # NaN, which is how a table spells an empty cell.
    return fields, None
