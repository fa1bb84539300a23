"""The sampler alone, on random logits: `python -m benchmarks.sampler`."""

import argparse
import time
from statistics import median
from typing import Any

import torch

from benchmarks.features import WHOLE_CHAIN
from benchmarks.report import table
from benchmarks.workloads import SAMPLING
from genq_engine.kernels import choose_kernels
from genq_engine.sampling.breakers import Breakers
from genq_engine.sampling.chain import Chain
from genq_engine.sampling.defaults import model_defaults, resolve_sampling
from genq_engine.sampling.sampler import Sampler
from genq_protocol import Sampling

REPEATED = 1000
COSTLY = WHOLE_CHAIN | {"top_k": 0, "top_n_sigma": 0, "typical_p": 0.999, "min_p": 0}  # It ranks every token.

# Each job's settings, and its prompt's length.
BATCHES: dict[str, list[tuple[dict[str, Any], int]]] = {
    "1 plain job": [({}, 8000)],
    "1 job with DRY over 8,000 copies of one token": [({"dry_multiplier": 0.8}, 8000)],
    "1 job with the whole chain": [(WHOLE_CHAIN, 128)],
    "1 costly job": [(COSTLY, 128)],
    "63 plain jobs": [({}, 128)] * 63,
    "63 plain jobs and the costly one": [({}, 128)] * 63 + [(COSTLY, 128)],
    "64 jobs with the whole chain": [(WHOLE_CHAIN, 128)] * 64,
    "the same with no top-k": [(WHOLE_CHAIN | {"top_k": 0}, 128)] * 64,
    "64 jobs with temperature alone": [({"top_k": 0, "top_p": 1}, 128)] * 64,
    "64 jobs with top-p alone": [({"top_k": 0}, 128)] * 64,
    "64 jobs with mirostat 1": [({"mirostat": 1}, 128)] * 64,
    "64 jobs with mirostat 2": [({"mirostat": 2}, 128)] * 64,
}


def make_chain(settings: dict[str, Any], length: int, vocab_size: int) -> Chain:
    sampling = resolve_sampling(Sampling(**SAMPLING | settings), model_defaults({}), 10**6)
    breakers = Breakers([([0], ())], vocab_size) if sampling.dry_multiplier else None
    return Chain(sampling, [REPEATED] * length, vocab_size, breakers=breakers)


@torch.inference_mode()
def time_steps(sampler: Sampler, chains: list[Chain], logits: torch.Tensor, steps: int) -> float:
    """The median seconds for a step, including the update of each job's state. Every job repeats one token."""
    seconds = []
    for _ in range(steps + 1):
        fresh = logits[: len(chains)].clone()
        start = time.perf_counter()
        sampler.sample(fresh, [chain.next_row() for chain in chains])
        for chain in chains:
            chain.push(REPEATED)
        seconds.append(time.perf_counter() - start)
    return median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sampler", description=__doc__)
    parser.add_argument("--vocab-sizes", nargs="+", type=int, default=[49_152, 151_936])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    sampler = Sampler(choose_kernels(options.device, torch.float32))
    rows = [[name] for name in BATCHES]
    for size in options.vocab_sizes:
        logits = 3 * torch.randn(64, size, generator=torch.Generator().manual_seed(0)).to(options.device)
        for row, jobs in zip(rows, BATCHES.values(), strict=True):
            chains = [make_chain(settings, length, size) for settings, length in jobs]
            row.append(f"{time_steps(sampler, chains, logits, options.steps) * 1000:.2f}")
    print(table(["Milliseconds a step, by vocabulary", *(f"{size:,}" for size in options.vocab_sizes)], rows))


if __name__ == "__main__":
    main()
