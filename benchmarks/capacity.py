"""How many events one Redis carries, from workers that only emit tokens: `python -m benchmarks.capacity`.

Redis has one thread for commands, so its limit is the events that it handles in a second of CPU time.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack

from redis import Redis

from benchmarks.errors import BenchmarkError
from benchmarks.fleet import local_redis, serving
from benchmarks.report import table
from benchmarks.stand_in import NAME, SLOTS
from genq import Client, NoWorkerWarning, Request, Sampling
from tests.support.models import save_tiny

TOKENS_IN, TOKENS_OUT = 100, 200


def measure(model: str, workers: int, jobs_each: int) -> list[str]:
    """Every job is submitted, claimed, streamed to a subscriber and ended within the timing."""
    with local_redis() as url, Client(url, model=NAME) as client, Redis.from_url(url) as redis, ExitStack() as stack:
        command = [sys.executable, "-m", "benchmarks.stand_in", model, url]
        processes = [stack.enter_context(serving(url, command)) for _ in range(workers)]
        listen = ["redis-cli", "-s", redis.get_connection_kwargs()["path"], "psubscribe", "genq:*:events:*"]
        subscriber = stack.enter_context(subprocess.Popen(listen, stdout=subprocess.DEVNULL))
        stack.callback(subscriber.terminate)
        request = Request(prompt=[1] * TOKENS_IN, sampling=Sampling(max_tokens=TOKENS_OUT))
        cpu_before = _cpu_seconds(redis)
        began = time.perf_counter()
        jobs = client.submit_many([request] * (workers * jobs_each))
        while any(queue.queued + queue.running for queue in client.queues()):
            if any(process.poll() is not None for process in processes):
                raise BenchmarkError("a stand-in worker exited")
            time.sleep(0.2)
        used = _cpu_seconds(redis) - cpu_before
        seconds = time.perf_counter() - began
        events = sum(redis.llen(f"genq:log:{job.id}") for job in jobs)
        if any(json.loads(redis.lindex(f"genq:log:{job.id}", -1)).get("finish_reason") != "length" for job in jobs):
            raise BenchmarkError("a job did not write all of its tokens")
        memory = redis.info("memory")["used_memory"] / events
    rates = f"{events / seconds:,.0f}", f"{used / seconds:.0%}", f"{events / used:,.0f}"
    return [str(workers), *rates, f"{len(jobs) * TOKENS_OUT / events:.1f}", f"{memory:.0f}"]


def _cpu_seconds(redis: Redis) -> float:
    cpu = redis.info("cpu")
    return cpu["used_cpu_sys"] + cpu["used_cpu_user"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.capacity", description=__doc__)
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--jobs-each", type=int, default=SLOTS)
    options = parser.parse_args()
    warnings.simplefilter("ignore", NoWorkerWarning)
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny(folder, max_position_embeddings=2048)
        rows = [measure(model, workers, options.jobs_each) for workers in options.workers]
    print(
        table(
            [
                "Workers",
                "Events a second",
                "Redis's core in use",
                "Events a second of that core",
                "Tokens an event",
                "Bytes an event",
            ],
            rows,
        )
    )


if __name__ == "__main__":
    main()
