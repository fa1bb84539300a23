"""Writes output, and keeps text that came from a model or a user from controlling a terminal."""

import json
import os
import sys
from typing import TextIO

from genq.cli.exits import Exit

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_REORDERING = [*range(0x2028, 0x202F), *range(0x2066, 0x206A)]  # Separators; bidi embeddings, overrides and isolates.
_IN_A_LINE = {code: f"\\x{code:02x}" for code in _CONTROLS} | {code: f"\\u{code:04x}" for code in _REORDERING}
_IN_TEXT = {code: escape for code, escape in _IN_A_LINE.items() if chr(code) not in "\n\t"}


def inert(name: str) -> str:
    """`name` on one line, with nothing that a terminal would obey."""
    return name.translate(_IN_A_LINE)


def show(text: str, stream: TextIO) -> None:
    """A file or a pipe gets the text exactly. If its reader has gone, the command ends quietly."""
    try:
        stream.write(text.translate(_IN_TEXT) if stream.isatty() else text)
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Python flushes it again as it exits.
        if isinstance(error, BrokenPipeError):
            sys.exit(Exit.PIPE_CLOSED)
        raise


def show_json(value: object) -> None:
    """One line of printable ASCII, which is safe wherever it goes."""
    show(json.dumps(value) + "\n", sys.stdout)


def note(message: str) -> None:
    """One line on standard error."""
    line = " ".join(part.strip() for part in message.split("\n"))
    show(f"genq: {inert(line)}\n", sys.stderr)
