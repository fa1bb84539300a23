"""Checks genq on a card, and then prints its figures beside their targets."""

import argparse
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import machine
from benchmarks.errors import BenchmarkError
from benchmarks.gpu import rivals, runs
from benchmarks.gpu.plan import DRY, FULL, Plan
from benchmarks.gpu.roofline import Step
from benchmarks.report import table
from benchmarks.targets.base import PATIENCE

_ONE_STREAM_TARGETS = {"Qwen3-8B": 170, "Qwen3-0.6B": 800}  # Tokens a second.
_LONGEST_RIVAL = 4  # transformers is stopped once it has taken this many times as long as genq.


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="run the same code on the CPU, at tiny sizes")
    parser.add_argument("--no-tests", action="store_true", help="go straight to the figures")
    options = parser.parse_args(arguments)
    plan = DRY if options.dry_run else FULL
    if not (plan.is_dry or torch.cuda.is_available()):
        sys.exit("error: torch finds no GPU here. --dry-run needs none.")
    if not options.no_tests and _run_tests(plan):
        sys.exit("error: the tests failed, so nothing was timed")
    try:
        caveat = "A dry run on the CPU: these figures mean nothing.\n" if plan.is_dry else ""
        print(f"{caveat}Seeded random weights in bfloat16, no speculation, one run each.")
        print(_in_subprocess(machine.describe, plan.device), end="\n\n", flush=True)
        for name in plan.shapes:
            print(_time_shape(plan, name), end="\n\n", flush=True)
        print(_in_subprocess(rivals.compare, plan))
    except BenchmarkError as error:
        sys.exit(f"error: {error}")


def _run_tests(plan: Plan) -> int:
    marker, processes = ("triton", "0") if plan.is_dry else ("cuda", "4")
    command = [sys.executable, "-m", "pytest", "tests/gpu", "-q", "-m", marker, "--numprocesses", processes]
    return subprocess.call(command, cwd=Path(__file__).parents[2])


def _in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """The process then ends, which gives the GPU's memory back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        child = pool.submit(os.getpid).result()
        try:
            return pool.submit(function, *arguments).result(PATIENCE)
        finally:
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)  # Or it would wait for any thread that was left running.


def _time_shape(plan: Plan, name: str) -> str:
    shape = plan.shapes[name]
    with tempfile.TemporaryDirectory(prefix="genq-") as model:
        alone = _in_subprocess(runs.save_and_time_engine, plan, shape, Path(model))
        served = runs.time_worker(plan, model)
        against = _against_transformers(plan, model, served.batch.seconds)
    ceilings = alone.ceilings
    batch = f"{plan.jobs} jobs"
    roofline = ceilings.least_seconds(alone.steps, shape) / served.batch.seconds
    prefill_operations = Step.of([(0, plan.prefill)], 1).operations(shape)
    prefill = prefill_operations / served.prefill_seconds / ceilings.operations_a_second
    cancels = f"{median(served.cancel_seconds) * 1000:.0f} ms, worst {max(served.cancel_seconds) * 1000:.0f}"
    rows = [
        ["One stream", f"{served.single.rate:.0f} tokens/s", str(_ONE_STREAM_TARGETS.get(name, ""))],
        [f"{batch}, {plan.shortest} to {plan.longest:,} tokens in and out", f"{served.batch.rate:.0f} tokens/s", ""],
        [f"{batch}, against the roofline", f"{roofline:.0%}", "70%"],
        [f"{batch}, against transformers' continuous batching", against, "2x"],
        [f"{batch}, against the engine alone", f"{served.batch.rate / alone.batch.rate:.0%}", "95%"],
        [f"Prefill of {plan.prefill:,}, against the matrix rate", f"{prefill:.0%}", "65%" * (name == "Qwen3-8B")],
        [f"Cancel during decode, {batch} running", cancels, "50 ms"],
    ]
    measured = f"{ceilings.bytes_a_second / 1e9:.0f} GB/s and {ceilings.operations_a_second / 1e12:.1f} TFLOP/s"
    return f"{table([f'{name} shape, through Redis', 'Measured', 'Target'], rows)}\nThe device gave {measured}."


def _against_transformers(plan: Plan, model: str, our_seconds: float) -> str:
    patience = max(_LONGEST_RIVAL * our_seconds, 10)
    try:
        theirs = _in_subprocess(runs.time_transformers, plan, model, patience)
    except Exception as error:  # Whatever is wrong with it must not cost the other figures.
        return f"it failed: {error!r:.100}"
    return f"{theirs / our_seconds:.2f}x" if theirs else f"over {patience / our_seconds:.1f}x"


if __name__ == "__main__":
    main()
