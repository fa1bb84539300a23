import subprocess
from contextlib import ExitStack

import pytest

from genq_protocol.store import Endpoint
from tests.support.commands import GENQ, Terminal
from tests.support.fleet import MODEL


@pytest.fixture
def endpoint(redis_url, monkeypatch):
    """A real server, which the commands find through their variables."""
    monkeypatch.setenv("GENQ_REDIS_URL", redis_url)
    monkeypatch.setenv("GENQ_MODEL", MODEL)
    return Endpoint.from_url(redis_url)


@pytest.fixture
def spawn():
    """Starts the command as a process. Its output goes to pipes, or with `terminal` to that."""
    with ExitStack() as stack:

        def start(*arguments, terminal=None):
            output = terminal.device if terminal else subprocess.PIPE
            process = subprocess.Popen([GENQ, *arguments], stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    with Terminal() as terminal:
        yield terminal
