"""genq's engine in this process. The gap between it and the client is the queue's cost."""

from collections import deque
from typing import Any
from uuid import uuid4

from benchmarks.targets.base import TokenCounts
from benchmarks.targets.request import sampling_for
from benchmarks.workloads import Workload
from genq_engine import Engine, EngineSettings
from genq_protocol import JobFailed, Request


class EngineTarget:
    job_limit: int | None = None

    def __init__(self, name: str, model: str, **settings: Any) -> None:
        self.name = name
        self.engine = Engine.load(EngineSettings(model=model, **settings))

    def run(self, workload: Workload) -> list[TokenCounts]:
        engine = self.engine
        jobs = {uuid4().hex: job for job in workload.jobs}
        written = dict.fromkeys(jobs, 0)
        waiting = deque(jobs.items())
        running = 0
        while waiting or engine.busy:
            while waiting and running < workload.at_once:
                job_id, job = waiting.popleft()
                engine.add(engine.prepare(job_id, Request(prompt=job.prompt, sampling=sampling_for(job))))
                running += 1
            engine.step()
            for update in engine.take_updates():
                written[update.job_id] += len(update.token_ids)
                if isinstance(update.ending, JobFailed):
                    raise update.ending
                if update.ending is not None:
                    running -= 1
        return [TokenCounts(len(job.prompt), written[job_id]) for job_id, job in jobs.items()]
