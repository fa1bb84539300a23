"""Log-probabilities in OpenAI's two shapes.

The arrays are iterators. As dicts and lists they take many times the size of their JSON, so each item is made only
when it is written.
"""

import marshal
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from genq_protocol.logprobs import Logprob, TopLogprobs, token_bytes


class _HeldLogprob(NamedTuple):
    text: str
    raw_bytes: list[int] | None
    logprob: float | None
    top: TopLogprobs


class HeldScores:
    """Keeps a prompt's scores until the prompt is echoed, in a tenth of the memory that its `Logprob`s take."""

    def __init__(self) -> None:
        self._batches: list[bytes] = []

    def add(self, entries: Sequence[Logprob]) -> None:
        rows = [(entry.text, entry.raw_bytes, entry.logprob, TopLogprobs.of(entry.top).packed) for entry in entries]
        self._batches.append(marshal.dumps(rows))

    def __iter__(self) -> Iterator[_HeldLogprob]:
        for batch in self._batches:
            for text, raw_bytes, logprob, top in marshal.loads(batch):
                yield _HeldLogprob(text, raw_bytes, logprob, TopLogprobs(top))


Scores = Sequence[Logprob] | HeldScores


def chat_logprobs(entries: Sequence[Logprob]) -> dict[str, Any]:
    return {"content": map(_chat_entry, entries), "refusal": None}


def completion_logprobs(entries: Scores, offsets: Iterable[int]) -> dict[str, Any]:
    return {
        "tokens": (entry.text for entry in entries),
        "token_logprobs": (entry.logprob for entry in entries),
        "top_logprobs": map(_likeliest, entries),
        "text_offset": iter(offsets),
    }


def running_offsets(entries: Scores, start: int) -> list[int]:
    """Where each token begins, and then where the last one ends."""
    return list(accumulate((len(entry.text) for entry in entries), initial=start))


def offsets_in(text: str, entries: Scores) -> Iterator[int]:
    """Where each token begins. One that the text does not spell, such as a BOS, begins where the last match ended."""
    end = unmatched = 0
    for entry in entries:
        found = text.find(entry.text, end, end + unmatched + len(entry.text))
        yield max(found, end)
        if found < 0:
            unmatched += len(entry.text)
        else:
            end = found + len(entry.text)
            unmatched = 0


def _chat_entry(entry: Logprob) -> dict[str, Any]:
    rows = TopLogprobs.of(entry.top).rows()
    rivals = [_chat_token(text, raw_bytes, logprob) for _id, text, raw_bytes, logprob in rows]
    return _chat_token(entry.text, entry.raw_bytes, entry.logprob) | {"top_logprobs": rivals}


def _chat_token(text: str, raw_bytes: list[int] | None, logprob: float | None) -> dict[str, Any]:
    return {"token": text, "logprob": logprob, "bytes": list(token_bytes(text, raw_bytes))}


def _likeliest(entry: Logprob | _HeldLogprob) -> dict[str, float] | None:
    """The top scores by text, always including the chosen token's. If two tokens share a text, the likelier wins."""
    if entry.logprob is None:
        return None
    scores: dict[str, float] = {}
    for _id, text, _raw_bytes, logprob in TopLogprobs.of(entry.top).rows():
        scores.setdefault(text, logprob)
    scores.setdefault(entry.text, entry.logprob)
    return scores
