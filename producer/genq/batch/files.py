"""The file side of a batch: it gives the runner the rows that need jobs, and writes their answers."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import starmap

from genq.batch.lines import Line
from genq.batch.output import OutputFile
from genq.batch.row_store import Entry, RowStore
from genq.batch.rows import Json, Row, failure, read_row
from genq.openai_api import ApiError
from genq_protocol import JobFailed, Priority


@dataclass(frozen=True)
class BatchFiles:
    row_store: RowStore
    output: OutputFile
    model: str | None
    priority: Priority
    on_answer: Callable[[bool], None]  # Called after each answer, with whether it was an error.

    def runnable(self, served: Container[str | None] | None) -> Iterator[Row]:
        """The rows that still need jobs. Those that are bad, or want a model not in `served`, get their errors."""
        # With `starmap`, no variable keeps a large line in memory while the next is parsed.
        return filter(None, starmap(partial(self._read, served), self.row_store.waiting()))

    def answer(self, entry: Entry, answer: Json) -> None:
        self.output.write(entry, answer)
        self.on_answer(bool(answer.get("error")))

    def fail(self, entry: Entry, error: Exception, as_openai: bool) -> None:
        self.answer(entry, failure(entry, error, as_openai))

    def _read(self, served: Container[str | None] | None, entry: Entry, line: Line) -> Row | None:
        try:
            row = read_row(entry, line, self.model, self.priority)
            if served is not None and (model := row.requests[0].model) not in served:
                hint = f"Without a model of its own, the row would run on {self.model!r}."
                raise JobFailed("model_not_found", f"No worker serves the row's model, {model!r}. {hint}")
        except (ValueError, ApiError, JobFailed) as error:
            as_openai = line.is_openai if line.fields else self.row_store.has_openai_rows
            self.fail(entry, error, as_openai)
            return None
        return row
