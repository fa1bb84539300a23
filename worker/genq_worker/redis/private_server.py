"""A Redis for one process alone: a real server on a unix socket if one is installed, else fakeredis."""

import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import quote

from redis.asyncio import BlockingConnectionPool

from genq_protocol import RedisUnavailable
from genq_protocol.store import Endpoint

_START_TIMEOUT = 10
# The shell stops the server when it reads a line or its input closes. The input closes however this process ends.
_SUPERVISOR = '"$@" & read -r _; kill $!; wait; rm -f redis.log redis.sock; rmdir "$PWD"'


@contextmanager
def private_redis() -> Iterator[Endpoint]:
    if program := find_server():
        with run_server(program) as url:
            yield Endpoint.from_url(url)
    else:
        yield fake_endpoint()


def find_server() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def fake_endpoint() -> Endpoint:
    from fakeredis import FakeAsyncRedisConnection, FakeServer

    pool = partial(BlockingConnectionPool, connection_class=FakeAsyncRedisConnection, server=FakeServer())
    return Endpoint("fakeredis", pool)


@contextmanager
def run_server(program: str) -> Iterator[str]:
    """Yields the URL of a server that keeps nothing on disk, in a folder that only this user can enter."""
    with tempfile.TemporaryDirectory(prefix="genq-") as folder:
        socket_path, log = Path(folder, "redis.sock"), Path(folder, "redis.log")
        options = ["--port", "0", "--unixsocket", str(socket_path), "--save", "", "--logfile", str(log)]
        # The server has a session of its own, so that Ctrl-C does not stop it before the worker has stopped.
        supervisor = subprocess.Popen(
            ["/bin/sh", "-c", _SUPERVISOR, "sh", program, *options],
            stdin=subprocess.PIPE,
            cwd=folder,
            start_new_session=True,
        )
        try:
            give_up = time.monotonic() + _START_TIMEOUT
            while not _is_listening(socket_path):
                if time.monotonic() > give_up:
                    reason = log.read_text().splitlines()[-1:] if log.exists() else []
                    raise RedisUnavailable(" ".join([f"{program} did not start.", *reason]))
                time.sleep(0.005)
            yield f"unix://{quote(str(socket_path))}"
        finally:
            supervisor.communicate(b"\n")  # Closing the pipe is not enough while a forked child holds it.


def _is_listening(path: Path) -> bool:
    """The socket's file appears a moment before the server accepts connections."""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0
