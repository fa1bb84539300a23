"""The output file. Answers are appended as they come, and put in the input's order at the end."""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from genq.batch.errors import PASSING_CODES, Unusable
from genq.batch.ledger import KEY, Entry, Ledger

_ID_PREFIX = "batch_req_"
_LINE_START = b'{"custom_id": '


class Output:
    def __init__(self, path: Path, ledger: Ledger) -> None:
        self._path = path
        self._ledger = ledger
        self._file = path.open("ab", buffering=0)
        self._last_place = 0
        self._is_tidy = True

    def close(self) -> None:
        self._file.close()

    def resume(self, retry_errors: bool, prune: bool) -> None:
        """Enter the answers of earlier runs in the ledger, and take out of the file those that no longer count."""
        start = stale = first_stale = 0
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                record = _parse(line)
                if not _is_answer(record):
                    self._check_is_debris(number, line)
                    self._is_tidy = False
                elif entry := self._ledger.find(record["id"].removeprefix(_ID_PREFIX)):
                    self._take_up(entry, record, start, retry_errors)
                else:
                    self._is_tidy = False
                    if not record.get("error"):
                        stale, first_stale = stale + 1, first_stale or number
                self._is_tidy &= line.endswith(b"\n")
                start += len(line)
        if stale and not prune:
            raise Unusable(
                f"{self._path} has results that answer no row of this input and model: {stale:,}, the first on "
                f"its line {first_stale}. Choose another output file, or add --prune to remove them."
            )
        self.tidy()

    def write(self, entry: Entry, answer: dict[str, Any]) -> None:
        start = self._file.seek(0, os.SEEK_END)
        unwritten = _line(entry, answer)
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError:
            self._file.truncate(start)
            raise
        self._note(entry, answer, start)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def tidy(self) -> None:
        """Leave exactly the ledger's answers, in order. The old file stays whole until the new one is."""
        if self._is_tidy:
            return
        spare = self._path.with_name(f".{self._path.name}.genq-new")
        try:
            with self._path.open("rb") as old, spare.open("wb") as new:
                shutil.copymode(self._path, spare)
                for entry, start in self._ledger.answers():
                    old.seek(start)
                    self._ledger.move_answer(entry, new.tell())
                    new.write(_line(entry, json.loads(old.readline())))
                    self._last_place = entry.place
                new.flush()
                os.fsync(new.fileno())
            spare.replace(self._path)
        finally:
            spare.unlink(missing_ok=True)
        self._file.close()
        self._file = self._path.open("ab", buffering=0)
        self._is_tidy = True

    def _take_up(self, entry: Entry, record: dict[str, Any], start: int, retry_errors: bool) -> None:
        error = record.get("error")
        is_due_again = error and (retry_errors or error["code"] in PASSING_CODES or error["line"] != entry.line)
        if is_due_again or not self._ledger.is_waiting(entry.key):
            self._is_tidy = False
        else:
            self._note(entry, record, start)
            self._is_tidy &= record.get("custom_id") == entry.custom_id  # A row with no id is named for its place.

    def _note(self, entry: Entry, answer: dict[str, Any], start: int) -> None:
        self._ledger.note_answer(entry, start, answer["error"]["message"] if answer.get("error") else None)
        self._is_tidy &= entry.place > self._last_place
        self._last_place = entry.place

    def _check_is_debris(self, number: int, line: bytes) -> None:
        """A kill can leave the start of a last line, and a power cut can leave zeros."""
        is_torn = not line.endswith(b"\n") and _parse(line) is None
        looks_like_ours = self._last_place > 0 or _LINE_START.startswith(line[: len(_LINE_START)].rstrip(b"\0"))
        if line.strip() and not (is_torn and looks_like_ours):
            raise Unusable(f"genq batch did not write line {number} of {self._path}. Choose another output file.")


def _line(entry: Entry, answer: dict[str, Any]) -> bytes:
    """All ASCII, so no reader sees a line end in the middle of it, and no terminal a command."""
    names = {"custom_id": entry.custom_id, "id": _ID_PREFIX + entry.key}
    return json.dumps(names | answer | names).encode() + b"\n"


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _is_answer(record: Any) -> bool:
    match record:
        case {"id": str(name), "error": {"code": str(), "message": str(), "line": int()}}:
            return bool(re.fullmatch(_ID_PREFIX + KEY, name))
        case {"id": str(name)}:
            return bool(re.fullmatch(_ID_PREFIX + KEY, name)) and not record.get("error")
    return False
