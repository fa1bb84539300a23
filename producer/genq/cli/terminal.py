"""Keeps text that came from a model or a user from controlling a terminal."""

from typing import TextIO

_CONTROLS = {code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\n\t"}


def show(text: str, stream: TextIO) -> None:
    stream.write(text.translate(_CONTROLS) if stream.isatty() else text)
    stream.flush()
