"""Ways to run the `genq` command, and a terminal to run it on."""

import io
import json
import os
import pty
import select
import sys
import tty
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest

from genq.cli.main import main
from tests.support.fleet import eventually

GENQ = str(Path(sys.executable).with_name("genq"))


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def objects(self):
        return [json.loads(line) for line in self.out.splitlines()]


def genq(*arguments, stdin=b""):
    """Runs the command in this process, which spares each case the imports."""
    streams = {"stdin": io.TextIOWrapper(io.BytesIO(stdin)), "stdout": io.StringIO(), "stderr": io.StringIO()}
    with patch.multiple(sys, argv=["genq", *map(str, arguments)], **streams), pytest.raises(SystemExit) as stopped:
        main()
    return Ran(stopped.value.code, streams["stdout"].getvalue(), streams["stderr"].getvalue())


class Terminal(ExitStack):
    def __init__(self):
        super().__init__()
        self._screen, self.device = pty.openpty()
        self.callback(os.close, self._screen)
        self.callback(os.close, self.device)
        tty.setraw(self.device)  # It then adds no carriage returns of its own.
        self._received = b""

    @property
    def received(self):
        while select.select([self._screen], [], [], 0)[0]:
            self._received += os.read(self._screen, 2**16)
        return self._received.decode(errors="replace")

    def wait_for(self, text):
        eventually(lambda: text in self.received)
