"""Each Lua script is given the shared parts that it needs. A missing one would fail only on the path that calls it."""

import re
from importlib.resources import files

import pytest

from genq_protocol.store import layout, scripts

LUA = files("genq_protocol.store") / "lua"
SCRIPTS = sorted(file.name.removesuffix(".lua") for file in LUA.iterdir() if file.is_file())


def without_comments_and_strings(lua):
    return re.sub(r"""--.*|'[^'\n]*'|"[^"\n]*\"""", "", lua)


def locals_of(lua, indent=""):
    declarations = re.findall(rf"^{indent}local (?:function )?(\w+(?:, \w+)*)", lua, re.MULTILINE)
    return {name for names in declarations for name in names.split(", ")}


SHARED_NAMES = {name for part in (LUA / "shared").iterdir() for name in locals_of(part.read_text())}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_declares_every_shared_name_before_it_uses_it(script):
    declared = set()
    for line in without_comments_and_strings(scripts.source(script, layout.channels(0))).splitlines():
        declared |= locals_of(line, indent=" *")
        used = set(re.findall(r"(?<![\w.:])\w+\b(?! = )", line))
        assert used & SHARED_NAMES <= declared, line


def test_a_script_is_not_given_parts_that_it_does_not_use():
    assert "function settle" in scripts.source("status", layout.channels(0))
    assert "function settle" not in scripts.source("workers", layout.channels(0))
