"""Puts together the source of each Lua script."""

import json
from importlib.resources import files

from genq_protocol.request import DEFAULT_RESULT_TTL
from genq_protocol.store import layout

# These come before every script but server.lua. Each may use what is defined in those before it.
_SHARED = ("call", "job", "fleet", "upkeep", "affinity")


def source(script: str, channels: dict[str, str]) -> str:
    lua = files(__package__) / "lua"
    if script == "server":
        return (lua / "server.lua").read_text()
    constants = {
        "KEY": _lua_table(layout.KEYS),
        "CHANNEL": _lua_table(channels),
        "QUEUE_PREFIX": json.dumps(layout.QUEUE_PREFIX),
        "FORMAT": layout.FORMAT,
        "DEFAULT_TTL": DEFAULT_RESULT_TTL * 1000,
    }
    header = "".join(f"local {name} = {value}\n" for name, value in constants.items())
    parts = [*(lua / "shared" / f"{name}.lua" for name in _SHARED), lua / f"{script}.lua"]
    return header + "\n".join(part.read_text() for part in parts)


def _lua_table(strings: dict[str, str]) -> str:
    return "{" + ", ".join(f"{name} = {json.dumps(value)}" for name, value in strings.items()) + "}"
