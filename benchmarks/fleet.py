"""A private Redis and one worker, for as long as the benchmark runs."""

import shutil
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.targets.base import PATIENCE
from genq import Client


@contextmanager
def local_fleet(model: str, dtype: str, device: str) -> Iterator[str]:
    """Yields the Redis URL once the worker has registered."""
    server = shutil.which("redis-server") or shutil.which("valkey-server")
    if server is None:
        raise BenchmarkError("redis-server is not installed: install it, or give --redis-url")
    with tempfile.TemporaryDirectory(prefix="genq-benchmark-") as name:
        folder = Path(name)
        socket = folder / "redis.sock"
        url = f"unix://{socket}"
        redis = [server, "--port", "0", "--unixsocket", str(socket), "--save", "", "--dir", name]
        # The command beside this interpreter: its environment may not be on PATH.
        genq = str(Path(sysconfig.get_path("scripts")) / "genq")
        worker = [genq, "worker", "--model", model, "--dtype", dtype, "--device", device, "--redis-url", url]
        with (
            _running(redis, folder / "redis.log", ready=socket.exists),
            Client(url, model=model) as client,
            _running(worker, folder / "worker.log", ready=lambda: bool(client.workers())),
        ):
            yield url


@contextmanager
def _running(command: list[str], log: Path, ready: Callable[[], bool]) -> Iterator[None]:
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + PATIENCE
        while not ready():
            if process.poll() is not None or time.monotonic() > deadline:
                tail = log.read_text(errors="replace")[-2000:]
                raise BenchmarkError(f"{log.stem} did not start. Its log ends:\n{tail}")
            time.sleep(0.1)
        yield
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
