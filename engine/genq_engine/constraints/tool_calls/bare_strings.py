"""Writes a string's schema as a pattern for its bare text, for calls that do not quote strings as JSON does."""

import re
from collections.abc import Iterable

from llguidance import regex_to_lark

from genq_engine.constraints.lark_writer import quoted
from genq_engine.constraints.schemas.subschemas import Schema

_ANY = "/(?s:.*)/"
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]")

_MONTH_AND_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_MULTIPLE_OF_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"([1-9]\d{{3}}-({_MONTH_AND_DAY})|([1-9]\d{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"
_TIME_SPAN = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = "[0-9A-Fa-f]{1,4}"


def _groups(fewest: int, most: int) -> str:
    """A pattern for a run of groups in an IPv6 address."""
    joined = f"({_GROUP}(:{_GROUP}){{{max(fewest - 1, 0)},{most - 1}}})" if most else "()"
    return joined if fewest else joined + "?"


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_TIME_SPAN})?|{_TIME_SPAN}|\d+W)",
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))]),
    "uuid": "-".join(f"[0-9A-Fa-f]{{{length}}}" for length in (8, 4, 4, 4, 12)),
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*",
}


def bare_string(schema: Schema, banned: Iterable[str], is_trimmed: bool, is_lenient: bool) -> str:
    """A Lark terminal for a string with none of `banned` in it. `is_trimmed` says that the parser strips spaces."""
    demands = [_ANY, f"~({_ANY} ({' | '.join(map(quoted, banned))}) {_ANY})"]
    if "const" in schema:
        demands.append(quoted(schema["const"]))
    if "minLength" in schema or "maxLength" in schema:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        demands.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/")
    if "pattern" in schema:
        demands.append(_search(schema["pattern"]))
    if schema.get("format") in _FORMATS:
        demands.append(_regex(_FORMATS[schema["format"]]))
    elif "format" in schema and not is_lenient:
        raise ValueError(f"Unknown format: {schema['format']}")
    if is_trimmed and ("minLength" in schema or "pattern" in schema):
        demands.append(r"~/(?s:[\s\x1c-\x1f].*|.*[\s\x1c-\x1f])/")
    return f"({' & '.join(demands)})"


def _search(pattern: str) -> str:
    """A schema's pattern may match any part of the string, unless it is anchored."""
    operators = _ESCAPE_OR_CLASS.sub("", pattern)
    before = "" if "^" in operators else _ANY
    after = "" if "$" in operators else _ANY
    return f"({before} {_regex(pattern)} {after})"


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw') or '()'}/"
