"""A run's copy of its input, and where each row's answer is. It is a temporary database, so memory stays flat."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple

from genq.batch.lines import Line

KEY = r"[0-9a-f]{32}-[0-9]+"

_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE rows (
    place INTEGER PRIMARY KEY, key TEXT UNIQUE, content_digest TEXT, line INTEGER, custom_id TEXT, model BLOB,
    data BLOB, is_whole INTEGER
);
CREATE TABLE copies (digest TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID;
CREATE TABLE answers (
    place INTEGER PRIMARY KEY, start INTEGER, error BLOB, is_cut_off INTEGER, prompt_tokens INTEGER,
    completion_tokens INTEGER
);
"""
_UNANSWERED = "NOT EXISTS (SELECT 1 FROM answers WHERE answers.place = rows.place)"


class Entry(NamedTuple):
    """Identifies one row of the input."""

    place: int  # Its position among the rows, from 1.
    key: str  # A hash of the row's content, so it stays the same when rows are moved, added or saved another way.
    line: int  # Its line number, which counts blank lines too.
    custom_id: Any


class Outcome(NamedTuple):
    """What the summary counts of an answer."""

    error: str | None  # Its message.
    is_cut_off: bool
    prompt_tokens: int
    completion_tokens: int


class Tally(NamedTuple):
    rows: int
    answered: int  # With a result or an error.
    errors: int
    cut_off: int
    prompt_tokens: int
    completion_tokens: int


class RowStore:
    """Any thread may use it, one at a time."""

    def __init__(self) -> None:
        self.has_openai_rows = False
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(_TABLES)

    def close(self) -> None:
        self._db.close()

    def add(self, lines: Iterable[Line]) -> None:
        # With `map`, no variable keeps a large line in memory while the next is parsed.
        self._db.executemany("INSERT INTO rows VALUES (?, NULL, ?, ?, ?, ?, ?, ?)", map(self._columns, count(1), lines))

    def assign_keys(self, default_model: str | None) -> None:
        """Call this after every row has been added, because the default model may depend on the rows."""
        for place in range(1, self.tally().rows + 1):
            query = "SELECT model, content_digest FROM rows WHERE place = ?"
            model, content_digest = self._db.execute(query, [place]).fetchone()
            digest = _digest([_unpack(model) if model else default_model, content_digest])
            self._db.execute("INSERT INTO copies VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1", [digest])
            copy = self._one("SELECT count FROM copies WHERE digest = ?", digest)
            self._db.execute("UPDATE rows SET key = ? WHERE place = ?", [f"{digest}-{copy}", place])

    def commonest_model(self) -> str | None:
        """The model that the most rows name."""
        model = self._one("SELECT model FROM rows WHERE model NOT NULL GROUP BY 1 ORDER BY count(*) DESC, min(place)")
        return _unpack(model) if model else None

    def find(self, key: str) -> Entry | None:
        found = self._db.execute("SELECT place, key, line, custom_id FROM rows WHERE key = ?", [key]).fetchone()
        return _entry(*found) if found else None

    def note_answer(self, entry: Entry, start: int, outcome: Outcome) -> None:
        error, *counts = outcome
        self._db.execute("INSERT INTO answers VALUES (?, ?, ?, ?, ?, ?)", [entry.place, start, _pack(error), *counts])

    def move_answer(self, entry: Entry, start: int) -> None:
        self._db.execute("UPDATE answers SET start = ? WHERE place = ?", [start, entry.place])

    def is_waiting(self, key: str) -> bool:
        return bool(self._one(f"SELECT 1 FROM rows WHERE key = ? AND {_UNANSWERED}", key))

    def waiting(self) -> Iterator[tuple[Entry, Line]]:
        query = f"SELECT place, key, line, custom_id, data, is_whole FROM rows WHERE {_UNANSWERED} ORDER BY place"
        for *found, data, is_whole in self._db.execute(query):
            entry = _entry(*found)
            yield entry, Line.parse(entry.line, data, is_whole)

    def answers(self) -> Iterator[tuple[Entry, int, str | None]]:
        """Where each answer starts, and its error's message, in the input's order."""
        query = "SELECT place, key, line, custom_id, start, error FROM answers JOIN rows USING (place) ORDER BY place"
        for *found, start, error in self._db.execute(query):
            yield _entry(*found), start, None if error is None else _unpack(error)

    def first_errors(self, most: int) -> list[str]:
        query = "SELECT error FROM answers WHERE error NOT NULL ORDER BY place LIMIT ?"
        return [_unpack(error) for (error,) in self._db.execute(query, [most])]

    def tally(self) -> Tally:
        query = """
            SELECT (SELECT count(*) FROM rows), count(*), count(error),
                total(is_cut_off), total(prompt_tokens), total(completion_tokens)
            FROM answers
        """
        return Tally(*map(int, self._db.execute(query).fetchone()))

    def _columns(self, place: int, line: Line) -> list[object]:
        self.has_openai_rows |= line.is_openai
        content_digest = hashlib.sha256(line.data).hexdigest() if line.problem else _digest(line.fields)
        custom_id = f"row-{place}" if line.fields.get("custom_id") is None else line.fields["custom_id"]
        return [place, content_digest, line.number, json.dumps(custom_id), _pack(line.model), line.data, line.is_whole]

    def _one(self, query: str, *values: object) -> Any:
        return (self._db.execute(query, values).fetchone() or [None])[0]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _entry(place: int, key: str, line: int, custom_id: str) -> Entry:
    return Entry(place, key, line, json.loads(custom_id))


def _pack(text: str | None) -> bytes | None:
    """Text is stored as bytes, because SQLite's text cannot hold the lone surrogates of a bad row."""
    return None if text is None else text.encode(errors="surrogatepass")


def _unpack(packed: bytes) -> str:
    return packed.decode(errors="surrogatepass")
