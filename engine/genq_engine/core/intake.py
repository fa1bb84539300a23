"""Judges a request against the model and turns it into a job."""

from collections.abc import Callable, Iterable
from datetime import datetime

from genq_engine.core.block_pool import BlockPool
from genq_engine.core.capacity import Capacity
from genq_engine.core.job import Job
from genq_engine.executor.speculation import Drafter
from genq_engine.frontend.prompting import Prompted, Prompter
from genq_engine.frontend.replying import Replier
from genq_engine.interface import Progress
from genq_engine.models.checkpoint import Checkpoint
from genq_engine.sampling.breakers import breakers_for
from genq_engine.sampling.chain import Chain
from genq_engine.sampling.defaults import guidance_scale, resolve_sampling
from genq_engine.sampling.dry import Dry
from genq_engine.sampling.rules import JobRules
from genq_protocol import PRIORITIES, JobFailed, Logprob, Request, Sampling


class Intake:
    def __init__(self, checkpoint: Checkpoint, pool: BlockPool) -> None:
        self._checkpoint = checkpoint
        self.capacity = Capacity(checkpoint.max_context, pool)
        self._prompter = Prompter(checkpoint, min(self.capacity.size))
        self._replier = Replier(checkpoint)

    def prepare(self, job_id: str, request: Request, progress: Progress, abandoned: Callable[[], bool]) -> Job:
        prompt_time = progress.prompt_time or datetime.now().astimezone()
        prompts = self._encode_prompts(request, prompt_time)
        prompt = prompts[0].sequence.token_ids
        lengths = [len(each.sequence.token_ids) for each in prompts]
        room = self.capacity.room_to_write(lengths, len(progress.token_ids), request.sampling.max_tokens != 0)
        max_tokens = room if request.sampling.max_tokens is None else min(request.sampling.max_tokens, room)
        sampling = resolve_sampling(request.sampling, self._checkpoint.sampling_defaults, max_tokens)
        eos_ids = () if sampling.ignore_eos else self._checkpoint.eos_ids
        stop_ids = frozenset([*eos_ids, *sampling.stop_token_ids])
        output, constraint = self._replier.prepare(request, prompts[0], sampling)
        is_cut_short = max_tokens != request.sampling.max_tokens
        job = Job(
            id=job_id,
            sequences=[each.sequence for each in prompts],
            rank=PRIORITIES.index(request.priority),
            sampling=sampling,
            prompt_tokens=len(prompt),
            max_tokens=max_tokens,
            needs_to_go_on=self.capacity.needs(lengths, max_tokens + 1) if is_cut_short else None,
            prompt_time=prompt_time,
            stop_ids=stop_ids,
            chain=self._chain(request, sampling, prompt, stop_ids),
            constraint=constraint,
            output=output,
            drafter=Drafter(),
            images={},
            unsent_logprobs=[],
        )
        self._catch_up(job, progress)
        for each in prompts:  # Last, since it is by far the slowest.
            job.images |= each.illustrated.encode(abandoned) if each.illustrated else {}
        return job

    def _encode_prompts(self, request: Request, prompt_time: datetime) -> list[Prompted]:
        sampling = request.sampling
        prompts = {"prompt": self._prompter.encode(request.messages or request.prompt or [], request, prompt_time)}
        scale = guidance_scale(sampling, self._checkpoint.sampling_defaults)
        if scale not in (None, 1) and sampling.max_tokens != 0:
            given = sampling.negative_prompt
            negative = prompts["prompt"].sequence.token_ids[-1:] if given is None else given
            prompts["negative_prompt"] = self._prompter.encode(negative, request, prompt_time)
        for field, prompt in prompts.items():
            if not prompt.sequence.token_ids:
                raise JobFailed("empty_prompt", f"The {field} is empty: this model's tokenizer finds no token in it.")
            self._check_ids(field, prompt.sequence.token_ids)
        self._check_ids("stop_token_ids", sampling.stop_token_ids)
        self._check_ids("allowed_token_ids", sampling.allowed_token_ids or ())
        self._check_ids("logit_bias", (token_id for token_id, _ in sampling.logit_bias))
        return list(prompts.values())

    def _check_ids(self, field: str, token_ids: Iterable[int]) -> None:
        vocab_size = self._checkpoint.vocabulary.size
        if (highest := max(token_ids, default=0)) >= vocab_size:
            raise JobFailed(
                "invalid_token_id",
                f"Token id {highest} in {field} is outside this model's vocabulary (0 to {vocab_size - 1}).",
            )

    def _chain(self, request: Request, sampling: Sampling, prompt: list[int], stop_ids: frozenset[int]) -> Chain:
        vocabulary = self._checkpoint.vocabulary
        breakers = breakers_for(tuple(sampling.dry_sequence_breakers), vocabulary) if Dry.wanted_by(sampling) else None
        rules = self._checkpoint.generation_rules
        job_rules = JobRules(rules, request.sampling, prompt, self._checkpoint.eos_ids) if rules.affect_logits else None
        return Chain(sampling, prompt, vocabulary.size, stop_ids, breakers, job_rules)

    def _catch_up(self, job: Job, progress: Progress) -> None:
        """Set the job at the point that it had reached, which for a new one is its start."""
        scored = progress.prompt_logprobs
        if scored and not progress.token_ids and progress.prompt_tokens not in (None, job.prompt_tokens):
            raise JobFailed(
                "model_changed",
                "This worker splits the prompt into other tokens than the one that began to score it. Retry the job.",
            )
        # A job that has begun to write has scored its whole prompt, even if that was in other tokens than these.
        if job.sampling.prompt_logprobs is not None and not progress.token_ids:
            job.sequence.unscored = range(max(scored - 1, 0), job.prompt_tokens - 1)
            if not scored:
                first = job.sequence.token_ids[0]
                job.unsent_logprobs = [Logprob(**self._checkpoint.vocabulary.describe(first), top=[])]
        job.prefilled = job.prompt_tokens if progress.token_ids else max(scored - 1, 0)
        for token_id in progress.token_ids:
            if isinstance(ending := job.append(token_id)[1], JobFailed):
                raise ending
        if progress.mirostat_mu is not None:
            job.chain.mu = progress.mirostat_mu
