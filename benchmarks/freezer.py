"""Pauses the peers that are not being timed. An idle server still polls, which slows others on the same cores."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil

from benchmarks.errors import BenchmarkError


class Freezer:
    def __init__(self, process_ids: Mapping[str, int]) -> None:
        """`process_ids` has each peer's main process, by the peer's name."""
        try:
            self._processes = {name: psutil.Process(number) for name, number in process_ids.items()}
        except psutil.NoSuchProcess as error:
            raise BenchmarkError(f"--freeze: there is no process {error.pid}") from None

    @contextmanager
    def all_frozen(self) -> Iterator[None]:
        try:
            for name in self._processes:
                self._signal(name, psutil.Process.suspend)
            yield
        finally:
            for name in self._processes:
                self._signal(name, psutil.Process.resume)

    @contextmanager
    def thawed(self, name: str) -> Iterator[None]:
        """Let one target run, inside `all_frozen`."""
        self._signal(name, psutil.Process.resume)
        yield
        self._signal(name, psutil.Process.suspend)

    def _signal(self, name: str, send: Callable[[psutil.Process], None]) -> None:
        if main := self._processes.get(name):
            with suppress(psutil.NoSuchProcess):  # The request to a peer that has died gives the error.
                for process in [main, *main.children(recursive=True)]:
                    send(process)
