"""The step loop: schedule, execute, record."""

import threading
import uuid
from collections.abc import Iterator

from genq_engine.core.job import Job
from genq_engine.core.overlap import Overlap
from genq_engine.core.plan import Executor, Plan, ResultEntry, StepResult
from genq_engine.core.scheduler import FOREMOST, Chunk, Scheduler
from genq_engine.core.speculation.draft import Draft
from genq_engine.core.speculation.speculator import Speculator
from genq_engine.interface import Ending, Room, Stats, Update
from genq_protocol import PRIORITIES, FinishReason, JobFailed, Priority


class StepLoop:
    """The part of `Backend` that needs no model. A test or a benchmark may replace `executor` between steps.

    The lock guards the jobs, the scheduler and the updates. It is never held while a model runs.
    """

    def __init__(
        self,
        scheduler: Scheduler[Job],
        executor: Executor,
        speculator: Speculator | None = None,
        overlaps: bool = False,
    ) -> None:
        self.scheduler = scheduler
        self.executor = executor
        self.jobs: dict[str, Job] = {}
        self.speculator = speculator or Speculator(scheduler.pool)
        self._overlap = Overlap(scheduler, self.speculator, overlaps)
        self._updates: list[Update] = []
        self._lock = threading.RLock()
        self._only_id: str | None = None  # Set by `run_only`.
        self._rank_to_restore = 0  # That job's own rank, which `FOREMOST` replaces while it runs alone.

    def step(self) -> None:
        """With overlap, a step's updates usually come from the next call."""
        chunks, drafts = self._schedule()
        self.speculator.fill(drafts, chunks)
        for result in self._execute(self._plan(chunks, drafts)):
            self._record(result)
        self.speculator.learn(drafts, chunks)

    def _schedule(self) -> tuple[list[Chunk[Job]], list[Draft]]:
        with self._lock:
            chunks = [chunk for chunk in self.scheduler.schedule() if self._may_run(chunk.job)]
            candidates = self.speculator.candidates(chunks)
            should_draft = candidates and self._overlap.allows_drafts(candidates)
            return chunks, self.speculator.plan(candidates, chunks) if should_draft else []

    def _plan(self, chunks: list[Chunk[Job]], drafts: list[Draft]) -> Plan:
        with self._lock:
            not_cancelled = [chunk for chunk in chunks if chunk.job.running]
            return Plan.of(not_cancelled, {draft.job: draft.token_ids for draft in drafts})

    def _execute(self, plan: Plan) -> Iterator[StepResult]:
        """The caller must record each result before it takes the next, so that samplers see a job's whole text."""
        logits = self.executor.forward(plan) if plan.entries else None

        if previous := self._overlap.take_in_flight():
            self.executor.collect(previous)
            yield previous

        entries = [entry for entry in plan.entries if entry.job.running]
        while entries:  # Once, and then again for the jobs whose drafts were right.
            result = self.executor.sample(logits, entries)
            with self._lock:
                if self._overlap.defer(result):
                    return
            self.executor.collect(result)
            yield result
            entries = self.speculator.verify(result)

    def _record(self, result: StepResult) -> None:
        with self._lock:
            for outcome in result:
                job = outcome.planned.job
                if self.jobs.get(job.id) is job:  # Otherwise it was cancelled while the model ran.
                    self._record_for(job, outcome)

    @property
    def busy(self) -> bool:
        return bool(self.jobs) if self._only_id is None else self._only_id in self.jobs

    @property
    def has_milestone(self) -> bool:
        with self._lock:
            return any(update.prefilled or update.ending for update in self._updates)

    def stats(self) -> Stats:
        pool = self.scheduler.pool
        return Stats(
            jobs=len(self.jobs),
            cache_use=1 - pool.free / pool.size,
            preemptions=self.scheduler.preemptions,
            drafted_tokens=self.speculator.drafted_tokens,
            accepted_tokens=self.speculator.accepted_tokens,
        )

    def room(self, priority: Priority, arrival: int | None = None) -> Room:
        with self._lock:
            return self.scheduler.room(PRIORITIES.index(priority), arrival)

    def keep_place(self) -> int:
        with self._lock:
            return self.scheduler.keep_place()

    def add_job(self, job: Job, arrival: int | None = None) -> None:
        with self._lock:
            self.jobs[job.id] = job
            if job.id == self._only_id:
                self._rank_to_restore = job.rank
                job.rank = FOREMOST
            self.scheduler.add(job, arrival)

    def take_updates(self) -> list[Update]:
        with self._lock:
            updates, self._updates = self._updates, []
            return updates

    def cancel(self, job_id: str, reason: FinishReason = "cancelled") -> bool:
        # The job's blocks can be freed at once, although a running step may still write to them. They are given to
        # no other job until the next step is scheduled, and the device runs steps in order.
        with self._lock:
            job = self.jobs.get(job_id)
            if job:
                self._end(job, Update(job_id), reason)
            return job is not None

    def run_only(self, job_id: str | None) -> None:
        with self._lock:
            if job := self.jobs.get(self._only_id or ""):
                self.scheduler.rerank(job, self._rank_to_restore)
            self._only_id = job_id

    def _may_run(self, job: Job) -> bool:
        return self._only_id in (None, job.id) and not job.awaits_last_token

    def _record_for(self, job: Job, outcome: ResultEntry) -> None:
        entry = outcome.planned
        job.stop_awaiting()
        if outcome.met_nan:
            self._isolate_or_fail(job)
            return
        if not entry.is_written:
            self.scheduler.mark_written(entry.chunk)

        update = Update(job.id)
        job.note_prefill(update, entry.computed, outcome.prompt_logprobs)
        ending: Ending | None = outcome.failure
        if outcome.token_id is not None:
            ending = job.note_draw(update, outcome.token_id, outcome.probability, outcome.logprob)
        elif entry.chunk.samples and not job.max_tokens:  # It only scores its prompt.
            ending = "length"

        if ending:
            self._end(job, update, ending)
        elif update.token_ids or update.prefilled:
            self._updates.append(update)

    def _isolate_or_fail(self, job: Job) -> None:
        """A NaN can spread to earlier tokens of its chunk, and so into a prefix that other jobs share.

        So the job first starts again outside the prefix cache. It fails only if it meets a NaN there too.
        """
        if job.isolated:
            self._end(job, Update(job.id), JobFailed("non_finite_logits", "The model's logits were NaN or infinite."))
        else:
            self.scheduler.release(job)
            job.isolated = True
            for sequence in job.sequences:
                sequence.cache_scope = uuid.uuid4().hex
        self.scheduler.pool.forget_idle()

    def _end(self, job: Job, update: Update, ending: Ending) -> None:
        job.note_ending(update, ending)
        self._updates.append(update)
        self.scheduler.remove(job)
        del self.jobs[job.id]
