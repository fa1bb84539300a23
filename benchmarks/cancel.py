"""How long a caller waits, from `cancel` to the job's result."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import aclosing
from uuid import uuid4

from benchmarks.errors import BenchmarkError
from benchmarks.targets.base import PATIENCE
from benchmarks.targets.request import sampling_for
from benchmarks.workloads import Job, random_tokens
from genq import AsyncClient, AsyncJob, Event

OTHER_JOBS = 63
LONG_PROMPT = 8_000
LEFT_TO_PREFILL = 1_000
# The tries share this prefix, so only the first runs the whole prefill. Each is still cancelled near the prompt's end.
COMMON_PREFIX = 5_000


async def measure_cancels(redis_url: str, model: str, seed: int, tries: int) -> dict[str, list[float]]:
    """Returns the seconds that each try took, by situation."""
    async with AsyncClient(redis_url, model=model) as client:
        timer = CancelTimer(client, random.Random(f"{seed} cancel"))
        try:
            return {
                "decode, alone": await timer.in_decode(tries, others=0),
                f"decode, beside {OTHER_JOBS} jobs": await timer.in_decode(tries, others=OTHER_JOBS),
                f"deep in a prefill of {LONG_PROMPT:,} tokens": await timer.in_prefill(tries),
            }
        finally:
            await client.delete_group(timer.group)


class CancelTimer:
    def __init__(self, client: AsyncClient, rng: random.Random) -> None:
        self.group = f"benchmark-{uuid4().hex}"
        self._client = client
        self._rng = rng

    async def in_decode(self, tries: int, others: int) -> list[float]:
        crowd = await asyncio.gather(*(self._start_decoding() for _ in range(others)))
        seconds = []
        for _ in range(tries):
            handle = await self._start_decoding()
            # An event marks the end of a step. Pause, or every cancel would land at that same point.
            await asyncio.sleep(self._rng.uniform(0.1, 0.5))
            seconds.append(await self._time_cancel(handle))
        if not all([await self._client.cancel(handle.id) for handle in crowd]):
            raise BenchmarkError("cancel: some of the other jobs ended before the last try")
        return seconds

    async def in_prefill(self, tries: int) -> list[float]:
        prefix = random_tokens(self._rng, COMMON_PREFIX)
        seconds = []
        for _ in range(tries):
            job = Job(prefix + random_tokens(self._rng, LONG_PROMPT - COMMON_PREFIX), max_tokens=128)
            handle = await self._start(job, _is_late_in_prefill, f"the last {LEFT_TO_PREFILL:,} of a prefill")
            seconds.append(await self._time_cancel(handle))
        return seconds

    async def _start_decoding(self) -> AsyncJob:
        job = Job(random_tokens(self._rng, 32), max_tokens=4096)
        return await self._start(job, lambda event: event.type == "content", "any text")

    async def _start(self, job: Job, until: Callable[[Event], bool], awaited: str) -> AsyncJob:
        handle = await self._client.submit(job.prompt, sampling=sampling_for(job), group=self.group)
        async with aclosing(handle.stream(idle_timeout=PATIENCE)) as events:
            async for event in events:
                if until(event):
                    return handle
        await handle.result()  # Raises the cause if the job failed.
        raise BenchmarkError(f"cancel: a job ended without an event for {awaited}")

    async def _time_cancel(self, handle: AsyncJob) -> float:
        start = time.perf_counter()
        await self._client.cancel(handle.id)
        result = await handle.result(timeout=PATIENCE)
        seconds = time.perf_counter() - start
        if result.finish_reason != "cancelled":
            raise BenchmarkError(f"cancel: a job ended by itself first ({result.finish_reason})")
        return seconds


def _is_late_in_prefill(event: Event) -> bool:
    return event.type == "prefill" and 0 < event.total - event.done <= LEFT_TO_PREFILL
