"""`genq status`."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated

import typer

from genq.async_client import AsyncClient
from genq.cli import snapshots
from genq.cli.exits import distinct_statuses
from genq.cli.options import AsJson, RedisUrl, endpoint_of
from genq.cli.snapshots import Snapshot
from genq.cli.terminal import note, show, show_json
from genq_protocol import RedisUnavailable


@distinct_statuses()
def status(
    job_id: Annotated[str | None, typer.Argument(metavar="ID", help="A job. Default: the whole fleet.")] = None,
    redis_url: RedisUrl = None,
    # GENQ_MODEL is not read. A job often waits because the workers serve another name, so they must not be hidden.
    model: Annotated[str | None, typer.Option(help="Show only this model's queues and workers.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep looking, until Ctrl-C or the job's end.")] = False,
    interval: Annotated[float, typer.Option(min=0.05, help="Seconds between looks.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Show a job, or the queues and workers."""

    async def show_snapshots(display: Callable[[Snapshot], None]) -> None:
        async with AsyncClient(endpoint_of(redis_url)) as client:
            look = partial(snapshots.of_fleet, client, model)
            if job_id is not None:
                look = partial(snapshots.of_job, client, job_id)
            snapshot = await look()
            display(snapshot)
            while watch and snapshot.get("status") not in snapshots.ENDED:
                snapshot = await _look_again(look, interval)
                display(snapshot)

    if as_json:
        asyncio.run(show_snapshots(show_json))
    else:
        with _tables(of_job=job_id is not None, watch=watch) as display:
            asyncio.run(show_snapshots(display))


async def _look_again(look: Callable[[], Awaitable[Snapshot]], interval: float) -> Snapshot:
    """During an outage, print one note and keep trying at the user's interval."""
    said = False
    while True:
        await asyncio.sleep(interval)
        try:
            return await look()
        except RedisUnavailable as error:
            if not said:
                note(f"{error} Trying again.")
            said = True


@contextmanager
def _tables(of_job: bool, watch: bool) -> Iterator[Callable[[Snapshot], None]]:
    from genq.cli.tables import fleet_tables, job_table  # Scripts are spared the import of rich.

    as_text = job_table if of_job else fleet_tables
    if watch and sys.stdout.isatty():
        from rich.live import Live
        from rich.text import Text

        with Live(auto_refresh=False, redirect_stderr=sys.stderr.isatty()) as live:
            yield lambda snapshot: live.update(Text(as_text(snapshot).rstrip()), refresh=True)
    else:
        yield lambda snapshot: show(as_text(snapshot) + ("\n" if watch else ""), sys.stdout)
