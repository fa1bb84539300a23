"""The engine's step: schedule, run, record."""

import threading
import uuid
from collections.abc import Callable
from typing import Self

from genq_engine.assembly import assemble
from genq_engine.core.intake import Intake
from genq_engine.core.job import Job
from genq_engine.core.scheduler import FOREMOST, Chunk, Scheduler
from genq_engine.executor.hardware import Sizes, is_device_error, use_device
from genq_engine.executor.runner import Runner
from genq_engine.executor.turn import Choice, Turn
from genq_engine.interface import Ending, EngineInfo, Prepared, Progress, Room, Stats, Update
from genq_engine.models.checkpoint import Checkpoint
from genq_engine.settings import EngineSettings
from genq_protocol import PRIORITIES, FinishReason, JobFailed, Priority, Request


class Engine:
    """The `Backend` that runs a model in this process. That interface says what each method does."""

    def __init__(self, checkpoint: Checkpoint, scheduler: Scheduler[Job], runner: Runner, sizes: Sizes) -> None:
        self._draft_budget = sizes.draft_budget  # A step of fewer is filled up with drafts.
        self._overlaps = sizes.overlaps
        self._in_flight: Choice | None = None  # The last step's, if it has yet to be recorded.
        self.checkpoint = checkpoint
        self.scheduler = scheduler
        self.runner = runner
        self.intake = Intake(checkpoint, scheduler.pool)
        self.jobs: dict[str, Job] = {}
        self.info = EngineInfo(
            revision=checkpoint.revision,
            fingerprint=checkpoint.fingerprint,
            device=str(runner.kernels.device),
            dtype=str(runner.kernels.dtype).removeprefix("torch."),
            max_jobs=scheduler.max_jobs,
            size=self.intake.capacity.size,
        )
        self._prepared: dict[str, Job] = {}
        self._updates: list[Update] = []
        self._lock = threading.Lock()
        self._only: str | None = None
        self._own_rank = 0  # That job's, for when the others go on.

    @classmethod
    def load(cls, settings: EngineSettings) -> Self:
        """Load the model and warm it up. Raises `ModelError` if it is missing or cannot be run correctly."""
        return cls(*assemble(settings))

    def step(self) -> None:
        """With overlap, a step's updates usually come with the next call, which first gives the device its work."""
        use_device(self.runner.kernels.device)
        with self._lock:
            chunks = [chunk for chunk in self.scheduler.schedule() if self._may_run(chunk.job)]
            work = self.runner.pack(chunks, self._drafts(chunks), self._in_flight) if chunks else None
        if not work:
            self._land()
            return
        logits = self.runner.forward(work)
        self._land()
        turns = [turn for turn in work.turns if turn.job.running]
        while turns:  # Once, and again for each job whose draft guessed the token that it drew.
            choice = self.runner.choose(logits, turns)
            turns = [] if self._leave_in_flight(choice) else self._settle(choice)

    @property
    def busy(self) -> bool:
        return bool(self.jobs) if self._only is None else self._only in self.jobs

    @property
    def has_milestone(self) -> bool:
        """Whether an update that is yet to be taken has a prompt's progress, which a first token does, or an ending."""
        with self._lock:
            return any(update.prefilled or update.ending for update in self._updates)

    def stats(self) -> Stats:
        pool = self.scheduler.pool
        return Stats(len(self.jobs), 1 - pool.free / pool.size, self.scheduler.preemptions)

    def is_device_error(self, error: BaseException) -> bool:
        return is_device_error(error)

    def prepare(
        self,
        job_id: str,
        request: Request,
        progress: Progress | None = None,
        abandoned: Callable[[], bool] = lambda: False,
    ) -> Prepared:
        if self.checkpoint.images:
            use_device(self.runner.kernels.device)
        job = self.intake.prepare(job_id, request, progress or Progress(), abandoned)
        self._prepared[job_id] = job
        return Prepared(job_id, job.sampling, job.prompt_tokens, job.prompt_time)

    def keep_place(self) -> int:
        """An `arrival` for a job that will be added later. It then goes before every job added from now on."""
        with self._lock:
            return self.scheduler.keep_place()

    def add(self, prepared: Prepared, arrival: int | None = None) -> None:
        with self._lock:
            if prepared.id in self.jobs:
                raise ValueError(f"The engine already has a job with the id {prepared.id!r}.")
            job = self.jobs[prepared.id] = self._prepared.pop(prepared.id)
            if job.id == self._only:
                self._own_rank, job.rank = job.rank, FOREMOST
            self.scheduler.add(job, arrival)

    def run_only(self, job_id: str | None) -> None:
        """Pause every job but this one, which is yet to be added. With None, they all go on."""
        with self._lock:
            if job := self.jobs.get(self._only or ""):
                self.scheduler.rerank(job, self._own_rank)
            self._only = job_id

    def cancel(self, job_id: str, reason: FinishReason = "cancelled") -> bool:
        """End a job now, even in the middle of a step. False if it had already ended.

        Its blocks can be freed at once: the running step may still write to them, but the device takes steps in
        order, and nobody is given them before the next step is scheduled.
        """
        with self._lock:
            self._prepared.pop(job_id, None)
            job = self.jobs.get(job_id)
            if job:
                self._end(job, Update(job_id), reason)
            return job is not None

    def take_updates(self) -> list[Update]:
        with self._lock:
            updates, self._updates = self._updates, []
            return updates

    def room(self, priority: Priority, arrival: int | None = None) -> Room:
        with self._lock:
            return self.scheduler.room(PRIORITIES.index(priority), arrival)

    def _may_run(self, job: Job) -> bool:
        return self._only in (None, job.id) and not job.awaits_last_token

    def _drafts(self, chunks: list[Chunk[Job]]) -> dict[Job, list[int]]:
        drafts: dict[Job, list[int]] = {}
        spare = self._draft_budget - sum(sum(chunk.lengths) for chunk in chunks)
        decoding = [chunk.job for chunk in chunks if chunk.job.decoding] if spare > 0 else []
        if self._overlaps and (self._in_flight or not self._worth_drafting(decoding)):
            return drafts
        for job in decoding:
            draft = job.draft(spare // (len(decoding) - len(drafts)))
            drafts[job] = draft[: self.scheduler.pool.make_room(job.sequence, len(draft), spare_blocks=len(chunks))]
            spare -= len(drafts[job])
        return drafts

    def _worth_drafting(self, jobs: list[Job]) -> bool:
        """A draft follows a job's last token, so the device must wait for the host. Half of the jobs must gain."""
        return 0 < len(jobs) < self._draft_budget and 2 * sum(bool(job.draft(1)) for job in jobs) >= len(jobs)

    def _leave_in_flight(self, choice: Choice) -> bool:
        """Let the scheduler go on as if the step had run and drawn its tokens, if nothing more hangs on it."""
        if not self._overlaps or not all(turn.can_be_assumed for turn in choice.turns):
            return False
        with self._lock:
            if self._worth_drafting([turn.job for turn in choice.drawing]):
                return False
            for turn in choice.turns:
                if turn.job.running:
                    self.scheduler.mark_written(turn.chunk)
                    turn.is_written = True
                    if turn.draws:
                        turn.job.await_token()
        self._in_flight = choice
        return True

    def _land(self) -> None:
        """It comes before the next draws are set up, so every sampler and grammar sees a job's whole text."""
        if self._in_flight:
            self._settle(self._in_flight)
            self._in_flight = None

    def _settle(self, choice: Choice) -> list[Turn]:
        """Wait for the tokens and record them. Returns the turns that drafts have earned."""
        self.runner.collect(choice)
        with self._lock:
            for turn in choice.turns:
                self._record(turn)
            return [following for turn in choice.turns if turn.job.running and (following := turn.following())]

    def _record(self, turn: Turn) -> None:
        job, update = turn.job, Update(turn.job.id)
        if self.jobs.get(job.id) is not job:  # Cancelled while the model ran.
            return
        job.stop_awaiting()
        if turn.met_nan:
            self._isolate_or_fail(job)
            return
        if not turn.is_written:
            self.scheduler.mark_written(turn.chunk)
        job.note_prefill(update, turn.computed, turn.prompt_logprobs)
        ending: Ending | None = turn.failure
        if turn.drawn:
            ending = job.note_draw(update, turn.drawn, turn.logprob)
        elif turn.chunk.samples and not job.max_tokens:
            ending = "length"
        if ending:
            self._end(job, update, ending)
        elif update.token_ids or update.prefilled:
            self._updates.append(update)

    def _isolate_or_fail(self, job: Job) -> None:
        """A NaN can reach earlier tokens of its chunk, and so a prefix that other jobs share.

        A job is therefore blamed only once it has made the NaN again from blocks that are all its own.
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
        held_back, update.ending = job.finish(ending)
        update.pieces += held_back
        update.stopped_early = job.stopped_early
        update.cached_tokens = None if job.cached_tokens is None else min(job.cached_tokens, job.prompt_tokens)
        if update.token_ids and job.completion_tokens == job.max_tokens and not isinstance(ending, JobFailed):
            update.needs = job.needs_to_go_on
        self._updates.append(update)
        self.scheduler.remove(job)
        del self.jobs[job.id]
