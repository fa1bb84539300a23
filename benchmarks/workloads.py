"""The jobs that every target is given."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from benchmarks import texts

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


def _single(rng: random.Random, jobs: int = 3) -> Workload:
    return Workload([Job(random_tokens(rng, 128), 128) for _ in range(jobs)], at_once=1)


def _batch(rng: random.Random, jobs: int = 64, longest_prompt: int = 224, longest_output: int = 224) -> Workload:
    # Only the tokens change with the seed, so that every round is the same amount of work.
    order = random.Random(0)

    def lengths(longest: int) -> list[int]:
        return order.sample([32 + round(index * (longest - 32) / (jobs - 1)) for index in range(jobs)], jobs)

    shapes = zip(lengths(longest_prompt), lengths(longest_output), strict=True)
    return Workload([Job(random_tokens(rng, prompt), output) for prompt, output in shapes], at_once=jobs)


def _shared(rng: random.Random, jobs: int = 64, output: int = 64) -> Workload:
    prefix = random_tokens(rng, 1024)
    return Workload([Job(prefix + random_tokens(rng, 32), output) for _ in range(jobs)], at_once=jobs)


def _long(rng: random.Random, prompt: int = 4096) -> Workload:
    return Workload([Job(random_tokens(rng, prompt), 16)], at_once=1)


def _short(rng: random.Random) -> Workload:
    return Workload([Job(random_tokens(rng, 5), 3) for _ in range(200)], at_once=50)


def _long_context(rng: random.Random) -> Workload:
    return Workload([Job(random_tokens(rng, 1100), 200) for _ in range(3)], at_once=3)


WORKLOADS: dict[str, Callable[[random.Random], Workload]] = {
    "single": _single,
    "batch": _batch,
    "shared": _shared,
    "long": _long,
    "short": _short,
    "deep": _long_context,
}

# For a model that is large for its hardware.
SMALLER_WORKLOADS = WORKLOADS | {
    "single": partial(_single, jobs=1),
    "batch": partial(_batch, jobs=32, longest_prompt=128, longest_output=96),
    "shared": partial(_shared, jobs=32, output=32),
    "long": partial(_long, prompt=2048),
}


def _edit(encode: Callable[..., list[int]]) -> Workload:
    jobs = []
    for instruction, text in texts.EDITS:
        begun = text[: text.index(" ", 12)]
        prompt = encode(f"{instruction}\n\n{text}", begun)
        # As long as the text, so that the model does not go on to loop.
        jobs.append(Job(prompt, len(encode(f"{instruction}\n\n{text}", text)) - len(prompt)))
    return Workload(jobs, at_once=1)


def _prose(encode: Callable[..., list[int]]) -> Workload:
    return Workload([Job(encode(question), 128) for question in texts.QUESTIONS], at_once=1)


# These run with speculation. Random tokens make a model loop, which would flatter it.
TEXT_WORKLOADS: dict[str, Callable[[Callable[..., list[int]]], Workload]] = {"edit": _edit, "prose": _prose}

# Nearly all prefill, so output tokens a second would say little.
SHOWN_IN_SECONDS = {"long"}


def build(name: str, seed: int, round_number: int, model: str = "", smaller: bool = False) -> Workload:
    """No two rounds or workloads have a prefix in common, so none finds a warm cache."""
    rng = random.Random(f"{seed} {name} {round_number}")
    if name in WORKLOADS:
        return (SMALLER_WORKLOADS if smaller else WORKLOADS)[name](rng)
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)  # AutoTokenizer does not follow tokenizer.json.
    ticket = rng.randrange(10**5, 10**6)

    def encode(question: str, answer_begun: str = "") -> list[int]:
        chat = [{"role": "system", "content": f"Ticket {ticket}."}, {"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return tokenizer.encode(text + answer_begun, add_special_tokens=False)

    return TEXT_WORKLOADS[name](encode)


def warm_up(seed: int) -> Workload:
    """Runs prefill, batched decode and lone decode once, for targets that compile on first use."""
    rng = random.Random(f"{seed} warm-up")
    return Workload([Job(random_tokens(rng, 64), output) for output in (4, 8, 8, 16)], at_once=4)
