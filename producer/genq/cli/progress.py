"""A line on a terminal that says what a job is doing while it has nothing to print."""

import sys
from typing import Self

from genq_protocol import Event, Prefill, Started


class ProgressLine:
    """The line vanishes when it is cleared. It never appears unless stderr is a terminal."""

    def __init__(self, description: str) -> None:
        self._bar = None
        if sys.stderr.isatty():
            from rich import console, progress  # Scripts are spared the import.

            self._bar = progress.Progress(
                "{task.description}",
                progress.BarColumn(),
                progress.TaskProgressColumn("{task.completed:,}/{task.total:,} tokens"),
                progress.TimeElapsedColumn(),
                console=console.Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task(description, total=None)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_exception: object) -> None:
        self.clear()

    def follow(self, event: Event) -> None:
        if not self._bar:
            return
        if isinstance(event, Started):
            self._bar.update(self._task, description="Reading the prompt", completed=0, total=event.prompt_tokens)
        elif isinstance(event, Prefill):
            self._bar.update(self._task, completed=event.done, total=event.total)
        elif self._bar.tasks[0].total is not None:
            self._bar.remove_task(self._task)
            self._task = self._bar.add_task("Writing", total=None)

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
