"""Turns a request into a job: the front end's tokens and parsers, plus the engine's images, grammar and sampler."""

from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from genq_engine.constraints.constraint import Constraint
from genq_engine.core.block_pool import BlockPool
from genq_engine.core.capacity import Capacity
from genq_engine.core.job import Job
from genq_engine.core.sequence import Sequence
from genq_engine.core.speculation.prompt_lookup import Drafter
from genq_engine.frontend.inputs import InputProcessor, Prompt
from genq_engine.frontend.outputs import OutputFactory
from genq_engine.interface import Progress
from genq_engine.models.checkpoint import Checkpoint
from genq_engine.sampling.breakers import breakers_for
from genq_engine.sampling.chain import Chain
from genq_engine.sampling.defaults import resolve_sampling
from genq_engine.sampling.dry import Dry
from genq_engine.sampling.rules import JobRules
from genq_engine.vision.encoder import PlacedImages
from genq_protocol import PRIORITIES, JobFailed, Logprob, Request, Sampling


class _Input(NamedTuple):
    """A prompt or a negative prompt, with each image's placeholder expanded into that image's tokens."""

    prompt: Prompt
    images: PlacedImages | None = None

    def new_sequence(self, cache_scope: str | None) -> Sequence:
        return Sequence(self.prompt.token_ids, cache_scope, self.images.spans if self.images else ())


class Intake:
    def __init__(self, checkpoint: Checkpoint, pool: BlockPool) -> None:
        self._checkpoint = checkpoint
        self.capacity = Capacity(checkpoint.max_context, pool)
        self._inputs = InputProcessor(checkpoint, longest_prompt=min(self.capacity.size))
        self._outputs = OutputFactory(checkpoint)

    def prepare(self, job_id: str, request: Request, progress: Progress, abandoned: Callable[[], bool]) -> Job:
        """Any thread may call it. Raises `JobFailed`."""
        prompt_time = progress.prompt_time or datetime.now().astimezone()
        inputs = self._encode_inputs(request, prompt_time)
        prompt = inputs[0].prompt

        lengths = [len(each.prompt.token_ids) for each in inputs]
        asked_tokens = request.sampling.max_tokens
        room = self.capacity.room_to_write(lengths, len(progress.token_ids), asked_tokens != 0)
        max_tokens = room if asked_tokens is None else min(asked_tokens, room)
        is_cut_short = max_tokens != asked_tokens

        sampling = resolve_sampling(request.sampling, self._checkpoint.sampling_defaults, max_tokens)
        stop_ids = self._checkpoint.stop_ids(sampling)
        output = self._outputs.output_processor(request, prompt, sampling)
        constraint = self._constraint(request, prompt) if request.needs_grammar else None
        job = Job(
            id=job_id,
            sequences=[each.new_sequence(request.cache_scope) for each in inputs],
            rank=PRIORITIES.index(request.priority),
            sampling=sampling,
            prompt_tokens=len(prompt.token_ids),
            max_tokens=max_tokens,
            needs_to_go_on=self.capacity.needs(lengths, max_tokens + 1) if is_cut_short else None,
            prompt_time=prompt_time,
            stop_ids=stop_ids,
            chain=self._chain(request, sampling, prompt.token_ids, stop_ids),
            constraint=constraint,
            output=output,
            drafter=Drafter(),
            images={},
            unsent_logprobs=[],
        )
        self._restore_progress(job, progress)
        for each in inputs:  # Images come last, because encoding them is by far the slowest part.
            if each.images:
                job.images |= each.images.encode(abandoned)
        return job

    def _encode_inputs(self, request: Request, prompt_time: datetime) -> list[_Input]:
        """The prompt, and then the negative prompt if the job uses guidance."""
        main = self._place_images(self._inputs.encode_prompt(request, prompt_time), request)
        negative_prompt = self._inputs.encode_negative_prompt(request, main.prompt, prompt_time)
        if negative_prompt is None:
            self._inputs.check_token_ids(request, main.prompt)
            return [main]
        negative = self._place_images(negative_prompt, request)
        self._inputs.check_token_ids(request, main.prompt, negative.prompt)
        return [main, negative]

    def _place_images(self, prompt: Prompt, request: Request) -> _Input:
        encoder = self._checkpoint.images
        if not (encoder and prompt.image_files):
            return _Input(prompt)
        placed = encoder.place(prompt.token_ids, prompt.image_files, request.cache_scope)
        return _Input(prompt._replace(token_ids=placed.token_ids), placed)

    def _constraint(self, request: Request, prompt: Prompt) -> Constraint:
        reader = self._outputs.reply_reader(request, prompt)
        return Constraint(request, reader, self._checkpoint.vocabulary, self._checkpoint.eos_ids)

    def _chain(self, request: Request, sampling: Sampling, prompt: list[int], stop_ids: frozenset[int]) -> Chain:
        vocabulary = self._checkpoint.vocabulary
        breakers = breakers_for(tuple(sampling.dry_sequence_breakers), vocabulary) if Dry.wanted_by(sampling) else None
        rules = self._checkpoint.generation_rules
        eos_ids = self._checkpoint.eos_ids
        job_rules = JobRules(rules, request.sampling, prompt, eos_ids) if rules.affect_logits else None
        return Chain(sampling, prompt, vocabulary.size, stop_ids, breakers, job_rules)

    def _restore_progress(self, job: Job, progress: Progress) -> None:
        """Bring the job to where its last execution stopped. A new job has empty progress."""
        vocab_size = self._checkpoint.vocabulary.size
        if not all(0 <= token_id < vocab_size for token_id in progress.token_ids):  # The kernels check no bounds.
            raise JobFailed("internal_error", "The job's log is damaged: it has a token id outside the vocabulary.")
        scored = progress.prompt_logprobs
        if scored and not progress.token_ids and progress.prompt_tokens not in (None, job.prompt_tokens):
            raise JobFailed(
                "model_changed",
                "This worker splits the prompt into other tokens than the one that began to score it. Retry the job.",
            )
        # A job that has output has already scored its whole prompt, even if the last worker tokenised it differently.
        if job.sampling.prompt_logprobs is not None and not progress.token_ids:
            job.sequence.unscored = range(max(scored - 1, 0), job.prompt_tokens - 1)
            if not scored:
                first = job.sequence.token_ids[0]
                job.unsent_logprobs = [Logprob(**self._checkpoint.vocabulary.describe(first), top=[])]
        job.prefilled = job.prompt_tokens if progress.token_ids else max(scored - 1, 0)
        for token_id in progress.token_ids:
            _, ending = job.append(token_id)
            if isinstance(ending, JobFailed):
                raise ending
        if progress.mirostat_mu is not None:
            job.chain.mu = progress.mirostat_mu
