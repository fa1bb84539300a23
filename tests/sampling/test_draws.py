"""The draw: its distribution, its independence of the batch, and its extremes."""

import math
import random
from collections import Counter

import pytest
import torch

from genq_engine.sampling.sampler import NO_TOKEN
from genq_protocol import Sampling
from tests.sampling.plain import plain_chain, softmax
from tests.support.sampling import SAMPLERS, make_chain

CHAINS = [
    {},
    {"temperature": 0.5},
    {"top_k": 5, "temperature": 2.0},
    {"top_k": 200},
    {"top_p": 0.6, "temperature": 3.0},
    {"top_p": 0.995, "temperature": 50.0},
    {"min_p": 0.2, "temperature": 4.0},
    {"top_k": 12, "top_p": 0.8, "min_p": 0.05, "temperature": 1.5},
    {"top_k": 10**12, "top_p": 0.9},
    {"typical_p": 0.7},
    {"top_n_sigma": 1.5, "dynatemp_range": 0.8},
    {"xtc_probability": 1, "xtc_threshold": 0.03, "logit_bias": {3: 2.0, 4: False}},
    {"mirostat": 1, "mirostat_tau": 3},
    {"mirostat": 2, "mirostat_tau": 4, "temperature": 1.2},
]


def sample(logits, chains, kernels, positions=None):
    rows = [
        make_chain(chain, logits.shape[1], written=[0] * position).next_row()
        for chain, position in zip(chains, positions or range(len(chains)), strict=True)
    ]
    return [drawn.token_id for drawn in SAMPLERS[kernels].sample(logits.clone(), rows)]


def draw_many(logits, params, draws):
    chain, rows = make_chain(params, len(logits)), []
    for _ in range(draws):
        rows.append(chain.next_row())
        chain.push(0)
    return Counter(drawn.token_id for drawn in SAMPLERS["cpu"].sample(torch.tensor(logits).repeat(draws, 1), rows))


@pytest.mark.parametrize("chain", CHAINS, ids=str)
def test_draws_follow_the_filtered_distribution(chain):
    rng, draws = random.Random(0), 10_000
    logits = [rng.gauss(0, 2) for _ in range(400)]
    expected, counts = softmax(plain_chain(logits, chain)), draw_many(logits, chain, draws)
    assert counts.keys() <= expected.keys()
    for token, p in expected.items():
        assert abs(counts[token] - draws * p) < 4.5 * math.sqrt(draws * p) + 2


@pytest.mark.parametrize("kernels", SAMPLERS)
def test_a_row_draws_the_same_alone_and_in_a_mixed_batch(kernels):
    chains = [chain | {"seed": seed} for seed in range(5) for chain in [*CHAINS, {"temperature": 0}]]
    logits = 2 * torch.randn(len(chains), 3000, generator=torch.Generator().manual_seed(0))
    alone = [sample(logits[row, None], [chain], kernels, [row])[0] for row, chain in enumerate(chains)]
    assert sample(logits, chains, kernels) == alone


@pytest.mark.parametrize(
    "chain",
    [{"temperature": t} for t in (0, -1, 1e-320, 1e-29, 1e-8)] + [{"top_p": 0}, {"top_p": 1e-60}, {"min_p": 1}],
    ids=str,
)
def test_tiny_settings_are_greedy(chain):
    assert draw_many([1.0, 300.0, 299.9, -5.0], chain, 200) == {1: 200}


def test_a_huge_temperature_revives_no_removed_token():
    assert draw_many([0.0, -math.inf, 5.0, 9.0], {"temperature": 1e300}, 200).keys() == {0, 2, 3}


def test_ties_go_to_the_lower_id_and_top_p_stops_on_reaching_its_mass():
    assert draw_many([0.0, 1.0, 1.0, 1.0], {"temperature": 0}, 5).keys() == {1}
    assert draw_many([0.0, 1.0, 1.0, 1.0], {"top_k": 2}, 200).keys() == {1, 2}
    assert draw_many([1.0, 1.0, 1.0, 1.0], {"top_p": 0.5}, 200).keys() == {0, 1}


@pytest.mark.parametrize("chain", [*CHAINS, {"temperature": 0}], ids=str)
@pytest.mark.parametrize("kernels", SAMPLERS)
def test_a_non_finite_row_gives_no_token_and_spares_the_rest(chain, kernels):
    logits = torch.zeros(4, 300)
    logits[0, 299], logits[1, 7], logits[2], logits[3, 42] = torch.nan, torch.inf, -torch.inf, 1e4
    assert sample(logits, [chain] * 4, kernels) == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 42]


@pytest.mark.parametrize("field", ["temperature", "top_p", "min_p", "top_n_sigma", "dry_base", "guidance_scale"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_non_finite_settings_are_refused(field, value):
    with pytest.raises(ValueError, match=field):
        Sampling(**{field: value})


def test_xtc_fires_with_its_probability_and_independently_of_the_draw():
    counts = draw_many([math.log(0.6), math.log(0.4)], {"xtc_probability": 0.25}, 10_000)
    assert counts[0] == pytest.approx(10_000 * 0.75 * 0.6, abs=200)


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_moves_mu_by_the_surprise_and_settles_on_its_target(version):
    params = {"mirostat": version, "mirostat_tau": 3, "mirostat_eta": 0.2}
    logits = [-1.1 * math.log(rank) for rank in range(1, 1001)]
    chain, mu, surprises = make_chain(params, len(logits)), 6, []
    for _ in range(300):
        (drawn,) = SAMPLERS["cpu"].sample(torch.tensor([logits]), [chain.next_row()])
        chain.push(drawn.token_id)
        chain.adapt(drawn.probability)
        surprises.append(-math.log2(softmax(plain_chain(logits, params, mu=mu))[drawn.token_id]))
        mu -= 0.2 * (surprises[-1] - 3)
        assert chain.mu == pytest.approx(mu, abs=1e-3)
    assert sum(surprises) / 300 == pytest.approx(3, abs=0.1)
