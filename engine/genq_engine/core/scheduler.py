"""Chooses the tokens of each step: one for every decoding job, plus a chunk of prompts."""

import math
from bisect import insort
from dataclasses import dataclass
from itertools import count
from typing import Generic, TypeVar

from genq_engine.core.block_pool import BlockPool, Prefixes, PrefixKey
from genq_engine.core.sequence import Sequence
from genq_engine.interface import Room
from genq_protocol.priorities import LowPriorityShare

FOREMOST = -1  # A rank above every priority, which no other job can be promoted to.
_PRICE_BESIDE_URGENT = 4  # While a more urgent job runs, a prompt's chunks are divided by this.
_STEPS_BEFORE_PASSING = 8  # A job that has not fitted for this many steps lets later jobs start before it.
_MOST_PASSED = 8  # The most jobs that can be passed at once. Each costs a prefix lookup in every step.


@dataclass(eq=False, kw_only=True)
class Schedulable:
    """The unit that is admitted, preempted and freed."""

    sequences: list[Sequence]  # The prompt's, then the negative prompt's under guidance.
    rank: int  # Lower runs first.
    arrival: int = 0
    cached_tokens: int | None = None  # How many tokens the prefix cache gave it when it was first admitted.
    blocked_steps: int = 0  # How many steps in a row it was next to start and did not fit.

    @property
    def sequence(self) -> Sequence:
        return self.sequences[0]

    @property
    def pending(self) -> int:
        return sum(sequence.pending for sequence in self.sequences)

    @property
    def running(self) -> bool:
        return bool(self.sequence.blocks)

    @property
    def may_be_passed(self) -> bool:
        return self.blocked_steps >= _STEPS_BEFORE_PASSING

    @property
    def decoding(self) -> bool:
        return self.running and self.pending == len(self.sequences)


JobT = TypeVar("JobT", bound=Schedulable)


@dataclass(slots=True)
class Chunk(Generic[JobT]):
    """The tokens that one step computes for a job."""

    job: JobT
    lengths: list[int]  # How many, for each of its sequences.
    samples: bool  # Whether it reaches the end of every sequence, so that the next token can be sampled.

    @classmethod
    def of(cls, job: JobT, budget: int) -> "Chunk[JobT]":
        """The sampler needs the last logits of all the sequences at once. So their last tokens share a chunk.

        Together, those tokens take only one from the budget.
        """
        lengths = []
        for sequence in job.sequences:
            lengths.append(min(sequence.pending - 1, budget))
            budget -= lengths[-1]
        if not budget:
            return cls(job, lengths, samples=False)
        return cls(job, [length + 1 for length in lengths], samples=True)


