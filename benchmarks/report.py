"""Turns timings into Markdown tables."""

from collections.abc import Mapping, Sequence
from statistics import median

from benchmarks.runner import Timing, Timings
from benchmarks.workloads import SHOWN_IN_SECONDS


def speedups(ours: Sequence[Timing], theirs: Sequence[Timing]) -> list[float]:
    """One ratio for each round, so that drift between rounds cancels out. Above 1, ours is faster."""
    return [our.rate / their.rate for our, their in zip(ours, theirs, strict=True)]


def fastest(by_target: Mapping[str, Sequence[Timing]], names: Sequence[str]) -> str:
    return max(names, key=lambda name: median(timing.rate for timing in by_target[name]))


def speed_table(timings: Timings, targets: Sequence[str]) -> str:
    rows = [[target, *(_speed(name, timings[name][target]) for name in timings)] for target in targets]
    return table(["Output tokens a second", *timings], rows)


def ratio_table(timings: Timings, targets: Sequence[str], peers: Sequence[str]) -> str:
    """Compares the first target with each of the others, and with each workload's fastest peer."""
    subject, *others = targets

    def ratio(name: str, other: str) -> str:
        return _spread(speedups(timings[name][subject], timings[name][other]), digits=2, unit="x")

    rows = [[other, *(ratio(name, other) for name in timings)] for other in others]
    if rivals := [peer for peer in peers if peer != subject]:
        best = {name: fastest(timings[name], rivals) for name in timings}
        rows.append(["the fastest peer", *(f"{ratio(name, peer)} {peer}" for name, peer in best.items())])
    return table([f"Speed of {subject} against", *timings], rows)


def cancel_table(seconds: Mapping[str, Sequence[float]]) -> str:
    rows = [
        [situation, f"{median(tries) * 1000:.0f} ms", f"{max(tries) * 1000:.0f} ms", str(len(tries))]
        for situation, tries in seconds.items()
    ]
    return table(["From cancel to result", "Median", "Worst", "Tries"], rows)


def _speed(workload: str, rounds: Sequence[Timing]) -> str:
    if workload in SHOWN_IN_SECONDS:
        return _spread([timing.seconds for timing in rounds], digits=2, unit=" s")
    return _spread([timing.rate for timing in rounds], digits=1)


def _spread(values: Sequence[float], digits: int, unit: str = "") -> str:
    middle = f"{median(values):.{digits}f}{unit}"
    return middle if len(values) == 1 else f"{middle} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
