"""Judges a request against the model and turns it into a job."""

from collections import abc

from genq_engine.job import Job
from genq_engine.models.checkpoint import Checkpoint
from genq_engine.sampling.defaults import resolve_sampling
from genq_engine.sampling.sampler import SamplerSettings
from genq_engine.scheduling.sequence import Sequence
from genq_engine.text.detokenizer import Detokenizer, special_ids
from genq_engine.text.output import OutputText
from genq_engine.text.prompts import PromptEncoder
from genq_protocol import PRIORITIES, JobFailed, Request


class Intake:
    def __init__(self, checkpoint: Checkpoint, cache_tokens: int) -> None:
        self._checkpoint = checkpoint
        self.longest = min(checkpoint.max_context, cache_tokens)
        self._encoder = PromptEncoder(checkpoint.tokenizer, self.longest)
        self._special_ids = special_ids(checkpoint.tokenizer.backend_tokenizer)
        self._limited_by = "context" if checkpoint.max_context <= cache_tokens else "KV cache"

    def prepare(self, job_id: str, request: Request, written: abc.Sequence[int]) -> Job:
        prompt = self._encoder.encode(request)
        self._check_length(len(prompt), len(written))
        self._check_ids("prompt", prompt)
        self._check_ids("stop_token_ids", request.sampling.stop_token_ids)

        room = self.longest - len(prompt)
        max_tokens = min(request.sampling.max_tokens or room, room)
        sampling = resolve_sampling(request.sampling, self._checkpoint.sampling_defaults, max_tokens)
        eos_ids = () if sampling.ignore_eos else self._checkpoint.eos_ids
        # A completion continues its prompt's text; a chat answer is a text of its own.
        continues = prompt if request.messages is None else ()
        detokenizer = Detokenizer(self._checkpoint.tokenizer.backend_tokenizer, self._special_ids, continues)
        job = Job(
            id=job_id,
            sequence=Sequence(prompt, request.cache_scope),
            rank=PRIORITIES.index(request.priority),
            sampling=sampling,
            sampler_settings=SamplerSettings.of(sampling),
            prompt_tokens=len(prompt),
            max_tokens=max_tokens,
            stop_ids=frozenset([*eos_ids, *sampling.stop_token_ids]),
            output=OutputText(detokenizer, sampling.stop),
            prefilled=len(prompt) if written else 0,
        )
        for token_id in written:
            job.append(token_id)
        return job

    def _check_length(self, prompt_tokens: int, written_tokens: int) -> None:
        if not prompt_tokens:
            raise JobFailed("empty_prompt", "The prompt is empty: this model's tokenizer finds no token in it.")
        if prompt_tokens + written_tokens >= self.longest:
            written = f" and {written_tokens} already written" if written_tokens else ""
            raise JobFailed(
                "prompt_too_long",
                f"The prompt is too long: it has {prompt_tokens} tokens{written}, and the worker's "
                f"{self._limited_by} holds {self.longest}, the answer included.",
            )

    def _check_ids(self, field: str, token_ids: list[int]) -> None:
        vocab_size = self._checkpoint.vocab_size
        if (highest := max(token_ids, default=0)) >= vocab_size:
            raise JobFailed(
                "invalid_token_id",
                f"Token id {highest} in {field} is outside this model's vocabulary (0 to {vocab_size - 1}).",
            )
