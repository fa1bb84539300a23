"""One run of a batch, from opening its files to its summary."""

import io
import os
import sys
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from genq import Client
from genq.batch.errors import Unusable
from genq.batch.files import BatchFiles
from genq.batch.lines import read_lines
from genq.batch.lock import OutputLock, lock_output
from genq.batch.output import OutputFile
from genq.batch.progress import Progress, busy
from genq.batch.row_store import RowStore
from genq.batch.runner import Runner
from genq.batch.window import JOBS_PER_SLOT, Window
from genq.cli.engine_options import DEMO_MODEL
from genq.cli.terminal import note
from genq_protocol import Priority, RedisUnavailable
from genq_protocol.store import Endpoint


@dataclass(frozen=True)
class BatchSettings:
    source: Path
    output: Path
    endpoint: Endpoint | None  # None runs it embedded.
    model: str | None
    priority: Priority
    window: int | None
    retry_errors: bool
    prune: bool
    engine: dict[str, Any]


def run_batch(settings: BatchSettings) -> bool:
    """Whether every row has a result."""
    path = Path(os.path.realpath(settings.output))
    with closing(RowStore()) as row_store:
        with _open_source(settings.source) as source, busy("Reading the input"):
            _check_output(settings.output, source)
            row_store.add(read_lines(source))
            model = _default_model(settings, row_store)
            row_store.assign_keys(model)
        with lock_output(path) as lock, closing(OutputFile(path, row_store)) as output:
            with busy("Reading the output"):
                output.resume(settings.retry_errors, settings.prune)
            progress = Progress(row_store.tally())
            files = BatchFiles(row_store, output, model, settings.priority, progress.advance)
            try:
                _work(settings, files, lock, progress)
                with busy("Putting the output in order"):
                    output.tidy()
            finally:
                progress.print_summary(row_store)
        return not row_store.tally().errors


def _open_source(source: Path) -> io.BufferedReader:
    try:
        return open(sys.stdin.fileno(), "rb", closefd=False) if source == Path("-") else source.open("rb")
    except OSError as error:
        raise Unusable(f"Cannot read {source}: {error.strerror}.") from None


def _check_output(output: Path, source: io.BufferedReader) -> None:
    if output == Path("-") or (output.exists() and not output.is_file()):
        raise Unusable(f"The output is the record of what is done, so it has to be a regular file: {output} is not.")
    if output.exists() and os.path.samestat(output.stat(), os.fstat(source.fileno())):
        raise Unusable(f"{output} is the input. Choose another output file.")
    if not output.parent.is_dir():
        raise Unusable(f"There is no folder {output.parent} for the output.")


def _default_model(settings: BatchSettings, row_store: RowStore) -> str | None:
    if not settings.endpoint:
        return settings.model or row_store.commonest_model() or DEMO_MODEL
    if not (settings.model or row_store.commonest_model()) and row_store.tally().rows:
        raise Unusable("No row names a model. Give --model, or set GENQ_MODEL.")
    return settings.model


def _work(settings: BatchSettings, files: BatchFiles, lock: OutputLock, progress: Progress) -> None:
    if settings.endpoint:
        if any(files.runnable(None)) or lock.has_jobs:
            with Client(settings.endpoint) as client, progress.shown():
                _drive(client, files, lock, Window(settings.window))
        return
    if lock.has_jobs:
        note("An earlier run left jobs in a Redis. To collect them and not do them again, give its --redis-url.")
    model = files.model
    if any(files.runnable({model})):
        note(f"No Redis is configured, so {model} runs in this process.")
        with _embedded(model, settings.engine) as client, progress.shown(), TemporaryFile() as throwaway:
            slots = sum(worker.max_jobs for worker in client.workers())
            window = Window(settings.window or JOBS_PER_SLOT * slots)
            # These jobs vanish with the private Redis, so the real lock file must not record them.
            _drive(client, files, OutputLock(settings.output, throwaway), window)


def _embedded(model: str | None, engine: dict[str, Any]) -> AbstractContextManager[Client]:
    """The worker mounts itself through an entry point, so the client never imports it."""
    started: AbstractContextManager[Client] = entry_points(group="genq.embedded")["embedded"].load()(
        model, quiet=True, **engine
    )
    return started


def _drive(client: Client, files: BatchFiles, lock: OutputLock, window: Window) -> None:
    """Run on the client's thread, where Ctrl-C cannot come between two actions that belong together."""
    backend = client._backend()
    runner = Runner(backend.client, files, lock, window)
    try:
        backend.loop.run(runner.run())
    except KeyboardInterrupt:
        try:
            backend.loop.run(runner.withdraw())
        except (RedisUnavailable, TimeoutError):
            note("Redis did not answer, so the batch's jobs are still there. The next run takes them up.")
        raise
