"""Chooses the tokens of each step: one for every decoding job, plus a chunk of prompts."""

from bisect import insort
from dataclasses import dataclass
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from genq_engine.scheduling.block_pool import BlockPool, PrefixKey
from genq_engine.scheduling.sequence import Sequence
from genq_protocol.request import LOW_PRIORITY_TURN


@dataclass(eq=False, kw_only=True)
class Schedulable:
    """The unit that is admitted, preempted and freed."""

    sequence: Sequence
    rank: int  # Lower runs first.
    arrival: int = 0
    cached_tokens: int | None = None  # Set when first admitted.

    @property
    def running(self) -> bool:
        return bool(self.sequence.blocks)

    @property
    def decoding(self) -> bool:
        return self.running and self.sequence.pending == 1


JobT = TypeVar("JobT", bound=Schedulable)


@dataclass(frozen=True, slots=True)
class Chunk(Generic[JobT]):
    """The next `length` tokens of a job. The chunk that reaches its last token yields a new one."""

    job: JobT
    length: int
    samples: bool


class Room(NamedTuple):
    """What more could start now, at some priority. Less urgent work counts as room: it can be preempted."""

    jobs: int
    cache_tokens: int
    prefill_tokens: int

    @property
    def is_open(self) -> bool:
        return self.jobs > 0 and self.prefill_tokens > 0


class Scheduler(Generic[JobT]):
    def __init__(self, pool: BlockPool, max_jobs: int, chunk_size: int) -> None:
        self.pool = pool
        self.max_jobs = max_jobs
        self.chunk_size = chunk_size
        self.jobs: list[JobT] = []  # Running and waiting, most urgent first.
        self.preemptions = 0
        self._arrivals = count()
        self._overtakes = 0

    def add(self, job: JobT) -> None:
        job.arrival = next(self._arrivals)
        insort(self.jobs, job, key=_urgency)

    def remove(self, job: JobT) -> None:
        self.jobs.remove(job)
        self.pool.release(job.sequence)

    def schedule(self) -> list[Chunk[JobT]]:
        """Never empty while there are jobs, provided that each fits the pool alone."""
        running = [job for job in self.jobs if job.running]
        self._grow(running)
        prefills = self._plan_prefills(running)
        lengths = {job: 1 for job in running if job.decoding} | prefills
        return [Chunk(job, length, length == job.sequence.pending) for job, length in lengths.items()]

    def room(self, rank: int) -> Room:
        ahead = [job for job in self.jobs if job.rank <= rank]
        blocks = self.pool.free if len(ahead) == len(self.jobs) else self.pool.size - len(_blocks_of(ahead))
        blocks -= len(ahead)
        # One chunk for the step that may be running, and one so that the step after it is full.
        prefill = 2 * self.chunk_size
        for job in ahead:
            if not job.running:
                prefix = self.pool.cached_prefix(job.sequence)
                blocks -= self.pool.cost_to_start(job.sequence, prefix)
                prefill -= job.sequence.pending - len(prefix) * self.pool.block_size
            elif not job.decoding:
                prefill -= job.sequence.pending
        return Room(self.max_jobs - len(ahead), blocks * self.pool.block_size, prefill)

    def _grow(self, running: list[JobT]) -> None:
        """Find a slot for each running job's newest token, at the cost of the least urgent jobs."""
        for job in running:
            while job.running and self.pool.cost_to_grow(job.sequence) > self.pool.free:
                self._preempt_last(running)
            if job.running:
                self.pool.grow(job.sequence)

    def _plan_prefills(self, running: list[JobT]) -> dict[JobT, int]:
        lengths: dict[JobT, int] = {}
        being_written: set[PrefixKey] = set()
        budget, admitting = self.chunk_size, True
        new = [job for job in self.jobs if job.cached_tokens is None]
        for job in list(self.jobs):
            sequence = job.sequence
            if not budget:
                break
            if job.decoding or not (job.running or admitting):
                continue
            if not job.running:
                prefix = self.pool.cached_prefix(sequence)
                reusable = sequence.pending > (len(prefix) + 1) * self.pool.block_size
                if reusable and self.pool.key(sequence, prefix, len(prefix)) in being_written:
                    continue  # A step from now, another job will have computed more of this prompt.
                # Nothing passes a job that does not fit, or a long prompt could wait for ever.
                if not (admitting := self._admit(job, prefix, running)):
                    continue
            being_written.add(self.pool.key(sequence, sequence.blocks, sequence.shared_blocks))
            lengths[job] = min(sequence.pending, budget)
            budget -= lengths[job]
        for job in new:  # Only now: a promoted job could preempt one that already has a chunk.
            if job.running:
                self._promote_overtaken(job)
        return lengths

    def _admit(self, job: JobT, prefix: list[int], running: list[JobT]) -> bool:
        if not self._fits(job, prefix, running):
            staying = [other for other in running if other.rank <= job.rank]
            if len(staying) == len(running) or not self._would_fit_beside(job, prefix, staying):
                return False
            while not self._fits(job, prefix, running):
                self._preempt_last(running)
        self.pool.start(job.sequence, prefix)
        insort(running, job, key=_urgency)
        if job.cached_tokens is None:
            job.cached_tokens = job.sequence.computed
        return True

    def _fits(self, job: JobT, prefix: list[int], running: list[JobT]) -> bool:
        # A spare block for each running job keeps the newcomer from being preempted straight away.
        needed = self.pool.cost_to_start(job.sequence, prefix) + len(running)
        return len(running) < self.max_jobs and needed <= self.pool.free

    def _would_fit_beside(self, job: JobT, prefix: list[int], staying: list[JobT]) -> bool:
        """`_fits`, if every other job were preempted."""
        needed = len(_blocks_of(staying).union(prefix)) + self.pool.blocks_for(job.sequence) - len(prefix)
        return len(staying) < self.max_jobs and needed + len(staying) <= self.pool.size

    def _preempt_last(self, running: list[JobT]) -> None:
        self.pool.release(running.pop().sequence)
        self.preemptions += 1

    def _promote_overtaken(self, admitted: JobT) -> None:
        """Every so often, the oldest job held up by more urgent ones joins their rank, so none starves."""
        overtaken = [job for job in self.jobs if job.rank > admitted.rank and not job.decoding]
        self._overtakes += bool(overtaken)
        if self._overtakes == LOW_PRIORITY_TURN:
            self._overtakes = 0
            min(overtaken, key=lambda job: job.arrival).rank = admitted.rank
            self.jobs.sort(key=_urgency)


def _blocks_of(jobs: list[JobT]) -> set[int]:
    return {block for job in jobs for block in job.sequence.blocks}


def _urgency(job: Schedulable) -> tuple[int, int]:
    return job.rank, job.arrival
