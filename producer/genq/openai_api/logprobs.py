"""Log-probabilities in OpenAI's two shapes."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from genq_protocol.events import Logprob, TopLogprob


def chat_logprobs(entries: Sequence[Logprob]) -> dict[str, Any]:
    content = [_scored(entry) | {"top_logprobs": list(map(_scored, entry.top))} for entry in entries]
    return {"content": content, "refusal": None}


def completion_logprobs(entries: Sequence[Logprob], offsets: Sequence[int]) -> dict[str, Any]:
    return {
        "tokens": [entry.text for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": list(map(_likeliest, entries)),
        "text_offset": list(offsets),
    }


def running_offsets(entries: Sequence[Logprob], start: int) -> list[int]:
    """Where each token begins, and then where the last one ends."""
    return list(accumulate((len(entry.text) for entry in entries), initial=start))


def offsets_in(text: str, entries: Sequence[Logprob]) -> list[int]:
    """Where each token begins. One that the text does not spell, such as a BOS, begins where the last match ended."""
    offsets = []
    end = unmatched = 0
    for entry in entries:
        found = text.find(entry.text, end, end + unmatched + len(entry.text))
        offsets.append(max(found, end))
        end, unmatched = (end, unmatched + len(entry.text)) if found < 0 else (found + len(entry.text), 0)
    return offsets


def _scored(token: Logprob | TopLogprob) -> dict[str, Any]:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.piece)}


def _likeliest(entry: Logprob) -> dict[str, float | None] | None:
    """The token itself is always among them. Of two with one text, the likelier is kept."""
    if entry.logprob is None:
        return None
    scores: dict[str, float | None] = {}
    tokens: list[Logprob | TopLogprob] = [*entry.top, entry]
    for token in tokens:
        scores.setdefault(token.text, token.logprob)
    return scores
