"""A private Redis and one worker, for as long as the benchmark runs."""

import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.targets.base import PATIENCE
from genq import Client
from genq_worker.redis.private_server import find_server, run_server

# The command beside this interpreter: its environment may not be on PATH.
GENQ = str(Path(sysconfig.get_path("scripts")) / "genq")


@contextmanager
def local_redis() -> Iterator[str]:
    server = find_server()
    if server is None:
        raise BenchmarkError("redis-server is not installed: install it, or give --redis-url")
    with run_server(server) as url:
        yield url


def local_worker(url: str, model: str, *flags: str) -> AbstractContextManager[subprocess.Popen[bytes]]:
    return serving(url, [GENQ, "worker", "--model", model, "--redis-url", url, "--grace", "0", *flags])


@contextmanager
def serving(url: str, command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    """Yields the process once its worker has registered."""
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log) as worker,
    ):
        try:
            deadline = time.monotonic() + PATIENCE
            with Client(url) as client:
                others = {info.name for info in client.workers()}
                while not {info.name for info in client.workers()} - others:
                    if worker.poll() is not None or time.monotonic() > deadline:
                        tail = Path(log.name).read_text(errors="replace")[-2000:]
                        raise BenchmarkError(f"the worker did not start. Its log ends:\n{tail}")
                    time.sleep(0.1)
            yield worker
        finally:
            worker.terminate()


@contextmanager
def local_fleet(model: str, dtype: str, device: str, speculation: bool, draft_model: str | None) -> Iterator[str]:
    flags = ["--dtype", dtype, "--device", device, "--speculation" if speculation else "--no-speculation"]
    if draft_model:
        flags += ["--draft-model", draft_model]
    with local_redis() as url, local_worker(url, model, *flags):
        yield url
