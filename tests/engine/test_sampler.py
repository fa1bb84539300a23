"""The sampler against the same chain written out for one row in plain Python."""

import math
import random
from collections import Counter

import pytest
import torch

from genq_engine.kernels import choose_kernels
from genq_engine.sampling.sampler import NO_TOKEN, Sampler, SamplerSettings
from genq_protocol import Sampling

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
]


def sample(logits, chains, positions=None):
    settings = [SamplerSettings.of(Sampling(**{"temperature": 1, "seed": 7} | chain)) for chain in chains]
    sampler = Sampler(choose_kernels(torch.device("cpu"), torch.float32).top_k)
    return sampler.sample(logits, settings, positions or list(range(len(chains))))


def draw_many(logits, chain, draws):
    return Counter(sample(torch.tensor(logits).repeat(draws, 1), [chain] * draws))


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    live = sorted(range(len(logits)), key=lambda token: -logits[token])[: top_k or None]
    total, mass, kept = sum(math.exp(logits[token]) for token in live), 0.0, []
    for token in live:
        kept.append(token)
        mass += math.exp(logits[token]) / total
        if mass >= top_p:
            break
    kept = [token for token in kept if math.exp(logits[token] - logits[kept[0]]) >= min_p]
    weights = {token: math.exp(logits[token] / temperature) for token in kept}
    return {token: weight / sum(weights.values()) for token, weight in weights.items()}


@pytest.mark.parametrize("chain", CHAINS, ids=str)
def test_draws_follow_the_filtered_distribution(chain):
    rng, draws = random.Random(0), 10_000
    logits = [rng.gauss(0, 2) for _ in range(400)]
    expected, counts = probabilities(logits, **chain), draw_many(logits, chain, draws)
    assert counts.keys() <= expected.keys()
    for token, p in expected.items():
        assert abs(counts[token] - draws * p) < 4.5 * math.sqrt(draws * p) + 2


def test_a_row_draws_the_same_alone_and_in_a_mixed_batch():
    chains = [chain | {"seed": seed} for seed in range(5) for chain in [*CHAINS, {"temperature": 0}]]
    logits = 2 * torch.randn(len(chains), 3000, generator=torch.Generator().manual_seed(0))
    alone = [sample(logits[row, None], [chain], [row])[0] for row, chain in enumerate(chains)]
    assert sample(logits, chains) == alone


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
def test_a_non_finite_row_gives_no_token_and_spares_the_rest(chain):
    logits = torch.zeros(4, 300)
    logits[0, 299], logits[1, 7], logits[2], logits[3, 42] = torch.nan, torch.inf, -torch.inf, 1e4
    assert sample(logits, [chain] * 4) == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 42]


@pytest.mark.parametrize("field", ["temperature", "top_p", "min_p"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_non_finite_settings_are_refused(field, value):
    with pytest.raises(ValueError, match=field):
        Sampling(**{field: value})
