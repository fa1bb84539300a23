"""The sampler alone, on random logits or on a model's: `python -m benchmarks.sampler`."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.features import WHOLE_CHAIN
from benchmarks.report import table
from benchmarks.workloads import SAMPLING
from genq_engine.kernels import Kernels, choose_kernels
from genq_engine.sampling.breakers import Breakers
from genq_engine.sampling.chain import Chain
from genq_engine.sampling.defaults import model_defaults, resolve_sampling
from genq_engine.sampling.sampler import Sampler
from genq_protocol import Sampling

REPEATED = 1000
MOST_JOBS = 64
PROMPTS = ["Once upon a time", "The main causes of the", "def parse(text):", "Question: How do I"]
COSTLY = WHOLE_CHAIN | {"top_k": 0, "top_n_sigma": 0, "typical_p": 0.999, "min_p": 0}  # It ranks every token.

# Each job's settings, and its prompt's length.
BATCHES: dict[str, list[tuple[dict[str, Any], int]]] = {
    "1 plain job": [({}, 8000)],
    "1 greedy job": [({"temperature": 0}, 8000)],
    "1 job with DRY over 8,000 copies of one token": [({"dry_multiplier": 0.8}, 8000)],
    "1 job with the whole chain": [(WHOLE_CHAIN, 128)],
    "1 costly job": [(COSTLY, 128)],
    "63 plain jobs": [({}, 128)] * 63,
    "63 plain jobs and the costly one": [({}, 128)] * 63 + [(COSTLY, 128)],
    "64 jobs with the whole chain": [(WHOLE_CHAIN, 128)] * 64,
    "the same with no top-k": [(WHOLE_CHAIN | {"top_k": 0}, 128)] * 64,
    "64 jobs with temperature alone": [({"top_k": 0, "top_p": 1}, 128)] * 64,
    "64 jobs with top-p alone": [({"top_k": 0}, 128)] * 64,
    "64 jobs with typical-p alone": [({"top_k": 0, "top_p": 1, "typical_p": 0.9}, 128)] * 64,
    "64 jobs with mirostat 1": [({"mirostat": 1}, 128)] * 64,
    "64 jobs with mirostat 2": [({"mirostat": 2}, 128)] * 64,
}


def make_chain(settings: dict[str, Any], length: int, vocab_size: int) -> Chain:
    sampling = resolve_sampling(Sampling(**SAMPLING | settings), model_defaults({}), 10**6)
    breakers = Breakers([([0], ())], vocab_size) if sampling.dry_multiplier else None
    return Chain(sampling, [REPEATED] * length, vocab_size, breakers=breakers)


def model_logits(name: str) -> torch.Tensor:
    """The logits at each position of a few texts that the model writes itself."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    length = MOST_JOBS // len(PROMPTS)
    torch.manual_seed(0)
    rows = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        text = model.generate(**inputs, do_sample=True, min_new_tokens=length, max_new_tokens=length)
        rows.append(model(text).logits[0, -length:])
    return torch.cat(rows)


def sample_step(sampler: Sampler, chains: list[Chain], logits: torch.Tensor) -> None:
    """This includes the update of each job's state. Every job repeats one token."""
    sampler.sample(logits, [chain.next_row() for chain in chains])
    for chain in chains:
        chain.push(REPEATED)


def median_seconds(step: Callable[[torch.Tensor], object], logits: torch.Tensor, jobs: int, steps: int) -> float:
    """Each step gets other rows, and a fresh copy of them, because the sampler may overwrite its logits."""
    seconds = []
    for number in range(steps + 1):
        first = number % (len(logits) - jobs + 1)
        fresh = logits[first : first + jobs].clone()
        start = time.perf_counter()
        step(fresh)
        seconds.append(time.perf_counter() - start)
    return median(seconds[1:])


def time_batches(kernels: Kernels, logits: torch.Tensor, steps: int) -> dict[str, float]:
    seconds = {}
    for name, jobs in BATCHES.items():
        chains = [make_chain(settings, length, logits.shape[1]) for settings, length in jobs]
        seconds[name] = median_seconds(partial(sample_step, Sampler(kernels), chains), logits, len(jobs), steps)
    token_ids = torch.full([MOST_JOBS], REPEATED, device=logits.device)
    seconds["the top 20 log-probabilities of 64 jobs"] = median_seconds(
        lambda fresh: kernels.log_probabilities(fresh, token_ids, 20).tolist(), logits, MOST_JOBS, steps
    )
    return seconds


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sampler", description=__doc__)
    parser.add_argument("--vocab-sizes", nargs="+", type=int, default=[49_152, 151_936])
    parser.add_argument("--model", help="also time the sampler on this model's logits")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    generator = torch.Generator().manual_seed(0)
    inputs = {f"{size:,}": 3 * torch.randn(MOST_JOBS, size, generator=generator) for size in options.vocab_sizes}
    if options.model:
        inputs[options.model] = model_logits(options.model)
    kernels = choose_kernels(options.device, torch.float32)
    columns = [time_batches(kernels, logits.to(options.device), options.steps) for logits in inputs.values()]
    rows = [[name, *(f"{column[name] * 1000:.3f}" for column in columns)] for name in columns[0]]
    print(table(["Milliseconds a step, by vocabulary", *inputs], rows))


if __name__ == "__main__":
    main()
