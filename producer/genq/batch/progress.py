"""Shows on stderr how far a batch has got: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from rich import progress
from rich.console import Console

from genq.batch.row_store import RowStore, Tally
from genq.cli.terminal import note

_LOG_INTERVAL = 30.0
_ERRORS_SHOWN = 3


class Progress:
    def __init__(self, at_start: Tally) -> None:
        self._at_start = at_start
        self._rows = at_start.rows
        self._answered = at_start.answered
        self._errors = at_start.errors
        self._began = self._logged = time.monotonic()
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("rows, {task.fields[errors]} with errors"),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            disable=not sys.stderr.isatty(),
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=self._rows, completed=self._answered, errors=self._errors)

    @contextmanager
    def shown(self) -> Iterator[None]:
        with self._bar:
            yield

    def advance(self, is_error: bool) -> None:
        self._answered += 1
        self._errors += is_error
        self._bar.update(self._task, completed=self._answered, errors=self._errors)
        if self._bar.disable and time.monotonic() > self._logged + _LOG_INTERVAL:
            self._logged = time.monotonic()
            note(f"{self._answered:,} of {self._rows:,} rows, {self._errors:,} with errors.")

    def print_summary(self, row_store: RowStore) -> None:
        rows, answered, errors, cut_off, prompt_tokens, completion_tokens = row_store.tally()
        for message in row_store.first_errors(_ERRORS_SHOWN):
            note(message)
        if errors > _ERRORS_SHOWN:
            note(f"The output has {errors - _ERRORS_SHOWN:,} more errors.")
        counts = f"{answered - errors:,} with results, {errors:,} with errors"
        left = f", {rows - answered:,} left for the next run" if answered < rows else ""
        now = f"{answered - self._at_start.answered:,} in {time.monotonic() - self._began:.1f} s"
        note(f"Of {rows:,} {'row' if rows == 1 else 'rows'}, {counts}{left}. This run wrote {now}.")
        tokens = f"{prompt_tokens:,} prompt tokens and {completion_tokens:,} completion tokens"
        note(f"In all, {cut_off:,} {'row was' if cut_off == 1 else 'rows were'} cut off, and the rows used {tokens}.")


def busy(doing: str) -> AbstractContextManager[object]:
    """A spinner, on a terminal, for a stage that takes seconds in a large batch."""
    return Console(stderr=True, quiet=not sys.stderr.isatty()).status(doing)
