"""What a worker remembers of a job's log: enough to resume the job, and to write its result.

Log-probabilities can run to millions of objects. Serialising them all at the end would stall the loop that renews
leases, and so would the garbage collector's passes over them. So each event's are kept as JSON from the start.
"""

from pydantic import TypeAdapter

from genq_engine.interface import Progress
from genq_protocol import End, Logprob, Prefill, Result, Sampling, Started
from genq_protocol.events import LogEntry, Sampled
from genq_protocol.result import last_start, sampled_ids

_LOGPROBS = TypeAdapter(list[Logprob])
_NO_SETTINGS = Sampling()  # A job that has a result has started, so its log has its settings.
_MOST_LOGPROB_BYTES = 256 * 2**20  # Redis takes no value over 512 MiB, and RQ's encoding adds a third.


class Transcript:
    def __init__(self) -> None:
        self.completion_tokens = 0
        self.logprob_bytes = 0
        self._scored_prompt_tokens = 0
        self.events: list[LogEntry] = []  # Without their log-probabilities.
        self._logprobs: dict[str, list[bytes]] = {"logprobs": [], "prompt_logprobs": []}

    def add(self, event: LogEntry) -> None:
        if isinstance(event, Sampled):
            self.completion_tokens += len(event.token_ids)
        if isinstance(event, Prefill | Sampled) and event.logprobs:
            if isinstance(event, Prefill):
                self._scored_prompt_tokens += len(event.logprobs)
            as_json = _without_brackets(event.logprobs)
            self._logprobs[_result_field(event)].append(as_json)
            self.logprob_bytes += len(as_json)
            event = event.model_copy(update={"logprobs": None})
        self.events.append(event)

    @property
    def started(self) -> Started | None:
        return last_start(self.events)

    @property
    def most_tokens_offered(self) -> int:
        """The longest answer that any of the job's workers had room for."""
        return max((event.sampling.max_tokens or 0 for event in self.events if isinstance(event, Started)), default=0)

    @property
    def has_output(self) -> bool:
        return bool(self.completion_tokens or self._scored_prompt_tokens)

    @property
    def progress(self) -> Progress:
        states = [event.mirostat_mu for event in self.events if isinstance(event, Sampled) and event.token_ids]
        started = self.started
        return Progress(
            token_ids=sampled_ids(self.events),
            mirostat_mu=states[-1] if states else None,
            prompt_logprobs=self._scored_prompt_tokens,
            prompt_time=started.prompt_time if started else None,
            prompt_tokens=started.prompt_tokens if started else None,
        )

    def result_json(self, end: End, model: str) -> bytes:
        """The job's `Result`, if this were its last event."""
        result = Result.from_log([*self.events, end], model, _NO_SETTINGS)
        last_entries = [_without_brackets(end.logprobs)] if end.logprobs else []
        pieces = self._logprobs | {"logprobs": self._logprobs["logprobs"] + last_entries}
        wanted = {field for field in pieces if getattr(result, field) is not None}
        fits = sum(len(piece) for field in wanted for piece in pieces[field]) <= _MOST_LOGPROB_BYTES
        # The rest of the result is serialised as usual, and the stored JSON is spliced in before its closing brace.
        parts = [result.model_dump_json(exclude=wanted).encode().removesuffix(b"}")]
        for field in sorted(wanted):
            parts.append(f',"{field}":'.encode())
            parts += [b"[", b",".join(pieces[field]), b"]"] if fits else [b"null"]
        return b"".join([*parts, b"}"])


def _result_field(event: Prefill | Sampled) -> str:
    return "prompt_logprobs" if isinstance(event, Prefill) else "logprobs"


def _without_brackets(entries: list[Logprob]) -> bytes:
    return _LOGPROBS.dump_json(entries)[1:-1]
