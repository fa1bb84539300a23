"""On a CPU, a row's results are the same to the bit, whichever rows share its call and however many threads run it."""

import random

import pytest
import torch

from genq_engine.kernels.cpu import CpuKernels
from genq_engine.sampling.sampler import Sampler, guide
from tests.sampling.random_settings import CHOICES, random_params
from tests.support.sampling import make_chain

SIZE = 2003  # An odd size gives each row of a batch another alignment, and every vectorised loop a tail.
KERNELS = CpuKernels(torch.float32)

in_every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(autouse=True)
def _threads_restored():
    threads = torch.get_num_threads()
    yield
    KERNELS.use_threads(threads)


def random_logits(rows, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    spreads = 0.5 + 5 * torch.rand(rows, 1, generator=generator)
    return (spreads * torch.randn(rows, SIZE, generator=generator)).to(dtype)


def random_batches(rng, count):
    """Yield every row alone, and then in shuffled batches of several sizes, each with its own number of threads."""
    for batch_size, threads in [(1, 1), (2, 2), (7, 1), (40, 3), (count, 1), (count, 2), (count, 4)]:
        KERNELS.use_threads(threads)
        order = rng.sample(range(count), count)
        for first in range(0, count, batch_size):
            yield order[first : first + batch_size]


def laid_out(rng, logits):
    """The logits either packed, or sliced from a wider output layer whose padding must not be read."""
    padding = rng.choice([0, 0, 1, 45])
    return torch.nn.functional.pad(logits, (0, padding), value=torch.nan)[:, :SIZE]


def assert_invariant(count, compute):
    """`compute(rng, members)` gives one result for each member. A float's `repr` differs if any of its bits does."""
    rng, first_results = random.Random(0), {}
    for members in random_batches(rng, count):
        for member, result in zip(members, compute(rng, members), strict=True):
            assert repr(result) == first_results.setdefault(member, repr(result)), member


def every_stage_and_mixes_of_them():
    rng = random.Random(0)
    alone = [{name: value} for name, values in CHOICES.items() for value in values]
    mixes = [random_params(rng, n, chance=rng.choice([0.1, 0.3, 0.6])) for n in range(120)]
    for seed, params in enumerate([{}, *alone, *mixes]):
        cutoffs = rng.choice([None] * 6 + [{"epsilon_cutoff": 0.001}, {"eta_cutoff": 0.002}])
        yield make_chain(params | {"seed": seed}, SIZE, rng.choices(range(4), k=30), generation=cutoffs).next_row()


@in_every_dtype
def test_the_token_and_its_probability(dtype):
    rows = list(every_stage_and_mixes_of_them())
    logits = random_logits(len(rows), dtype)

    def sample(rng, members):
        return Sampler(KERNELS).sample(laid_out(rng, logits[members]), [rows[member] for member in members])

    assert_invariant(len(rows), sample)


@in_every_dtype
@pytest.mark.parametrize("version", [1, 2])
def test_the_state_of_mirostat_over_many_steps(dtype, version):
    jobs, steps = 10, 8
    logits = random_logits(steps * jobs, dtype).view(steps, jobs, SIZE)

    def states(rng, members):
        chains = [make_chain({"mirostat": version, "mirostat_tau": 1 + job, "seed": job}, SIZE) for job in members]
        for step in logits:
            drawn = Sampler(KERNELS).sample(laid_out(rng, step[members]), [chain.next_row() for chain in chains])
            for chain, (token_id, probability) in zip(chains, drawn, strict=True):
                chain.push(token_id)
                chain.adapt(probability)
        return [chain.mu for chain in chains]

    assert_invariant(jobs, states)


@in_every_dtype
def test_log_probabilities_whatever_number_of_top_tokens_other_rows_ask_for(dtype):
    logits, token_ids = random_logits(60, dtype), torch.arange(60) * 33

    def score(rng, members):
        table = KERNELS.log_probabilities(laid_out(rng, logits[members]), token_ids[members], rng.randint(3, 20))
        ids, values = table.chunk(2, dim=1)
        return torch.cat([ids[:, :4], values[:, :4]], dim=1).tolist()

    assert_invariant(len(logits), score)


@in_every_dtype
def test_guidance(dtype):
    own, negative = (random_logits(45, dtype, seed).float() for seed in (1, 2))

    def guided(_rng, members):
        return guide(own[members], negative[members], [0.3 + 0.11 * member for member in members]).tolist()

    assert_invariant(len(own), guided)
