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
def local_fleet(model: str, dtype: str, device: str) -> Iterator[str]:
    """Yields the Redis URL once the worker has registered."""
    server = find_server()
    if server is None:
        raise BenchmarkError("redis-server is not installed: install it, or give --redis-url")
    # The command beside this interpreter: its environment may not be on PATH.
    genq = str(Path(sysconfig.get_path("scripts")) / "genq")
    command = [genq, "worker", "--model", model, "--dtype", dtype, "--device", device, "--grace", "0"]
    with (
        run_server(server) as url,
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*command, "--redis-url", url], stdin=subprocess.DEVNULL, stderr=log) as worker,
    ):
        try:
            deadline = time.monotonic() + PATIENCE
            with Client(url) as client:
                while not client.workers():
                    if worker.poll() is not None or time.monotonic() > deadline:
                        tail = Path(log.name).read_text(errors="replace")[-2000:]
                        raise BenchmarkError(f"the worker did not start. Its log ends:\n{tail}")
                    time.sleep(0.1)
            yield url
        finally:
            worker.terminate()
