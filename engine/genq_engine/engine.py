"""The engine's step: schedule, run, record."""

import threading
import uuid
from collections.abc import Sequence
from typing import Self

import torch

from genq_engine.hardware import choose_device, size_engine
from genq_engine.intake import Intake
from genq_engine.job import Ending, Job, Update
from genq_engine.kernels import choose_kernels
from genq_engine.models.checkpoint import Checkpoint, load_checkpoint
from genq_engine.models.decoder import build_decoder
from genq_engine.models.failures import explained
from genq_engine.runner import Runner
from genq_engine.sampling.sampler import NO_TOKEN
from genq_engine.scheduling.block_pool import BlockPool
from genq_engine.scheduling.scheduler import Chunk, Room, Scheduler
from genq_engine.settings import EngineSettings
from genq_protocol import PRIORITIES, FinishReason, JobFailed, Priority, Request


class Engine:
    """One thread calls `step`. Any thread may call the rest, and none of it waits for the model."""

    def __init__(self, checkpoint: Checkpoint, scheduler: Scheduler[Job], runner: Runner):
        self.checkpoint = checkpoint
        self.scheduler = scheduler
        self.runner = runner
        self._intake = Intake(checkpoint, scheduler.pool.size * scheduler.pool.block_size)
        self._jobs: dict[str, Job] = {}
        self._updates: list[Update] = []
        self._lock = threading.Lock()

    @classmethod
    def load(cls, settings: EngineSettings) -> Self:
        """Load the model and warm it up. Raises `ModelError` if it is missing or cannot be run correctly."""
        device = choose_device(settings.device)
        if settings.threads:
            torch.set_num_threads(settings.threads)
        with explained(settings.model, settings.revision):
            checkpoint, model = load_checkpoint(settings, device)
            kernels = choose_kernels(device, model.dtype)
            decoder = build_decoder(model, kernels, checkpoint.max_context)
            sizes = size_engine(settings, decoder.layers, kernels, checkpoint.max_context)
            pool = BlockPool(sizes.blocks, kernels.block_size)
            return cls(
                checkpoint, Scheduler(pool, sizes.max_jobs, sizes.chunk_size), Runner(decoder, kernels, pool.size)
            )

    def step(self) -> None:
        with self._lock:
            chunks = self.scheduler.schedule()
            if not chunks:
                return
            work = self.runner.pack(chunks)
        tokens = iter(self.runner.run(work))
        with self._lock:
            for chunk in chunks:
                self._record(chunk, next(tokens) if chunk.samples else None)

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    @property
    def longest_job(self) -> int:
        """The most tokens that a prompt and its answer may add up to."""
        return self._intake.longest

    def prepare(self, job_id: str, request: Request, written: Sequence[int] = ()) -> Job:
        """Tokenise and check a request, or raise `JobFailed`. `written` is the output to continue from."""
        return self._intake.prepare(job_id, request, written)

    def add(self, job: Job) -> None:
        with self._lock:
            if self._jobs.setdefault(job.id, job) is not job:
                raise ValueError(f"The engine already has a job with the id {job.id!r}.")
            self.scheduler.add(job)

    def cancel(self, job_id: str, reason: FinishReason = "cancelled") -> bool:
        """End a job now, even in the middle of a step. False if it had already ended.

        Its blocks can be freed at once: the running step may still write to them, but they are not cached
        and nobody is given them before the next step is scheduled.
        """
        with self._lock:
            job = self._jobs.get(job_id)
            if job:
                self._end(job, Update(job_id), reason)
            return job is not None

    def take_updates(self) -> list[Update]:
        with self._lock:
            updates, self._updates = self._updates, []
            return updates

    def room(self, priority: Priority) -> Room:
        with self._lock:
            return self.scheduler.room(PRIORITIES.index(priority))

    def _record(self, chunk: Chunk[Job], token_id: int | None) -> None:
        job, update = chunk.job, Update(chunk.job.id)
        if not job.running:  # Cancelled while the model ran.
            return
        if token_id == NO_TOKEN:
            self._isolate_or_fail(job)
            return
        self.scheduler.pool.mark_written(job.sequence, chunk.length)
        if job.prefilled < job.sequence.computed <= job.prompt_tokens:
            update.prefilled = job.prefilled = job.sequence.computed
        if token_id is not None:
            update.token_ids.append(token_id)
            update.text, reason = job.append(token_id)
            if reason:
                self._end(job, update, reason)
                return
        if update.token_ids or update.prefilled:
            self._updates.append(update)

    def _isolate_or_fail(self, job: Job) -> None:
        """A NaN can reach earlier tokens of its chunk, and so a prefix that other jobs share.

        A job is therefore blamed only once it has made the NaN again from blocks that are all its own.
        """
        if job.isolated:
            self._end(job, Update(job.id), JobFailed("non_finite_logits", "The model's logits were NaN or infinite."))
        else:
            self.scheduler.pool.release(job.sequence)
            job.sequence.cache_scope, job.isolated = uuid.uuid4().hex, True
        self.scheduler.pool.forget_idle()

    def _end(self, job: Job, update: Update, ending: Ending) -> None:
        update.text += job.output.finish()
        update.ending = "stop" if ending == "length" and job.output.stopped else ending
        self._updates.append(update)
        self.scheduler.remove(job)
        del self._jobs[job.id]
