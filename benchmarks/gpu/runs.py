"""The timed runs. genq's engine, its worker and transformers each want the whole GPU, so they run one by one."""

import asyncio
import random
import time
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks import workloads
from benchmarks.cancel import CancelTimer
from benchmarks.errors import BenchmarkError
from benchmarks.fleet import local_redis, local_worker
from benchmarks.gpu.plan import Plan
from benchmarks.gpu.roofline import Ceilings, Step
from benchmarks.gpu.shapes import Shape
from benchmarks.runner import Timing, measure
from benchmarks.targets.client import ClientTarget
from benchmarks.targets.engine import EngineTarget
from benchmarks.workloads import SAMPLING, Workload
from genq import AsyncClient
from genq_engine.core.plan import Executor, PlanEntry, StepResult
from genq_engine.core.plan import Plan as StepPlan


class Alone(NamedTuple):
    ceilings: Ceilings
    batch: Timing
    steps: list[Step]


class ThroughRedis(NamedTuple):
    single: Timing
    batch: Timing
    prefill_seconds: float
    cancel_seconds: list[float]


class _StepRecorder:
    """An executor that notes the size of each step, and leaves the work to another."""

    def __init__(self, executor: Executor) -> None:
        self.steps: list[tuple[list[tuple[int, int]], int]] = []  # The arguments of `Step.of`.
        self._executor = executor

    def forward(self, plan: StepPlan) -> object:
        spans = [(segment.start, len(segment.token_ids)) for entry in plan.entries for segment in entry.segments]
        self.steps.append((spans, plan.logit_rows))
        return self._executor.forward(plan)

    def sample(self, logits: object, entries: list[PlanEntry]) -> StepResult:
        return self._executor.sample(logits, entries)

    def collect(self, result: StepResult) -> None:
        self._executor.collect(result)


def save_and_time_engine(plan: Plan, shape: Shape, folder: Path) -> Alone:
    model = shape.save(folder, torch.device(plan.device))
    ceilings = Ceilings.measure(plan.device, plan.square)
    target = EngineTarget("engine", model, dtype="bfloat16", device=plan.device, speculation=False)
    measure(target, workloads.warm_up(0))
    recorder = target.engine.executor = _StepRecorder(target.engine.executor)
    timing = measure(target, plan.batch())
    return Alone(ceilings, timing, [Step.of(spans, logit_rows) for spans, logit_rows in recorder.steps])


def time_worker(plan: Plan, model: str) -> ThroughRedis:
    flags = "--dtype", "bfloat16", "--device", plan.device, "--no-speculation"
    with local_redis() as url, local_worker(url, model, *flags):
        target, prompts = ClientTarget(url, model), plan.long_prompts()
        measure(target, workloads.warm_up(0))
        return ThroughRedis(
            single=measure(target, workloads.build("single", 0, 0)),
            batch=measure(target, plan.batch()),
            prefill_seconds=measure(target, prompts).seconds / len(prompts.jobs),
            cancel_seconds=asyncio.run(_time_cancels(plan, url, model)),
        )


async def _time_cancels(plan: Plan, url: str, model: str) -> list[float]:
    async with AsyncClient(url, model=model) as client:
        return await CancelTimer(client, random.Random("cancel")).in_decode(plan.cancel_tries, others=plan.jobs - 1)


def time_transformers(plan: Plan, folder: str, patience: float) -> float | None:
    """The seconds that its continuous batching takes, or None if over `patience`. Its thread is left running."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(plan.device)
    settings = {name: value for name, value in SAMPLING.items() if value}
    # Left to itself on a CPU, its cache takes most of the machine's memory.
    sizes = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=256) if plan.is_dry else None
    sampling = GenerationConfig(do_sample=True, eos_token_id=-1, **settings)
    manager = model.init_continuous_batching(sampling, continuous_batching_config=sizes)
    manager.warmup()
    manager.start()

    def run(workload: Workload, patience: float) -> float | None:
        start = time.perf_counter()
        for job in workload.jobs:
            manager.add_request(job.prompt, max_new_tokens=job.max_tokens)
        results = []
        while len(results) < len(workload.jobs):
            if time.perf_counter() - start > patience:
                return None
            if result := manager.get_result(timeout=0.1):
                results.append(result)
            elif not manager.is_running():
                raise BenchmarkError("its thread stopped")
        if sum(len(result.generated_tokens) for result in results) != workload.output_tokens:
            raise BenchmarkError("it wrote another number of tokens than it was asked for")
        return time.perf_counter() - start

    if run(workloads.warm_up(0), 60) is None:
        raise BenchmarkError("it did not finish warming up")
    return run(plan.batch(), patience)
