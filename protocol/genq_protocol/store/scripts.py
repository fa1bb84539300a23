"""Puts together the source of each Lua script.

Redis has no `require`. Instead, a Lua file names the parts of lua/shared that it needs in a line such as
"-- Uses: settle, fleet". Those parts, and the parts that they use, are put in front of it.
"""

import json
import re
from importlib.resources import files

from genq_protocol.request import DEFAULT_RESULT_TTL
from genq_protocol.store import layout

_LUA = files(__package__) / "lua"
_USES = re.compile(r"^-- Uses: (.+)$", re.MULTILINE)


def source(script: str, channels: dict[str, str]) -> str:
    own_source = (_LUA / f"{script}.lua").read_text()
    parts: dict[str, str] = {}
    _add_parts_used_by(own_source, parts)
    if not parts:
        return own_source
    return _constants(channels) + "\n".join([*parts.values(), own_source])


def _add_parts_used_by(lua: str, parts: dict[str, str]) -> None:
    """Each part is added once, after the parts that it uses."""
    uses = _USES.search(lua)
    for name in uses[1].split(", ") if uses else ():
        if name not in parts:
            part = (_LUA / "shared" / f"{name}.lua").read_text()
            _add_parts_used_by(part, parts)
            parts[name] = part


def _constants(channels: dict[str, str]) -> str:
    constants = {
        "KEY": _lua_table(layout.KEYS),
        "CHANNEL": _lua_table(channels),
        "QUEUE_PREFIX": json.dumps(layout.QUEUE_PREFIX),
        "FORMAT": layout.FORMAT,
        "DEFAULT_TTL": DEFAULT_RESULT_TTL * 1000,
    }
    return "".join(f"local {name} = {value}\n" for name, value in constants.items())


def _lua_table(strings: dict[str, str]) -> str:
    return "{" + ", ".join(f"{name} = {json.dumps(value)}" for name, value in strings.items()) + "}"
