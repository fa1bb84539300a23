"""The jobs that every target is given."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

# Every value is spelt out, because each server has its own defaults.
SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.0}

# Ordinary tokens in any common vocabulary: special ones sit at its start or its end.
TOKEN_IDS = range(1_000, 30_000)


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    max_tokens: int


@dataclass(frozen=True)
class Workload:
    jobs: list[Job]
    at_once: int

    @property
    def output_tokens(self) -> int:
        return sum(job.max_tokens for job in self.jobs)

    def first(self, count: int | None) -> Self:
        return replace(self, jobs=self.jobs[:count])


def random_tokens(rng: random.Random, count: int) -> list[int]:
    return rng.choices(TOKEN_IDS, k=count)


def _single(rng: random.Random) -> Workload:
    return Workload([Job(random_tokens(rng, 128), 128) for _ in range(3)], at_once=1)


def _batch(rng: random.Random) -> Workload:
    # Only the tokens change with the seed, so that every round is the same amount of work.
    lengths = [32 + round(index * (224 - 32) / 63) for index in range(64)]
    order = random.Random(0)
    shapes = zip(order.sample(lengths, 64), order.sample(lengths, 64), strict=True)
    return Workload([Job(random_tokens(rng, prompt), output) for prompt, output in shapes], at_once=64)


def _shared(rng: random.Random) -> Workload:
    prefix = random_tokens(rng, 1024)
    return Workload([Job(prefix + random_tokens(rng, 32), 64) for _ in range(64)], at_once=64)


def _long(rng: random.Random) -> Workload:
    return Workload([Job(random_tokens(rng, 4096), 16)], at_once=1)


WORKLOADS: dict[str, Callable[[random.Random], Workload]] = {
    "single": _single,
    "batch": _batch,
    "shared": _shared,
    "long": _long,
}

# Nearly all prefill, so output tokens a second would say little.
SHOWN_IN_SECONDS = {"long"}


def build(name: str, seed: int, round_number: int) -> Workload:
    """No two rounds or workloads have a prefix in common, so none finds a warm cache."""
    return WORKLOADS[name](random.Random(f"{seed} {name} {round_number}"))


def warm_up(seed: int) -> Workload:
    """Runs prefill, batched decode and lone decode once, for targets that compile on first use."""
    rng = random.Random(f"{seed} warm-up")
    return Workload([Job(random_tokens(rng, 64), output) for output in (4, 8, 8, 16)], at_once=4)
