"""A private Redis and one worker, for as long as the benchmark runs."""

import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.targets.base import PATIENCE
from genq import Client
from genq_worker.private_redis import find_server, run_server


@contextmanager
def local_redis() -> Iterator[str]:
    server = find_server()
    if server is None:
        raise BenchmarkError("redis-server is not installed: install it, or give --redis-url")
    with run_server(server) as url:
        yield url


@contextmanager
def local_worker(url: str, model: str, *flags: str) -> Iterator[subprocess.Popen[bytes]]:
    """Yields the process once the worker has registered."""
    # The command beside this interpreter: its environment may not be on PATH.
    genq = str(Path(sysconfig.get_path("scripts")) / "genq")
    command = [genq, "worker", "--model", model, "--redis-url", url, "--grace", "0", *flags]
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
def local_fleet(model: str, dtype: str, device: str, speculation: bool) -> Iterator[str]:
    flags = "--dtype", dtype, "--device", device, "--speculation" if speculation else "--no-speculation"
    with local_redis() as url, local_worker(url, model, *flags):
        yield url
