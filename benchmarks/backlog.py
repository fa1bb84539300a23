"""The queue under a deep backlog, on a tiny model so that the queue is timed: `python -m benchmarks.backlog`."""

import argparse
import asyncio
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from statistics import median

import psutil
from redis import Redis

from benchmarks.fleet import local_redis, local_worker
from benchmarks.report import table
from genq import AsyncClient, Client, NoWorkerWarning, Request, Sampling
from genq_protocol.store import layout
from tests.support.models import save_tiny

MODEL = "tiny"
FLAGS = "--name", MODEL, "--threads", "1", "--kv-cache-tokens", "4096"
STREAMING = "--name", MODEL, "--threads", "1", "--no-speculation"  # For one job that must last.
SAMPLE = 2000

Figures = dict[str, str]


def requests(count: int, group: str = "backlog", max_tokens: int = 1) -> list[Request]:
    sampling = Sampling(max_tokens=max_tokens, ignore_eos=True)
    return [Request(prompt=f"Job {number}", sampling=sampling, group=group) for number in range(count)]


@contextmanager
def stopwatch() -> Iterator[list[float]]:
    seconds, start = [], time.perf_counter()
    yield seconds
    seconds.append(time.perf_counter() - start)


def longest_script_ms(redis: Redis) -> float:
    """The longest script since the last call of this. Redis serves nobody else while a script runs."""
    longest = max((entry["duration"] for entry in redis.slowlog_get(10**6)), default=0)
    redis.slowlog_reset()
    return longest / 1000


async def claim_seconds(url: str) -> float:
    """The time to claim one job, making a worker's calls and doing none of its other work."""
    offer = {"queue": layout.queue_name(MODEL, "normal"), "jobs": 16, "with_images": 0}
    offer |= {"cache_tokens": 10**6, "prefill_tokens": 10**6}
    worker = {"worker": "idle", "lease": 10**7, "slots": 10**6, "suspect_at": 2, "fingerprint": ""}
    worker["size"] = {"context": 10**6, "cache": 10**6}
    claimed = 0
    async with AsyncClient(url) as client:
        with stopwatch() as seconds:
            while claimed < SAMPLE:
                _, claims, _ = await client.store.run("claim", offers=[offer], execution="idle-1", **worker)
                claimed += len(claims)
    return seconds[0] / claimed


def time_calls(size: int) -> Figures:
    with local_redis() as url, Client(url, model=MODEL) as client, Redis.from_url(url) as redis:
        redis.config_set("slowlog-log-slower-than", 1000)
        redis.config_set("slowlog-max-len", 10**6)
        backlog = requests(size)
        with stopwatch() as filling:
            jobs = client.submit_many(backlog)
        with stopwatch() as one_by_one:
            for _ in range(SAMPLE):
                client.submit("One more", group="backlog")
        claim = asyncio.run(claim_seconds(url))
        cancels = []
        for job in jobs[-20:]:  # The far end of the queue is the worst place.
            with stopwatch() as seconds:
                job.cancel()
            cancels += seconds
        figures = {
            "submit_many, jobs a second": f"{size / filling[0]:,.0f}",
            "submit, one at a time": f"{one_by_one[0] / SAMPLE * 1e6:.0f} µs",
            "claim, for each job": f"{claim * 1e6:.0f} µs",
            "cancel one at the back: median, worst": f"{median(cancels) * 1000:.1f}, {max(cancels) * 1000:.1f} ms",
            "longest script so far": f"{longest_script_ms(redis):.0f} ms",
        }
        with stopwatch() as seconds:
            client.cancel_group("backlog")
        assert sum(queue.queued for queue in client.queues()) == 0
        return figures | {
            "cancel_group on all of them": f"{seconds[0]:.1f} s",
            "its longest script": f"{longest_script_ms(redis):.0f} ms",
        }


