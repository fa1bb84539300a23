"""Runs each workload on each target, and checks that each did the work."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.errors import BenchmarkError
from benchmarks.freezer import Freezer
from benchmarks.targets.base import Target, TokenCounts
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Timing:
    seconds: float
    output_tokens: int

    @property
    def rate(self) -> float:
        return self.output_tokens / self.seconds


# By workload, then by target: one timing for each round.
Timings = dict[str, dict[str, list[Timing]]]


def measure(target: Target, workload: Workload) -> Timing:
    workload = workload.first(target.job_limit)
    start = time.perf_counter()
    counts = target.run(workload)
    seconds = time.perf_counter() - start
    for number, (job, counted) in enumerate(zip(workload.jobs, counts, strict=True), start=1):
        asked = TokenCounts(len(job.prompt), job.max_tokens)
        if counted != asked:
            raise BenchmarkError(
                f"{target.name}: job {number} read {counted.prompt} tokens and wrote {counted.output}, "
                f"but should have read {asked.prompt} and written {asked.output}"
            )
    return Timing(seconds, workload.output_tokens)


def run_rounds(
    targets: Sequence[Target],
    names: Sequence[str],
    rounds: int,
    warm_up: Workload,
    build: Callable[[str, int], Workload],
    freezer: Freezer,
) -> Timings:
    """`build` makes a workload from its name and the round's number."""
    for target in targets:
        with freezer.thawed(target.name):
            measure(target, warm_up)
    timings: Timings = {name: {target.name: [] for target in targets} for name in names}
    for number in range(rounds):
        # A machine's speed drifts, so targets run back to back and each round starts with a different one.
        first = number % len(targets)
        for name in names:
            workload = build(name, number)
            for target in [*targets[first:], *targets[:first]]:
                with freezer.thawed(target.name):
                    timing = measure(target, workload)
                timings[name][target.name].append(timing)
                figures = f"{timing.seconds:.2f} s, {timing.rate:.1f} tokens/s"
                print(f"round {number + 1}, {name}, {target.name}: {figures}", file=sys.stderr)
    return timings
