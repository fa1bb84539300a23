"""Snapshots as text for people."""

import sys
from collections.abc import Iterable, Sequence
from datetime import timedelta

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from genq.cli.snapshots import Snapshot
from genq.cli.terminal import inert

_UNLIMITED = 10_000


def job_table(job: Snapshot) -> str:
    error = job["error"] and "{code}: {message}".format(**job["error"])
    rows = [(name, value) for name, value in (job | {"error": error}).items() if value is not None]
    return _table([], rows)


def fleet_tables(fleet: Snapshot) -> str:
    totals = (
        f"Workers: {len(fleet['workers'])}  Running: {fleet['running']:,}  Queued: {fleet['queued']:,}  "
        f"Oldest wait: {_duration(fleet['oldest_wait'])}  Tokens/s: {fleet['tokens_per_second']:,.1f}\n"
    )
    queues = [
        (each["model"], each["priority"], each["queued"], each["running"], _duration(each["oldest_wait"]))
        for each in fleet["queues"]
        if each["queued"] or each["running"]
    ]
    workers = [
        (
            each["name"] + (" (draining)" if each["draining"] else ""),
            each["model"],
            each["device"],
            f"{each['running']}/{each['max_jobs']}",
            f"{each['tokens_per_second']:,.1f}",
            f"{each['cache_use']:.0%}",
        )
        for each in fleet["workers"]
    ]
    tables: list[tuple[list[str], Sequence[Iterable[object]]]] = [
        (["MODEL", "PRIORITY", "QUEUED", "RUNNING", "OLDEST WAIT"], queues),
        (["WORKER", "MODEL", "DEVICE", "RUNNING", "TOKENS/S", "CACHE"], workers),
    ]
    return "\n".join([totals, *(_table(headings, rows) for headings, rows in tables if rows)])


def _table(headings: Sequence[str], rows: Sequence[Iterable[object]]) -> str:
    """Cells are `Text`, since rich would read markup and emoji codes in a string."""
    cells = [[Text(inert(str(cell))) for cell in row] for row in rows]
    columns = [Column(heading, overflow="fold") for heading in headings or [""] * len(cells[0])]
    table = Table(*columns, box=None, pad_edge=False, show_header=bool(headings))
    for row in cells:
        table.add_row(*row)
    console = Console(color_system=None, width=None if sys.stdout.isatty() else _UNLIMITED)
    return "".join(
        "".join(part.text for part in line).rstrip() + "\n" for line in console.render_lines(table, pad=False)
    )


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))
