"""The lines of the output file: how an answer is written, and what a later run reads back from it."""

import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from genq.batch.errors import INCOMPLETE
from genq.batch.row_store import KEY, Entry, Outcome

_ID_PREFIX = "batch_req_"
_ID = re.compile((_ID_PREFIX + KEY).encode())
_LONGEST_ID = 100
_LINE_START = b'{"custom_id": '
_NUMBERED_HEAD = re.compile(rb'\{"custom_id": "row-[0-9]+", "id": "\w+"')
_PIECE_BYTES = 2**20
# All that `summarize` reads, at any depth.
_SUMMARY_KEYS = frozenset(
    {
        *("id", "error", "code", "message", "line"),
        *("response", "body", "choices", "finish_reason", "usage", "prompt_tokens", "completion_tokens"),
    }
)
_NOTHING: dict[str, Any] = {}  # Every dropped object is replaced by this one, since there may be millions.


class Record(NamedTuple):
    """What a line says of its row."""

    key: str
    error: dict[str, Any] | None
    outcome: Outcome


class StoredLine(NamedTuple):
    start: int
    opening: bytes  # Its first piece, which is the whole of most lines.
    has_ending: bool
    is_blank: bool
    is_torn: bool  # It is the last, and stops in the middle of its JSON.
    record: Record | None  # None if the line is no answer.

    @property
    def starts_like_an_answer(self) -> bool:
        return _LINE_START.startswith(self.opening[: len(_LINE_START)].rstrip(b"\0"))


class _LineScan(NamedTuple):
    has_id: bool
    has_ending: bool
    last_byte: bytes  # The last that is not white space.


def write_line(entry: Entry, answer: dict[str, Any]) -> bytes:
    """The line is all ASCII, so nothing in it can be taken for a line break or for a terminal's control code."""
    names = _names(entry)
    fields = names | answer | names  # The names come first, and the answer cannot replace them.
    return json.dumps(fields).encode() + b"\n"


def head(entry: Entry) -> bytes:
    """How the line of a row's answer starts."""
    return json.dumps(_names(entry)).removesuffix("}").encode()


def updated_line(entry: Entry, line: bytes, error: str | None) -> bytes:
    """An earlier answer's line, updated for its row's new place. It may be huge, so it is parsed only if necessary.

    `error` is the message of its error, if it has one.
    """
    names_another_line = error is not None and not error.startswith(f"line {entry.line}: ")
    if not names_another_line:
        if not line.endswith(b"\n"):
            line += b"\n"
        if line.startswith(head(entry)):
            return line
        if numbered := _NUMBERED_HEAD.match(line):
            return head(entry) + memoryview(line)[numbered.end() :]
    answer = json.loads(line)
    if old := answer.get("error"):
        problem = old["message"].removeprefix(f"line {old['line']}: ")
        answer["error"] = error_details(entry, old["code"], problem)
    return write_line(entry, answer)


def error_details(entry: Entry, code: str, problem: str) -> dict[str, Any]:
    return {"code": code, "message": f"line {entry.line}: {problem}", "line": entry.line}


def summarize(answer: dict[str, Any]) -> Outcome:
    """The answer may be in genq's form or in OpenAI's."""
    match answer:
        case {"response": {"body": {"choices": list(choices)} as result}}:
            pass
        case _:
            result, choices = answer, [answer]
    match result:
        case {"usage": {"prompt_tokens": int(prompt_tokens), "completion_tokens": int(completion_tokens)}}:
            pass
        case _:
            prompt_tokens = completion_tokens = 0
    reasons = [choice.get("finish_reason") for choice in choices if isinstance(choice, dict)]
    error = answer.get("error")
    is_incomplete = bool(error and error["code"] == INCOMPLETE)
    is_cut_off = is_incomplete or any(_was_cut_off(reason, completion_tokens) for reason in reasons)
    return Outcome(error["message"] if error else None, is_cut_off, prompt_tokens, completion_tokens)


def _was_cut_off(finish_reason: str | None, completion_tokens: int) -> bool:
    """A job that ends at its `length` with no token was only asked to score its prompt."""
    return finish_reason == "timeout" or (finish_reason == "length" and completion_tokens > 0)


def read_stored_lines(file: BinaryIO) -> Iterator[StoredLine]:
    """A long line is read whole only if it can be an answer, since the file may be anything."""
    start = 0
    while opening := file.readline(_PIECE_BYTES):
        has_id, has_ending, last_byte = _scan_to_line_end(file, opening)
        end = file.tell()
        if end - start == len(opening) or (has_id and last_byte == b"}"):
            file.seek(start)
            answer = _parse_summary(file, end - start)
            is_broken = answer is None
        else:
            answer = None
            is_broken = has_id or b"\0" in opening  # Otherwise it may be whole, and belong to another program.
        yield StoredLine(start, opening, has_ending, not last_byte, is_broken and not has_ending, _record(answer))
        start = end


def _scan_to_line_end(file: BinaryIO, piece: bytes) -> _LineScan:
    """Reads to the end of a line without keeping it. `piece` is the start of the line, which has been read."""
    has_id = False
    overlap = last_byte = b""  # An id may lie across two pieces.
    while piece:
        has_id = has_id or bool(_ID.search(overlap + piece))
        last_byte = piece.rstrip()[-1:] or last_byte
        if piece.endswith(b"\n"):
            return _LineScan(has_id, True, last_byte)
        overlap = piece[-_LONGEST_ID:]
        piece = file.readline(_PIECE_BYTES)
    return _LineScan(has_id, False, last_byte)


def _names(entry: Entry) -> dict[str, Any]:
    return {"custom_id": entry.custom_id, "id": _ID_PREFIX + entry.key}


def _parse_summary(file: BinaryIO, length: int) -> Any:
    """The next line's JSON without its bulk: log-probabilities are dropped as they are parsed."""
    try:
        return json.loads(file.read(length).decode("utf-8-sig"), object_hook=_without_bulk)
    except (ValueError, RecursionError):
        return None


def _without_bulk(fields: dict[str, Any]) -> dict[str, Any]:
    keys = fields.keys() & _SUMMARY_KEYS
    if "logprob" in fields or not keys:
        return _NOTHING
    return {key: fields[key] for key in keys}


def _record(answer: Any) -> Record | None:
    match answer:
        case {"id": str(name), "error": {"code": str(), "message": str(), "line": int()} as error}:
            pass
        case {"id": str(name)} if not answer.get("error"):
            error = None
        case _:
            return None
    if not re.fullmatch(_ID_PREFIX + KEY, name):
        return None
    return Record(name.removeprefix(_ID_PREFIX), error, summarize(answer))
