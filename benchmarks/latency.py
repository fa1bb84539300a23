"""What a busy server feels like: the gaps in other streams, and how long an urgent job waits for its first token."""

import asyncio
import json
import random
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from itertools import pairwise
from statistics import median, quantiles

import httpx

from benchmarks.errors import BenchmarkError
from benchmarks.report import table
from benchmarks.targets.base import PATIENCE
from benchmarks.targets.peer import body_of, completions_at
from benchmarks.targets.request import sampling_for
from benchmarks.workloads import WORKLOADS, Job, random_tokens
from genq import AsyncClient
from genq_protocol import PRIORITIES, Priority

STREAMS = 2
FIRST_URGENT = 0.5
URGENT_EVERY = 3.0  # Seconds from one urgent job's first token to the next job.

# Yields each time that text arrives. Closing it stops the job.
Stream = Callable[[Job, Priority], AsyncGenerator[None, None]]

LOADS: dict[str, Callable[[random.Random], tuple[list[Job], Priority]]] = {
    "an 8,000-token prompt": lambda rng: ([Job(random_tokens(rng, 8000), 1)], "normal"),
    "128 low-priority jobs": lambda rng: (WORKLOADS["batch"](rng).jobs + WORKLOADS["batch"](rng).jobs, "low"),
}


async def measure_latency(redis_url: str | None, peers: list[tuple[str, str]], model: str, seed: int) -> str:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with (
        httpx.AsyncClient(timeout=PATIENCE, limits=limits, trust_env=False) as http,
        AsyncClient(redis_url, model=model) as client,
    ):
        servers: dict[str, Stream] = {"genq": partial(_from_genq, client)} if redis_url else {}
        servers |= {name: partial(_from_peer, http, url, model) for name, url in peers}
        rows = [
            [load, name, *await _under_load(stream, load, random.Random(f"{seed} {load}"))]
            for load in LOADS
            for name, stream in servers.items()
        ]
    return table(["Beside", "Server", "Gap: p50", "p99", "Urgent first token: median", "worst", "The load took"], rows)


async def _under_load(stream: Stream, load: str, rng: random.Random) -> list[str]:
    jobs, priority = LOADS[load](rng)
    arrivals: list[list[float]] = [[] for _ in range(STREAMS)]
    streams = [stream(Job(random_tokens(rng, 32), 4096), "normal") for _ in arrivals]
    talking = [asyncio.create_task(_note_arrivals(*pair)) for pair in zip(streams, arrivals, strict=True)]
    while not all(arrivals):
        ended_early, _ = await asyncio.wait(talking, timeout=0.05)
        for task in ended_early:
            task.result()
    began = time.perf_counter()
    ends: list[float] = []
    loading = asyncio.gather(*(_note_arrivals(stream(job, priority), ends) for job in jobs))
    waits = await _time_urgent_jobs(stream, rng, loading)
    loading.result()
    ended = max(ends, default=time.perf_counter())
    while any(at[-1] < ended and not task.done() for at, task in zip(arrivals, talking, strict=True)):
        await asyncio.sleep(0.05)  # The gap that is still open counts too.
    for task in talking:
        task.cancel()
    await asyncio.wait(talking)
    gaps = [later - earlier for at in arrivals for earlier, later in pairwise(at) if later > began and earlier < ended]
    seconds = [median(gaps), quantiles(gaps, n=100, method="inclusive")[-1], median(waits), max(waits)]
    return [*(f"{each * 1000:,.0f} ms" for each in seconds), f"{ended - began:.0f} s"]


async def _time_urgent_jobs(stream: Stream, rng: random.Random, loading: asyncio.Future) -> list[float]:
    """The seconds to each urgent job's first token. At least one is sent, and then more until the load has ended."""
    waits = []
    await asyncio.wait([loading], timeout=FIRST_URGENT)
    while not waits or not loading.done():
        arrivals: list[float] = []
        asked = time.perf_counter()
        await _note_arrivals(stream(Job(random_tokens(rng, 32), 4), "high"), arrivals)
        waits.append(arrivals[0] - asked)
        await asyncio.wait([loading], timeout=URGENT_EVERY)
    return waits


async def _note_arrivals(pieces: AsyncGenerator[None, None], times: list[float]) -> None:
    async with aclosing(pieces):
        async for _ in pieces:
            times.append(time.perf_counter())


async def _from_genq(client: AsyncClient, job: Job, priority: Priority) -> AsyncGenerator[None, None]:
    handle = await client.submit(job.prompt, sampling=sampling_for(job), priority=priority)
    try:
        async for event in handle.stream(idle_timeout=PATIENCE):
            if event.type == "end" and event.error:
                raise BenchmarkError(f"latency: a job failed: {event.error.message}")
            if event.type in ("content", "end"):
                yield
    finally:
        await handle.delete()


async def _from_peer(
    http: httpx.AsyncClient, url: str, model: str, job: Job, priority: Priority
) -> AsyncGenerator[None, None]:
    """vLLM reads `priority` when it is started with `--scheduling-policy priority`."""
    body = body_of(job, model) | {"priority": PRIORITIES.index(priority)}
    async with http.stream("POST", completions_at(url), json=body) as response:
        async for line in response.raise_for_status().aiter_lines():
            if line.startswith("data: {") and json.loads(line.removeprefix("data:")).get("choices"):
                yield
