"""The timed runs. Each of genq's engine, its worker and transformers wants the whole card, so they take turns."""

import asyncio
import random
import time
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks import workloads
from benchmarks.cancel import _Trial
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


class Alone(NamedTuple):
    ceilings: Ceilings
    batch: Timing
    steps: list[Step]


class ThroughRedis(NamedTuple):
    single: Timing
    batch: Timing
    prefill_seconds: float
    cancel_seconds: list[float]


def save_and_time_engine(plan: Plan, shape: Shape, folder: Path) -> Alone:
    model, ceilings = shape.save(folder, torch.device(plan.device)), Ceilings.measure(plan.device, plan.square)
    target = EngineTarget("engine", model, "bfloat16", plan.device, speculation=False)
    measure(target, workloads.warm_up(0))
    runner, steps = target._engine.runner, []
    pack = runner.pack

    def pack_and_note(chunks, *rest):
        spans = [(chunk.job.sequence.computed, chunk.lengths[0]) for chunk in chunks]
        steps.append((spans, sum(chunk.samples for chunk in chunks)))
        return pack(chunks, *rest)

    runner.pack = pack_and_note
    timing = measure(target, plan.batch())
    return Alone(ceilings, timing, [Step.of(*step) for step in steps])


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
        return await _Trial(client, random.Random("cancel")).in_decode(plan.cancel_tries, others=plan.jobs - 1)


def time_transformers(plan: Plan, folder: str, patience: float) -> float | None:
    """Its continuous batching's seconds for the batch, or None if more than `patience`. Its thread is left running."""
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
