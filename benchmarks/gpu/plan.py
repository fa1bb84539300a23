"""What is run: on a card, or at tiny sizes on the CPU, where the figures mean nothing."""

import random
from typing import NamedTuple

from benchmarks.gpu.shapes import SHAPES, TINY, Shape
from benchmarks.workloads import Job, Workload, random_tokens


class Plan(NamedTuple):
    device: str
    shapes: dict[str, Shape]
    jobs: int
    shortest: int
    longest: int
    prefill: int
    cancel_tries: int
    square: int  # The side of the matrices that measure the card's rate.

    @property
    def is_dry(self) -> bool:
        return self.device == "cpu"

    def batch(self) -> Workload:
        rng = random.Random("batch")
        lengths = [rng.choices(range(self.shortest, self.longest + 1), k=2) for _ in range(self.jobs)]
        return Workload([Job(random_tokens(rng, prompt), output) for prompt, output in lengths], self.jobs)

    def long_prompts(self) -> Workload:
        rng = random.Random("prefill")
        return Workload([Job(random_tokens(rng, self.prefill), 1) for _ in range(3)], at_once=1)


FULL = Plan("cuda", SHAPES, jobs=256, shortest=100, longest=1024, prefill=8192, cancel_tries=10, square=8192)
DRY = Plan("cpu", {"tiny": TINY}, jobs=4, shortest=4, longest=24, prefill=160, cancel_tries=1, square=256)
