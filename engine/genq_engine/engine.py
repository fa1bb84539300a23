"""The step loop, joined to a model."""

from collections.abc import Callable
from typing import Self

from genq_engine.assembly import Parts, assemble
from genq_engine.core.intake import Intake
from genq_engine.core.job import Job
from genq_engine.core.loop import StepLoop
from genq_engine.executor.hardware import is_device_error, use_device
from genq_engine.interface import EngineInfo, Prepared, Progress
from genq_engine.settings import EngineSettings
from genq_protocol import FinishReason, Request


class Engine(StepLoop):
    """The `Backend` that runs a model in this process. That interface says what each method does."""

    def __init__(self, parts: Parts) -> None:
        checkpoint, scheduler, executor, speculator, overlaps = parts
        super().__init__(scheduler, executor, speculator, overlaps)
        self.checkpoint = checkpoint
        self.intake = Intake(checkpoint, scheduler.pool)
        self.info = EngineInfo(
            revision=checkpoint.revision,
            fingerprint=checkpoint.fingerprint,
            device=str(executor.kernels.device),
            dtype=str(executor.kernels.dtype).removeprefix("torch."),
            max_jobs=scheduler.max_jobs,
            size=self.intake.capacity.size,
        )
        self._device = executor.kernels.device
        self._prepared: dict[str, tuple[Prepared, Job]] = {}

    @classmethod
    def load(cls, settings: EngineSettings) -> Self:
        """Load the model and warm it up. Raises `ModelError` if it is missing or cannot be run correctly."""
        return cls(assemble(settings))

    def prepare(
        self,
        job_id: str,
        request: Request,
        progress: Progress | None = None,
        abandoned: Callable[[], bool] = lambda: False,
    ) -> Prepared:
        if self.checkpoint.images:  # Images are encoded on the calling thread.
            use_device(self._device)
        job = self.intake.prepare(job_id, request, progress or Progress(), abandoned)
        prepared = Prepared(job_id, job.sampling, job.prompt_tokens, job.prompt_time)
        self._prepared[job_id] = prepared, job
        return prepared

    def add(self, prepared: Prepared, arrival: int | None = None) -> None:
        with self._lock:  # A cancel on another thread must find the job either prepared or added.
            if prepared.id in self.jobs:
                self._prepared.pop(prepared.id, None)
                raise ValueError(f"The engine already has a job with the id {prepared.id!r}.")
            latest, job = self._prepared.get(prepared.id, (None, None))
            if job is None or latest is not prepared:
                raise ValueError(f"The job {prepared.id!r} has since been added, cancelled or prepared again.")
            del self._prepared[prepared.id]
            self.add_job(job, arrival)

    def cancel(self, job_id: str, reason: FinishReason = "cancelled") -> bool:
        with self._lock:
            self._prepared.pop(job_id, None)
            return super().cancel(job_id, reason)

    def is_device_error(self, error: BaseException) -> bool:
        return is_device_error(error)