def time_worker(size: int, model: str) -> Figures:
    """Nobody reads the results."""
    with local_redis() as url, Client(url, model=MODEL) as client, Redis.from_url(url) as redis:
        client.submit_many(requests(size))
        memory: dict[int, float] = {}
        with local_worker(url, model, *FLAGS) as worker, stopwatch() as seconds:
            while left := sum(queue.queued + queue.running for queue in client.queues()):
                memory[10 * (size - left) // size] = psutil.Process(worker.pid).memory_info().rss / 2**20
                time.sleep(0.1)
        keys = redis.info("keyspace")["db0"]
        return {
            "one worker, jobs a second": f"{size / seconds[0]:,.0f}",
            "its memory after a tenth, half and all": ", ".join(f"{memory[n]:.0f}" for n in (0, 4, 9)) + " MiB",
            "keys left with no lifetime": str(keys["keys"] - keys["expires"]),
        }


async def follow(url: str, model: str, streams: int) -> str:
    async def read(job) -> int:
        return [event async for event in job.stream(idle_timeout=600)][-1].usage.completion_tokens

    async with AsyncClient(f"{url}?client_name=reader", model=MODEL) as client:
        jobs = await client.submit_many(requests(streams, max_tokens=8))
        reading, connections = asyncio.gather(*map(read, jobs)), 0
        with Redis.from_url(url) as redis:
            while len(redis.pubsub_channels("genq:*:events:*")) < streams:
                await asyncio.sleep(0.5)
            with local_worker(url, model, *FLAGS), stopwatch() as seconds:
                while not (await asyncio.wait([reading], timeout=0.5))[0]:
                    connections = max(connections, sum(each["name"] == "reader" for each in redis.client_list()))
    assert reading.result() == [8] * streams
    return f"One client read {streams:,} open streams of 8 tokens in {seconds[0]:.1f} s, on {connections} connections."


def time_takeover(model: str, tries: int = 5) -> str:
    pauses = []
    with local_redis() as url, Client(url, model=MODEL) as client:
        for _ in range(tries):
            with local_worker(url, model, *STREAMING) as first:
                events = (job := client.submit("Hi", sampling=Sampling(ignore_eos=True))).stream()
                next(events)
                with local_worker(url, model, *STREAMING):
                    time.sleep(5)  # A worker reaps nothing in its first lease.
                    first.kill()
                    with stopwatch() as seconds:
                        next(event for event in events if event.type == "started")
                    job.cancel()
            pauses += seconds
    return (
        f"From SIGKILL to another worker's start: median {median(pauses):.1f} s, worst {max(pauses):.1f} s of {tries}."
    )


def time_huge_prompts(model: str) -> str:
    """The longest that a stream pauses while the worker reads, templates and refuses a request at the size limit."""
    huge = {
        "60 MB of text": Request(prompt="word " * 12_000_000),
        "two million ids": Request(prompt=[1] * 2_000_000),
        "10,000 messages": Request(messages=[{"role": "user", "content": "word " * 100}] * 10_000),
    }
    rows = []
    with local_redis() as url, Client(url, model=MODEL) as client, local_worker(url, model, *STREAMING):
        for name, request in huge.items():
            streaming = client.submit("Hi", sampling=Sampling(ignore_eos=True))
            next(streaming.text())
            list(client.as_completed(client.submit_many([request])))
            streaming.cancel()
            times = [event.elapsed for event in streaming.stream() if event.type == "content"]
            rows.append([name, f"{max(later - earlier for earlier, later in pairwise(times)) * 1000:.0f} ms"])
    return table(["Beside a request of", "A stream's longest pause"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backlog", description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[10_000, 100_000])
    parser.add_argument("--streams", type=int, default=10_000)
    parser.add_argument("--takeovers", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore", NoWorkerWarning)
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny(folder, max_position_embeddings=2**16)
        columns = [time_calls(size) | time_worker(size, model) for size in options.sizes]
        rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
        print(table(["Jobs queued", *(f"{size:,}" for size in options.sizes)], rows), flush=True)
        with local_redis() as url:
            print(asyncio.run(follow(url, model, options.streams)), flush=True)
        print(time_huge_prompts(model), flush=True)
        if options.takeovers:
            print(time_takeover(model, options.takeovers))


if __name__ == "__main__":
    main()
