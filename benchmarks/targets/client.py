"""genq as its users meet it: client, Redis, worker, and every event streamed back."""

import asyncio

from benchmarks.errors import BenchmarkError
from benchmarks.targets.base import PATIENCE, TokenCounts
from benchmarks.targets.request import sampling_for
from benchmarks.workloads import Job, Workload
from genq import AsyncClient


class ClientTarget:
    job_limit: int | None = None

    def __init__(self, redis_url: str, model: str, feature: str | None = None) -> None:
        self.name = f"genq with {feature}" if feature else "genq"
        self._feature = feature
        self._redis_url = redis_url
        self._model = model

    def run(self, workload: Workload) -> list[TokenCounts]:
        return asyncio.run(self._run(workload))

    async def _run(self, workload: Workload) -> list[TokenCounts]:
        slots = asyncio.Semaphore(workload.at_once)
        async with AsyncClient(self._redis_url, model=self._model) as client:
            return await asyncio.gather(*(self._stream(client, job, slots) for job in workload.jobs))

    async def _stream(self, client: AsyncClient, job: Job, slots: asyncio.Semaphore) -> TokenCounts:
        async with slots:
            # Every feature is given the same prompts, so each needs a cache of its own.
            sampling = sampling_for(job, self._feature)
            handle = await client.submit(job.prompt, sampling=sampling, cache_scope=self._feature)
            events = [event async for event in handle.stream(idle_timeout=PATIENCE)]
        end = events[-1]
        if end.error:
            raise BenchmarkError(f"{self.name}: a job failed: {end.error.message}")
        return TokenCounts(end.usage.prompt_tokens, end.usage.completion_tokens)
