"""Judges a request against the model and turns it into a job."""

from collections.abc import Callable, Iterable

from genq_engine.chat.reply import Reply
from genq_engine.constraints.constraint import Constraint
from genq_engine.job import Job, Progress
from genq_engine.models.checkpoint import Checkpoint
from genq_engine.prompting import Prompted, Prompter
from genq_engine.sampling.breakers import breakers_for
from genq_engine.sampling.chain import Chain
from genq_engine.sampling.defaults import resolve_sampling
from genq_engine.sampling.dry import Dry
from genq_engine.scheduling.block_pool import BlockPool
from genq_engine.speculation import Drafter
from genq_engine.text.detokenizer import Detokenizer, special_tokens
from genq_engine.text.output import Output
from genq_protocol import PRIORITIES, JobFailed, Logprob, Request, Sampling


class Intake:
    def __init__(self, checkpoint: Checkpoint, pool: BlockPool) -> None:
        self._checkpoint = checkpoint
        self._pool = pool
        self.longest = min(checkpoint.max_context, pool.size * pool.block_size)
        self._prompter = Prompter(checkpoint, self.longest)
        special = special_tokens(checkpoint.tokenizer.backend_tokenizer)
        self._hidden_in_text = frozenset(special)
        self._hidden_in_chat = self._hidden_in_text - checkpoint.reply_format.markers_among(special)

    def prepare(self, job_id: str, request: Request, progress: Progress, abandoned: Callable[[], bool]) -> Job:
        prompts = self._encode_prompts(request)
        prompt = prompts[0].sequence.token_ids
        room = self._room_to_write([len(each.sequence.token_ids) for each in prompts], request.sampling, progress)
        max_tokens = room if request.sampling.max_tokens is None else min(request.sampling.max_tokens, room)
        sampling = resolve_sampling(request.sampling, self._checkpoint.sampling_defaults, max_tokens)
        eos_ids = () if sampling.ignore_eos else self._checkpoint.eos_ids
        stop_ids = frozenset([*eos_ids, *sampling.stop_token_ids])
        is_constrained = sampling.constraint or request.must_call
        reply = self._reply(request, prompts[0].chat_text)
        job = Job(
            id=job_id,
            sequences=[each.sequence for each in prompts],
            rank=PRIORITIES.index(request.priority),
            sampling=sampling,
            prompt_tokens=len(prompt),
            max_tokens=max_tokens,
            stop_ids=stop_ids,
            chain=self._chain(sampling, prompt, stop_ids),
            constraint=self._constraint(request, reply) if is_constrained else None,
            output=self._output(prompt, reply, sampling, is_chat=request.messages is not None),
            drafter=Drafter(),
            images={},
            unsent_logprobs=[],
        )
        self._catch_up(job, progress)
        for each in prompts:  # Last, since it is by far the slowest.
            job.images |= each.illustrated.encode(abandoned) if each.illustrated else {}
        return job

    def _encode_prompts(self, request: Request) -> list[Prompted]:
        sampling = request.sampling
        prompts = {"prompt": self._prompter.encode(request.messages or request.prompt or [], request)}
        if sampling.guidance_scale not in (None, 1) and sampling.max_tokens != 0:
            given = sampling.negative_prompt
            negative = prompts["prompt"].sequence.token_ids[-1:] if given is None else given
            prompts["negative_prompt"] = self._prompter.encode(negative, request)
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

    def _room_to_write(self, lengths: list[int], sampling: Sampling, progress: Progress) -> int:
        in_context, in_cache = self._checkpoint.max_context - max(lengths), self._pool.room_after(lengths)
        written = len(progress.token_ids)
        if min(in_context, in_cache) >= written + (sampling.max_tokens != 0):
            return min(in_context, in_cache)
        holder, size = "context", self._checkpoint.max_context
        if in_cache < in_context:
            holder, size = "KV cache", self._pool.size * self._pool.block_size
        besides = f", its negative prompt {lengths[1]}" if len(lengths) > 1 else ""
        besides += f" and {written} already written" if written else ""
        raise JobFailed(
            "prompt_too_long",
            f"The prompt is too long: it has {lengths[0]} tokens{besides}, and the worker's {holder} holds {size}, "
            "the answer included.",
        )

    def _chain(self, sampling: Sampling, prompt: list[int], stop_ids: frozenset[int]) -> Chain:
        vocabulary = self._checkpoint.vocabulary
        breakers = breakers_for(tuple(sampling.dry_sequence_breakers), vocabulary) if Dry.wanted_by(sampling) else None
        return Chain(sampling, prompt, vocabulary.size, stop_ids, breakers)

    def _reply(self, request: Request, chat_text: str | None) -> Reply | None:
        reply_format = self._checkpoint.reply_format
        if chat_text is None or not (reply_format.has_markers or request.offered_tools):
            return None
        reply = Reply(reply_format, chat_text, request.offered_tools)
        if request.think is False and reply.is_thinking:
            raise JobFailed("unsupported", "This model's chat template cannot turn thinking off. Leave out think.")
        return reply

    def _constraint(self, request: Request, reply: Reply | None) -> Constraint:
        return Constraint(request, reply, self._checkpoint.vocabulary, self._checkpoint.eos_ids)

    def _output(self, prompt: list[int], reply: Reply | None, sampling: Sampling, is_chat: bool) -> Output:
        hidden = self._hidden_in_chat if reply else self._hidden_in_text
        # A chat's answer is a text of its own, so it loses a leading space, unless a grammar has counted that space.
        continues = () if is_chat and not sampling.constraint else prompt
        detokenizer = Detokenizer(self._checkpoint.tokenizer.backend_tokenizer, hidden, continues)
        return Output(detokenizer, reply, sampling.stop)

    def _catch_up(self, job: Job, progress: Progress) -> None:
        """Set the job at the point that it had reached, which for a new one is its start."""
        scored = progress.prompt_logprobs
        if job.sampling.prompt_logprobs is not None:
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
