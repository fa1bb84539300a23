"""How fast a worker starts, and what adding workers gains: `python -m benchmarks.workers`."""

import argparse
import asyncio
import random
import tempfile
import time
import warnings
from collections import Counter
from contextlib import ExitStack
from statistics import median

from benchmarks import workloads
from benchmarks.fleet import local_redis, local_worker
from benchmarks.options import MODEL
from benchmarks.report import table
from benchmarks.runner import measure
from benchmarks.targets.client import ClientTarget
from genq import AsyncClient, Client, NoWorkerWarning, Sampling
from tests.support.models import save_tiny

WORKERS, CONVERSATIONS, TURNS = 4, 64, 10
SYSTEM_PROMPT = {"role": "system", "content": "Answer briefly and politely. " * 8}
LARGEST_BLOCK = 32


def time_start(model: str, rounds: int) -> str:
    starts, pickups = [], []
    with local_redis() as url, Client(url, model=model) as client:
        for _ in range(rounds + 1):
            job = client.submit("Hello", sampling=Sampling(max_tokens=1))
            began = time.perf_counter()
            with local_worker(url, model):
                job.result()
                starts.append(time.perf_counter() - began)
                for _ in range(20):
                    time.sleep(0.05)
                    pickups.append(client.submit("Hello", sampling=Sampling(max_tokens=1)).result().timings.queue)
    return (
        f"From a worker's launch to a first token, after the first launch: {median(starts[1:]):.1f} s.\n"
        f"From a job's arrival in Redis to its start on an idle worker: median {median(pickups) * 1000:.0f} ms, "
        f"worst {max(pickups) * 1000:.0f} ms of {len(pickups)}."
    )


def time_two_workers(model: str, rounds: int) -> str:
    """Each worker is given as much to do as the lone one, so that their steps are as full."""
    ratios = []
    with local_redis() as url, ExitStack() as stack:
        for name in ("one", "two", "two"):
            stack.enter_context(local_worker(url, model, "--name", name, "--threads", "1", "--no-speculation"))
        for number in range(rounds):
            first, second, third = (workloads.build("batch", seed, number, model) for seed in range(3))
            doubled = workloads.Workload(second.jobs + third.jobs, 2 * second.at_once)
            with_two = measure(ClientTarget(url, "two"), doubled)
            with_one = measure(ClientTarget(url, "one"), first)
            ratios.append(with_two.rate / with_one.rate)
    return f"Two one-thread workers against one, on `batch`: {', '.join(f'{ratio:.2f}x' for ratio in ratios)}."


def time_affinity() -> str:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny(folder, max_position_embeddings=4096)
        for flag in ("--affinity", "--no-affinity"):
            with local_redis() as url, ExitStack() as stack:
                for _ in range(WORKERS):
                    stack.enter_context(local_worker(url, model, "--name", "tiny", "--threads", "1", flag))
                rows.append([flag, *asyncio.run(_converse(url))])
    return table(["", "Later turns that reused their prefix", "Their median wait", "Turns by worker", "Took"], rows)


async def _converse(url: str) -> list[str]:
    reused, waits, by_worker = [], [], Counter[str]()

    async def converse(client: AsyncClient, rng: random.Random) -> None:
        messages, earlier = [SYSTEM_PROMPT], 0
        for turn in range(TURNS):
            await asyncio.sleep(rng.uniform(0, 1))
            messages.append({"role": "user", "content": rng.randbytes(50).hex()})
            job = await client.submit(messages=messages, sampling=Sampling(max_tokens=16, ignore_eos=True))
            result = await job.result()
            messages.append(result.message)
            by_worker[result.worker] += 1
            if turn:  # The previous turn's whole prompt should be cached, except for its last partial block.
                reused.append(result.usage.cached_tokens > earlier - LARGEST_BLOCK)
                waits.append(result.timings.queue)
            earlier = result.usage.prompt_tokens

    began = time.perf_counter()
    async with AsyncClient(url, model="tiny") as client:
        await asyncio.gather(*(converse(client, random.Random(number)) for number in range(CONVERSATIONS)))
    shares = ", ".join(map(str, sorted(by_worker.values())))
    seconds = time.perf_counter() - began
    return [f"{sum(reused) / len(reused):.0%}", f"{median(waits) * 1000:.0f} ms", shares, f"{seconds:.1f} s"]


def main() -> None:
    parts = {
        "start": lambda: time_start(options.model, options.rounds),
        "two": lambda: time_two_workers(options.model, options.rounds),
        "affinity": time_affinity,
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workers", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore", NoWorkerWarning)
    for name in options.parts:
        print(parts[name](), flush=True)


if __name__ == "__main__":
    main()
