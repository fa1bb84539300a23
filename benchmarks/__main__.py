"""Opens the chosen targets, times them and prints the report.

Each target is imported only when chosen, so timing a remote fleet or a peer needs no torch.
"""

import asyncio
import gc
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing

from benchmarks import machine, report, workloads
from benchmarks.errors import BenchmarkError
from benchmarks.freezer import Freezer
from benchmarks.options import INTERFACES, THROUGH_REDIS, engine_settings, parse
from benchmarks.runner import run_rounds
from benchmarks.targets.base import Target
from benchmarks.targets.peer import PeerTarget
from benchmarks.workloads import TEXT_WORKLOADS, WORKLOADS
from genq import Client
from genq_protocol import GenqError
from genq_worker import embedded


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    names = [name for name in [*WORKLOADS, *TEXT_WORKLOADS] if name in options.workloads]
    cancels = "cancel" in options.workloads
    latency = "latency" in options.workloads
    run = f"{options.model}, {options.dtype} on {options.device}, seed {options.seed}"
    if options.smaller:
        run += ", smaller workloads"
    if options.draft_model:
        run += f"\ngenq's draft model was {options.draft_model}."
    if options.redis_url:
        run += "\ngenq ran on an existing fleet, with that fleet's hardware, dtype, device and speculation."
    try:
        with ExitStack() as stack:
            if not options.redis_url and (cancels or set(options.targets) & set(THROUGH_REDIS)):
                from benchmarks.fleet import local_fleet

                fleet = local_fleet(options.model, **engine_settings(options))
                options.redis_url = stack.enter_context(fleet)
            speeds = _time_workloads(options, names, list(_open_targets(options, stack))) if names else []
            print(f"{machine.describe(options.device)}\n{run}", *speeds, sep="\n\n", flush=True)
            if cancels:
                print(f"\n{_time_cancels(options)}")
            if latency:
                print(f"\n{_time_latency(options)}")
    except (BenchmarkError, GenqError, TimeoutError) as error:
        sys.exit(f"error: {error}")


def _open_targets(options: Namespace, stack: ExitStack) -> Iterator[Target]:
    """The report compares the first target with each of the others."""
    if "genq" in options.targets:
        from benchmarks.targets.client import ClientTarget

        for feature in [None, *options.features]:
            yield ClientTarget(options.redis_url, options.model, feature)
    for name in options.targets:
        if name in INTERFACES and name != "genq":
            yield from _open_interface(name, options, stack)
    for name, changes in [("engine", {}), ("no-speculation", {"speculation": False, "draft_model": None})]:
        if name in options.targets:
            from benchmarks.targets.engine import EngineTarget

            yield EngineTarget(name, options.model, **engine_settings(options) | changes)
    for name, url in options.peers:
        yield stack.enter_context(closing(PeerTarget(name, url, options.model)))
    if "transformers" in options.targets:
        from benchmarks.targets.generate import GenerateTarget

        dtype, job_limit = options.transformers_dtype, options.transformers_jobs
        yield GenerateTarget(options.model, dtype, options.device, job_limit)


def _open_interface(name: str, options: Namespace, stack: ExitStack) -> list[Target]:
    from benchmarks.targets import interfaces

    flags = ["--redis-url", options.redis_url, "--model", options.model]
    variants = [(f"{name} with {feature}" if feature else name, feature) for feature in [None, *options.features]]
    if name == "cli":
        return [interfaces.CommandTarget(name, None, flags)]
    if name == "batch-file":
        return [interfaces.BatchFileTarget(*variant, flags) for variant in variants]
    if name == "gateway":
        url = stack.enter_context(interfaces.local_gateway(flags))
        return [stack.enter_context(closing(interfaces.gateway_target(*each, url, options.model))) for each in variants]
    if name == "sync":
        client = stack.enter_context(Client(options.redis_url, model=options.model))
    else:
        client = stack.enter_context(embedded(options.model, **engine_settings(options)))
    return [interfaces.SyncTarget(*variant, client) for variant in variants]


def _time_workloads(options: Namespace, names: list[str], targets: list[Target]) -> list[str]:
    """Returns the report's paragraphs."""

    def build(name: str, round_number: int) -> workloads.Workload:
        return workloads.build(name, options.seed, round_number, options.model, options.smaller)

    gc.freeze()  # A full collection, with torch loaded here, would add a third of a second to some target's time.
    freezer = Freezer(dict(options.frozen))
    with freezer.all_frozen():
        timings = run_rounds(targets, names, options.rounds, workloads.warm_up(options.seed), build, freezer)
    gc.unfreeze()
    labels = [target.name for target in targets]
    paragraphs = [report.speed_table(timings, labels)]
    if len(targets) > 1:
        paragraphs.append(report.ratio_table(timings, labels, [name for name, _ in options.peers]))
    notes = [f"Rounds: {options.rounds}. Cells hold the median (and range). Ratios pair up each round."]
    if "transformers" in options.targets:
        notes.append(f"transformers ran in {options.transformers_dtype}, one job at a time.")
        if options.transformers_jobs:
            notes.append(f"It ran only the first {options.transformers_jobs} of each workload's jobs.")
    return [*paragraphs, "\n".join(notes)]


def _time_cancels(options: Namespace) -> str:
    from benchmarks.cancel import measure_cancels

    measuring = measure_cancels(options.redis_url, options.model, options.seed, options.cancel_tries)
    return report.cancel_table(asyncio.run(measuring))


def _time_latency(options: Namespace) -> str:
    from benchmarks.latency import measure_latency

    redis_url = options.redis_url if "genq" in options.targets else None
    return asyncio.run(measure_latency(redis_url, options.peers, options.model, options.seed))


if __name__ == "__main__":
    main()