class Scheduler(Generic[JobT]):
    def __init__(self, pool: BlockPool, max_jobs: int, chunk_size: int, max_scored: int, break_even: int) -> None:
        self.pool = pool
        self.max_jobs = max_jobs
        self.chunk_size = chunk_size
        self.max_scored = max_scored  # The most prompt tokens that get logits in one step. Each row is large.
        self.break_even = break_even  # The context length at which attention costs as much as the matrix products.
        self.jobs: list[JobT] = []  # Running and waiting, most urgent first.
        self.preemptions = 0
        self._arrivals = count()
        self._low_priority_share = LowPriorityShare()
        self._short_prompts_first = False

    def keep_place(self) -> int:
        return next(self._arrivals)

    def add(self, job: JobT, arrival: int | None = None) -> None:
        job.arrival = self.keep_place() if arrival is None else arrival
        insort(self.jobs, job, key=_urgency)

    def remove(self, job: JobT) -> None:
        self.jobs.remove(job)
        self.release(job)

    def rerank(self, job: JobT, rank: int) -> None:
        job.rank = rank
        self.jobs.sort(key=_urgency)

    def release(self, job: JobT) -> None:
        for sequence in job.sequences:
            self.pool.release(sequence)

    def mark_written(self, chunk: Chunk[JobT]) -> None:
        for sequence, length in zip(chunk.job.sequences, chunk.lengths, strict=True):
            self.pool.mark_written(sequence, length)

    def schedule(self) -> list[Chunk[JobT]]:
        """The next step's chunks. There is at least one if there are jobs, provided that each fits the pool alone."""
        running = [job for job in self.jobs if job.running]
        self._grow(running)
        prefills = self._plan_prefills(running)
        decodes = {job: Chunk.of(job, 1) for job in running if job.decoding}
        return list((decodes | prefills).values())

    def room(self, rank: int, arrival: int | None = None) -> Room:
        """The room for a job that would be added with this rank and arrival."""
        urgency = rank, math.inf if arrival is None else arrival
        ahead = [job for job in self.jobs if _urgency(job) < urgency]
        blocks = self.pool.free if len(ahead) == len(self.jobs) else self.pool.size - len(_blocks_of(ahead))
        blocks -= _spare_blocks(ahead)
        # One chunk for the step that may be running, and one so that the step after it is full.
        prefill = 2 * self.chunk_size
        for job in ahead:
            if job.may_be_passed and arrival is None:
                continue
            if not job.running:
                prefixes = self._cached_prefixes(job)
                blocks -= self.pool.cost_to_start(prefixes)
                cached_blocks = sum(map(len, prefixes.values()))
                prefill -= job.pending - cached_blocks * self.pool.block_size
            elif not (job.decoding or self._is_long(job)):
                prefill -= job.pending
        tokens = blocks * self.pool.block_size
        if any(map(self._is_long, ahead)):  # Only short prompts could start beside a long one.
            tokens = min(tokens, self.chunk_size)
            prefill -= self.chunk_size
        return Room(self.max_jobs - len(ahead), tokens, prefill)

    def _grow(self, running: list[JobT]) -> None:
        """Find a slot for each running job's newest token, and preempt the least urgent jobs if there is none."""
        for job in running:
            for sequence in job.sequences:
                while job.running and self.pool.cost_to_grow(sequence) > self.pool.free:
                    self._preempt_last(running)
                if job.running:
                    self.pool.grow(sequence)

    def _plan_prefills(self, running: list[JobT]) -> dict[JobT, Chunk[JobT]]:
        chunks: dict[JobT, Chunk[JobT]] = {}
        being_written: set[PrefixKey] = set()
        budget = self.chunk_size
        scoring_budget = self.max_scored
        admitting = True
        passed = 0
        never_admitted = [job for job in self.jobs if job.cached_tokens is None]
        for job in self._prefill_order():
            if budget <= 0:
                break
            scoring = bool(job.sequence.unscored)
            if job.decoding or (scoring and scoring_budget <= 0):
                continue
            if not job.running:
                if not admitting:
                    continue
                prefixes = self._cached_prefixes(job)
                if not being_written.isdisjoint(self._next_reusable_keys(prefixes)):
                    continue  # A step from now, another job will have computed more of this prompt.
                if not self._admit(job, prefixes, running):
                    # Jobs that pass this one cannot starve it: they are preempted as soon as that makes it fit.
                    if passed < _MOST_PASSED and len(running) < self.max_jobs:
                        job.blocked_steps += 1
                    admitting = job.may_be_passed
                    passed += 1
                    continue
            price = self._token_price(job, running)
            affordable = max(1, budget // price)
            if scoring:
                affordable = min(affordable, scoring_budget)
            chunk = chunks[job] = Chunk.of(job, affordable)
            for sequence in job.sequences:
                being_written.add(self.pool.key(sequence, sequence.blocks, sequence.shared_blocks))
            budget -= price * sum(chunk.lengths)
            if scoring:
                scoring_budget -= chunk.lengths[0]
        # Promotion comes last, or a promoted job could preempt one that already has a chunk.
        for job in never_admitted:
            if job.running:
                self._promote_overtaken(job)
        return {job: chunk for job, chunk in chunks.items() if job.running}

    def _prefill_order(self) -> list[JobT]:
        """In every other step, a long prompt lets short ones of its rank go first."""
        self._short_prompts_first = not self._short_prompts_first
        if not self._short_prompts_first or not any(map(self._is_long, self.jobs)):
            return list(self.jobs)
        return sorted(self.jobs, key=lambda job: (job.rank, job.pending > self.chunk_size))

    def _is_long(self, job: JobT) -> bool:
        return job.running and job.pending > 2 * self.chunk_size

    def _token_price(self, job: JobT, running: list[JobT]) -> int:
        """How much of the budget each of a prompt's tokens takes. A higher price keeps steps short for other jobs."""
        if len(running) == 1:
            return 1
        relative_cost = 1 + job.sequence.computed // self.break_even
        price = 1 << (relative_cost.bit_length() - 1)  # Rounded down to a power of two.
        return price * _PRICE_BESIDE_URGENT if running[0].rank < job.rank else price

    def _cached_prefixes(self, job: JobT) -> Prefixes:
        return {sequence: self.pool.cached_prefix(sequence) for sequence in job.sequences}

    def _next_reusable_keys(self, prefixes: Prefixes) -> list[PrefixKey]:
        return [
            self.pool.key(sequence, prefix, len(prefix))
            for sequence, prefix in prefixes.items()
            if sequence.reusable >= (len(prefix) + 1) * self.pool.block_size
        ]

    def _admit(self, job: JobT, prefixes: Prefixes, running: list[JobT]) -> bool:
        if not self._fits(prefixes, running):
            staying = [other for other in running if _urgency(other) < _urgency(job)]
            if len(staying) == len(running) or not self._would_fit_beside(prefixes, staying):
                return False
            while not self._fits(prefixes, running):
                self._preempt_last(running)
        self.pool.start(prefixes)
        job.blocked_steps = 0
        insort(running, job, key=_urgency)
        if job.cached_tokens is None:
            job.cached_tokens = job.sequence.computed
        return True

    def _fits(self, prefixes: Prefixes, running: list[JobT]) -> bool:
        needed = self.pool.cost_to_start(prefixes) + _spare_blocks(running)
        return len(running) < self.max_jobs and needed <= self.pool.free

    def _would_fit_beside(self, prefixes: Prefixes, staying: list[JobT]) -> bool:
        """Whether the job would fit if every job but those in `staying` were preempted."""
        held = _blocks_of(staying)
        needed = len(held) + _spare_blocks(staying)
        for sequence, prefix in prefixes.items():
            needed += self.pool.blocks_for(sequence) - len(held.intersection(prefix))
        return len(staying) < self.max_jobs and needed <= self.pool.size

    def _preempt_last(self, running: list[JobT]) -> None:
        self.release(running.pop())
        self.preemptions += 1

    def _promote_overtaken(self, admitted: JobT) -> None:
        """Every so often, the oldest job held up by more urgent ones joins their rank, so none starves."""
        if admitted.rank == FOREMOST:
            return
        overtaken = [job for job in self.jobs if job.rank > admitted.rank and not job.decoding]
        if overtaken and self._low_priority_share.is_due:
            self._low_priority_share.note_served()
            self.rerank(min(overtaken, key=lambda job: job.arrival), admitted.rank)
        elif overtaken:
            self._low_priority_share.note_urgent_starts()


def _blocks_of(jobs: list[JobT]) -> set[int]:
    return {block for job in jobs for sequence in job.sequences for block in sequence.blocks}


def _spare_blocks(jobs: list[JobT]) -> int:
    """One block for each sequence to grow into, so that a newcomer is not preempted straight away."""
    return sum(len(job.sequences) for job in jobs)


def _urgency(job: Schedulable) -> tuple[int, int]:
    return job.rank, job.arrival
