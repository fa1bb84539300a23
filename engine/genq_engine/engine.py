"""The engine's step: schedule, run, record."""

import threading
import uuid
from collections.abc import Callable
from typing import Self

import torch

from genq_engine.hardware import choose_device, deep_context, default_threads, size_engine
from genq_engine.intake import Intake
from genq_engine.job import Ending, Job, Progress, Update
from genq_engine.kernels import choose_kernels
from genq_engine.models.checkpoint import Checkpoint, load_checkpoint
from genq_engine.models.decoder import build_decoder
from genq_engine.models.failures import explained
from genq_engine.runner import Runner, Turn
from genq_engine.scheduling.block_pool import BlockPool
from genq_engine.scheduling.scheduler import FOREMOST, Chunk, Room, Scheduler
from genq_engine.settings import EngineSettings
from genq_protocol import PRIORITIES, FinishReason, JobFailed, Priority, Request


class Engine:
    """One thread calls `step`. Any thread may call the rest, and none of it waits for the model."""

    def __init__(self, checkpoint: Checkpoint, scheduler: Scheduler[Job], runner: Runner, cheap_tokens: int):
        """A step of fewer than `cheap_tokens` tokens is filled up with drafts."""
        self._cheap_tokens = cheap_tokens
        self.checkpoint = checkpoint
        self.scheduler = scheduler
        self.runner = runner
        self._intake = Intake(checkpoint, scheduler.pool)
        self._jobs: dict[str, Job] = {}
        self._updates: list[Update] = []
        self._lock = threading.Lock()
        self._only: str | None = None
        self._own_rank = 0  # That job's, for when the others go on.

    @classmethod
    def load(cls, settings: EngineSettings) -> Self:
        """Load the model and warm it up. Raises `ModelError` if it is missing or cannot be run correctly."""
        device = choose_device(settings.device)
        torch.set_num_threads(settings.threads or default_threads())
        with explained(settings.model, settings.revision):
            checkpoint, model = load_checkpoint(settings, device)
            kernels = choose_kernels(device, model.dtype)
            weights = model.num_parameters(exclude_embeddings=True)
            decoder = build_decoder(model, kernels, checkpoint.max_context)
            if checkpoint.images:
                checkpoint.images.tower.to(device, kernels.activation_dtype)
            sizes = size_engine(settings, decoder.layers, kernels, checkpoint.max_context, checkpoint.vocabulary.size)
            pool = BlockPool(sizes.blocks, kernels.block_size)
            scheduler = Scheduler[Job](
                pool, sizes.max_jobs, sizes.chunk_size, sizes.max_scored, deep_context(weights, decoder.layers)
            )
            runner = Runner(decoder, kernels, pool.size, checkpoint.vocabulary)
            return cls(checkpoint, scheduler, runner, sizes.cheap_tokens if settings.speculation else 0)

    def step(self) -> None:
        with self._lock:
            chunks = [chunk for chunk in self.scheduler.schedule() if self._only in (None, chunk.job.id)]
            if not chunks:
                return
            work = self.runner.pack(chunks, self._drafts(chunks))
        logits, turns = self.runner.forward(work), work.turns
        while turns:  # Once, and again for each job whose draft guessed the token that it drew.
            self.runner.choose(logits, turns)
            with self._lock:
                for turn in turns:
                    self._record(turn)
                turns = [following for turn in turns if turn.job.running and (following := turn.following())]

    @property
    def busy(self) -> bool:
        return bool(self._jobs) if self._only is None else self._only in self._jobs

    @property
    def has_milestone(self) -> bool:
        """Whether an update that is yet to be taken has a prompt's progress, which a first token does, or an ending."""
        with self._lock:
            return any(update.prefilled or update.ending for update in self._updates)

    @property
    def longest_job(self) -> int:
        """The most tokens that a prompt and its answer may add up to."""
        return self._intake.longest

    def prepare(
        self,
        job_id: str,
        request: Request,
        progress: Progress | None = None,
        abandoned: Callable[[], bool] = lambda: False,
    ) -> Job:
        """Tokenise and check a request, compile its grammar and encode its images, or raise `JobFailed`.

        That can take seconds, while other jobs go on. It gives up early if `abandoned()` becomes true.
        """
        return self._intake.prepare(job_id, request, progress or Progress(), abandoned)

    def add(self, job: Job) -> None:
        with self._lock:
            if self._jobs.setdefault(job.id, job) is not job:
                raise ValueError(f"The engine already has a job with the id {job.id!r}.")
            if job.id == self._only:
                self._own_rank, job.rank = job.rank, FOREMOST
            self.scheduler.add(job)

    def run_only(self, job_id: str | None) -> None:
        """Pause every job but this one, which is yet to be added. With None, they all go on."""
        with self._lock:
            if job := self._jobs.get(self._only or ""):
                self.scheduler.rerank(job, self._own_rank)
            self._only = job_id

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

    def _drafts(self, chunks: list[Chunk[Job]]) -> dict[Job, list[int]]:
        drafts: dict[Job, list[int]] = {}
        spare = self._cheap_tokens - sum(sum(chunk.lengths) for chunk in chunks)
        decoding = [chunk.job for chunk in chunks if chunk.job.decoding] if spare > 0 else []
        for job in decoding:
            draft = job.draft(spare // (len(decoding) - len(drafts)))
            drafts[job] = draft[: self.scheduler.pool.make_room(job.sequence, len(draft), spare_blocks=len(chunks))]
            spare -= len(drafts[job])
        return drafts

    def _record(self, turn: Turn) -> None:
        job, update = turn.job, Update(turn.job.id)
        if not job.running:  # Cancelled while the model ran.
            return
        if turn.met_nan:
            self._isolate_or_fail(job)
            return
        self.scheduler.mark_written(turn.chunk)
        job.note_prefill(update, turn.prompt_logprobs)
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
        self._updates.append(update)
        self.scheduler.remove(job)
        del self._jobs[job.id]
