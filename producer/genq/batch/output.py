"""The output file. Answers are appended as they come, and put in the input's order at the end."""

import os
import shutil
from pathlib import Path
from typing import Any

from genq.batch.errors import INCOMPLETE, TRANSIENT_CODES, Unusable
from genq.batch.records import Record, StoredLine, head, read_stored_lines, summarize, updated_line, write_line
from genq.batch.row_store import Entry, Outcome, RowStore


class OutputFile:
    def __init__(self, path: Path, row_store: RowStore) -> None:
        self._path = path
        self._row_store = row_store
        self._file = path.open("ab", buffering=0)
        self._last_place = 0
        self._is_tidy = True  # Whether the file holds only current answers, in the input's order.

    def close(self) -> None:
        self._file.close()

    def resume(self, retry_errors: bool, prune: bool) -> None:
        """Record the answers of earlier runs in the row store, and remove from the file those that no longer count."""
        stale = first_stale = 0
        with self._path.open("rb") as file:
            for number, line in enumerate(read_stored_lines(file), 1):
                if not line.record:
                    self._check_is_debris(number, line)
                    self._is_tidy = False
                elif entry := self._row_store.find(line.record.key):
                    self._reuse_answer(entry, line.record, line.start, retry_errors)
                    self._is_tidy &= line.opening.startswith(head(entry))  # A row with no id is named for its place.
                else:
                    self._is_tidy = False
                    if not line.record.error:
                        stale += 1
                        first_stale = first_stale or number
                self._is_tidy &= line.has_ending
        if stale and not prune:
            raise Unusable(
                f"{self._path} has results that answer no row of this input and model: {stale:,}, the first on "
                f"its line {first_stale}. Choose another output file, or add --prune to remove them."
            )
        self.tidy()

    def write(self, entry: Entry, answer: dict[str, Any]) -> None:
        start = self._file.seek(0, os.SEEK_END)
        unwritten = write_line(entry, answer)
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError:
            self._file.truncate(start)
            raise
        self._note(entry, summarize(answer), start)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def tidy(self) -> None:
        """Rewrite the file with only the row store's answers, in order. The file is replaced atomically."""
        if self._is_tidy:
            return
        spare = self._path.with_name(f".{self._path.name}.genq-new")
        try:
            with self._path.open("rb") as old, spare.open("wb") as new:
                shutil.copymode(self._path, spare)
                for entry, start, error in self._row_store.answers():
                    old.seek(start)
                    self._row_store.move_answer(entry, new.tell())
                    new.write(updated_line(entry, old.readline(), error))
                    self._last_place = entry.place
                new.flush()
                os.fsync(new.fileno())
            spare.replace(self._path)
        finally:
            spare.unlink(missing_ok=True)
        self._file.close()
        self._file = self._path.open("ab", buffering=0)
        self._is_tidy = True

    def _reuse_answer(self, entry: Entry, record: Record, start: int, retry_errors: bool) -> None:
        is_due_again = False
        if error := record.error:
            has_moved = error["line"] != entry.line
            self._is_tidy &= not has_moved
            # An incomplete answer cost as much as a result, so it is kept when its row moves.
            is_outdated = has_moved and error["code"] != INCOMPLETE
            is_due_again = retry_errors or is_outdated or error["code"] in TRANSIENT_CODES
        if is_due_again or not self._row_store.is_waiting(entry.key):
            self._is_tidy = False
        else:
            self._note(entry, record.outcome, start)

    def _note(self, entry: Entry, outcome: Outcome, start: int) -> None:
        self._row_store.note_answer(entry, start, outcome)
        self._is_tidy &= entry.place > self._last_place
        self._last_place = entry.place

    def _check_is_debris(self, number: int, line: StoredLine) -> None:
        """Refuse a line that is not an answer, unless a crash left it.

        A kill can leave the start of a last line, and a power cut can leave zeros.
        """
        looks_like_ours = self._last_place > 0 or line.starts_like_an_answer
        if not line.is_blank and not (line.is_torn and looks_like_ours):
            raise Unusable(f"genq batch did not write line {number} of {self._path}. Choose another output file.")
