"""Finds the markers around a model's reasoning, from its chat template and its tokenizer's added tokens."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from genq_engine.frontend.replies.probes import ANSWER, NAME, THOUGHT, Probes
from genq_engine.frontend.replies.response_templates import TAG, THINK, THINK_TAGS, ThoughtMarkers
from genq_engine.frontend.text.detokenizer import special_tokens

_GEMMA4 = ThoughtMarkers("<|channel>thought", "<channel|>", opens_anywhere=True)

_OPENING_WORDS = {"start", "begin", "open", "prefix"}
_CLOSING_WORDS = {"end", "close", "stop", "suffix"}
_NAMES_A_THOUGHT = re.compile(r"think|thought|reason|analysis|scratch|inner|monologue")
_NAMES_SOMETHING_ELSE = re.compile(
    r"answer|respon|final|solution|output|result|assistant|model|bot|user|system|role|turn|header|text|message"
    r"|tool|call|action|function|python|code|fim|file|box|quad|point|ref(?![a-z])|cit|image|img|vision|video|audio"
)


class UnknownMarkers(NamedTuple):
    """Special tokens that may mark a thought, as far as their names and the chat template tell."""

    openers: frozenset[str] = frozenset()
    paired: frozenset[str] = frozenset()  # The openers that have a closer of the same name, and those closers.


def find_thoughts(tokenizer: Any, probes: Probes, model_type: str) -> list[ThoughtMarkers]:
    """Markers that the chat template itself writes come first."""
    added = tokenizer.get_added_vocab().keys()
    template = str(tokenizer.chat_template)
    tags = {tag for tag in TAG.findall(template) if "'" not in tag and '"' not in tag}
    found = []
    if model_type.startswith("gemma4") or _GEMMA4.closer in tags | added:
        found.append(_GEMMA4)
    if THINK in template or THINK in added:
        found.append(THINK_TAGS)
    pairs = list(_pairs(sorted(tags | added)))
    named = [pair for pair in pairs if _NAMES_A_THOUGHT.search(pair.opener.lower())]
    special = _special_texts(tokenizer)
    for pair in [*named, *_written_by_template(probes, tags | added), *_opened_by_prompt(probes, pairs)]:
        if not any(pair.opener.startswith(thought.opener) for thought in found):
            # A special token is never shown, so the model cannot mean to quote it in an answer.
            found.append(pair._replace(opens_anywhere=pair.opener.startswith(tuple(special))))
    return sorted(found, key=lambda thought: thought.opener not in template)


def find_unknown_markers(tokenizer: Any, probes: Probes) -> UnknownMarkers:
    plain_chat = probes.plain_chat()
    named = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token}
    unused = sorted(text for text in _special_texts(tokenizer) - named if text not in plain_chat)
    openers = frozenset(filter(_may_open_a_thought, unused))
    paired = [text for pair in _pairs(unused) if pair.opener in openers for text in (pair.opener, pair.closer)]
    return UnknownMarkers(openers, frozenset(paired))


def _special_texts(tokenizer: Any) -> set[str]:
    return set(special_tokens(tokenizer.backend_tokenizer).values())


def _may_open_a_thought(marker: str) -> bool:
    return not _is_closer(marker) and not _NAMES_SOMETHING_ELSE.search(marker.lower())


def _words(marker: str) -> list[str]:
    """`<|begin_of_thought|>`, `<|endofthought|>` and `<StartThought>` all have the word `thought`."""
    joined_on = "|".join(_OPENING_WORDS | _CLOSING_WORDS)
    return re.findall(r"[^\W_]+", re.sub(f"^(\\W*(?:{joined_on}))(?:_?of)?", r"\1_", marker.lower()))


def _is_closer(marker: str) -> bool:
    is_mirrored = marker.endswith("|>") and not marker.startswith("<|")  # As in `<|thought>` and `<thought|>`.
    return is_mirrored or "/" in marker or not _CLOSING_WORDS.isdisjoint(_words(marker))


def _pairs(markers: Iterable[str]) -> Iterator[ThoughtMarkers]:
    """Markers whose names differ only in that one opens and the other closes."""
    openers: dict[tuple[str, ...], list[str]] = {}
    closers: dict[tuple[str, ...], list[str]] = {}
    for marker in markers:
        if subject := tuple(word for word in _words(marker) if word not in _OPENING_WORDS | _CLOSING_WORDS):
            by_subject = closers if _is_closer(marker) else openers
            by_subject.setdefault(subject, []).append(marker)
    for subject, candidates in openers.items():
        for opener in candidates:
            alike = [closer for closer in closers.get(subject, ()) if closer[0] == opener[0]]
            if alike:
                yield ThoughtMarkers(opener, min(alike, key=lambda closer: len(set(closer) ^ set(opener))))


def _written_by_template(probes: Probes, markers: Collection[str]) -> Iterator[ThoughtMarkers]:
    """The markers nearest to an earlier turn's reasoning, if a turn with no reasoning does not open the same way."""
    before_answer = probes.plain_chat().partition(ANSWER)[0].rstrip()
    for chat in probes.thinking_chats():
        before, has_thought, after = chat.partition(THOUGHT)
        after = re.split(f"{ANSWER}|{NAME}", after)[0]
        openers = [marker for marker in markers if marker in before]
        closers = [marker for marker in markers if after.lstrip().startswith(marker)]
        if has_thought and openers and closers:
            opener = before[max(map(before.rindex, openers)) :].rstrip()
            if not before_answer.endswith(opener):
                yield ThoughtMarkers(opener, max(closers, key=len))


def _opened_by_prompt(probes: Probes, pairs: list[ThoughtMarkers]) -> Iterator[ThoughtMarkers]:
    """A pair whose opener ends the prompt, although the answer of a finished turn does not follow it."""
    prompt = probes.prompt(think=True).rstrip()
    before_answer = probes.plain_chat().partition(ANSWER)[0].rstrip()
    for pair in pairs:
        is_opened = prompt.endswith(pair.opener) and not before_answer.endswith(pair.opener)
        if is_opened and _may_open_a_thought(pair.opener):
            yield pair
