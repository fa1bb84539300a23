"""The CPU's sampler kernels against the plain torch reference, and against float64."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from genq_engine.kernels import Kernels
from genq_engine.kernels.chain.edits import Edit
from genq_engine.kernels.chain.settings import FilterSettings
from genq_engine.kernels.cpu import CpuKernels
from tests.sampling.plain import plain_chain
from tests.sampling.random_settings import random_params
from tests.support.sampling import SAMPLERS, assert_same_logits, before_the_draw, make_chain

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
OURS, REFERENCE = CpuKernels(F32), Kernels(torch.device("cpu"), F32)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def logits_with_ties(dtype):
    logits = torch.randn(5, 1003).round(decimals=1).to(dtype)
    logits[2, 5:], logits[3] = -torch.inf, torch.arange(1003)
    return logits


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("k", [1, 2, 40, 500, 600, 1003])
def test_the_reference_ranks_nan_first_and_the_lower_id_on_a_tie(dtype, k):
    logits = logits_with_ties(dtype)
    logits[1, [700, 3]] = torch.nan
    ranked, ids = logits.float().sort(dim=1, descending=True, stable=True)
    best, best_ids = REFERENCE.top_k(logits, k)
    torch.testing.assert_close(best, ranked[:, :k], equal_nan=True, atol=0, rtol=0)
    assert torch.equal(best_ids, ids[:, :k])


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
@pytest.mark.parametrize("k", [1, 2, 40, 128, 129, 600, 1003])
def test_top_k_keeps_the_lower_id_on_a_tie(dtype, k):
    logits = logits_with_ties(dtype)
    ranked, ids = logits.float().sort(dim=1, descending=True, stable=True)
    expected = torch.full(logits.shape, -torch.inf).scatter(1, ids[:, :k], ranked[:, :k])
    (kept,) = OURS.run_filters(logits, [FilterSettings(top_k=k)] * len(logits))
    assert torch.equal(kept.logits, expected)


@pytest.mark.parametrize("scale", [1e-42, 1e-7, 1, 1e7, 5e37])
def test_top_k_is_exact_however_close_or_far_apart_the_logits_are(scale):
    logits = torch.stack([scale * torch.randn(5000), 1 + scale * torch.rand(5000), -((9 * torch.randn(5000)).exp())])
    logits[:, ::7], logits[:, 1::50] = -torch.inf, -3.4e38
    ranked, ids = logits.sort(dim=1, descending=True, stable=True)
    for k in (200, 2500, 4200, 4900):
        (kept,) = OURS.run_filters(logits, [FilterSettings(top_k=k)] * len(logits))
        assert torch.equal(kept.logits, torch.full(logits.shape, -torch.inf).scatter(1, ids[:, :k], ranked[:, :k]))


def test_logits_that_differ_by_a_denormal_are_sampled_even_if_the_cpu_flushes_denormals():
    logits = torch.tensor([[1.3e-38, 1.2e-38]])
    OURS.sample(logits, [FilterSettings()])  # The kernel must be compiled with the usual arithmetic.
    torch.set_flush_denormal(True)
    try:
        assert OURS.sample(logits, [FilterSettings(top_k=2)]).tolist() == [[0, 0.5]]
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize(
    "params",
    [{"top_p": 0.9}, {"top_p": 0.3, "min_keep": 9000}, {"typical_p": 0.8}, {"mirostat": 1, "mirostat_tau": 6}],
    ids=str,
)
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_cuts_deep_in_a_large_vocabulary_equal_the_plain_chain(params, dtype):
    logits = (2 * torch.randn(20_011)).to(dtype).tolist()
    (got,) = before_the_draw([logits], [make_chain(params, len(logits))])
    assert_same_logits(got, list(map(plain_chain(logits, params).get, range(len(logits)))))


def test_a_seed_draws_the_same_token_as_in_the_reference():
    rng = random.Random(0)
    rows = [make_chain(random_params(rng, n, 0.15) | {"seed": n}, 1500, [1, 2, 1]).next_row() for n in range(400)]
    logits = 3 * torch.randn(len(rows), 1500)
    ours, reference = (SAMPLERS[kernels].draw(logits.clone(), rows) for kernels in ("cpu", "reference"))
    assert torch.equal(ours[:, 0], reference[:, 0])
    torch.testing.assert_close(ours[:, 1], reference[:, 1], rtol=1e-4, atol=0)


@pytest.mark.parametrize("size", [1, 31, 512, 1500])
@pytest.mark.parametrize("settings", [FilterSettings(), FilterSettings(top_p=0.999)], ids=["by id", "by rank"])
def test_restricted_rows_draw_as_in_the_reference_and_never_a_removed_token(size, settings):
    logits = 3 * torch.randn(50, size)
    allowed = torch.randint(256, (25, -(-size // 32) * 4), dtype=torch.uint8)
    allowed[:, 0] |= 1
    expected, restricted = logits.clone(), torch.arange(0, 50, 2)
    OURS.remove_disallowed(logits, restricted, allowed)
    REFERENCE.remove_disallowed(expected, restricted, allowed)
    assert torch.equal(logits, expected)
    rows = [settings._replace(draw=draw) for draw in torch.rand(50).tolist()]
    torch.testing.assert_close(OURS.sample(logits, rows), REFERENCE.sample(expected, rows))
    for extreme in (0, 1 - 2**-24):
        assert (OURS.sample(logits, [settings._replace(draw=extreme)] * 50)[:, 1] > 0).all()


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
@pytest.mark.parametrize("top_count", [1, 20])
def test_log_probabilities_match_float64(dtype, top_count):
    logits, token_ids = logits_with_ties(dtype), torch.tensor([0, 1002, 9, 3, 77])
    best_ids = logits.float().sort(dim=1, descending=True, stable=True).indices[:, :top_count]
    ids = torch.cat([token_ids[:, None], best_ids], dim=1)
    values = logits.double().log_softmax(dim=1).gather(1, ids).clamp(min=-3.4e38)
    for kernels in OURS, REFERENCE:
        got = kernels.log_probabilities(logits, token_ids, top_count)
        torch.testing.assert_close(got, torch.cat([ids, values], dim=1).float(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("kernels", [OURS, REFERENCE], ids=["cpu", "reference"])
def test_a_row_with_no_finite_best_logit_has_no_log_probabilities(kernels):
    logits = torch.zeros(5, 300)
    logits[0, 299], logits[1, 100], logits[2, 7], logits[3] = torch.nan, torch.nan, torch.inf, -torch.inf
    values = kernels.log_probabilities(logits, torch.zeros(5, dtype=torch.int64), 2)[:, 3:]
    assert values[:4].isnan().all()
    assert values[4].tolist() == pytest.approx([-math.log(300)] * 3)


def test_arguments_that_would_read_outside_the_logits_are_refused():
    logits = torch.zeros(1, 10)
    with pytest.raises(ValueError, match="2 rows of logits are needed"):
        OURS.sample(logits, [FilterSettings()] * 2)
    for token_id, top_count in [(10, 1), (-1, 1), (0, 11)]:
        with pytest.raises(ValueError, match="vocabulary of 10"):
            OURS.log_probabilities(logits, torch.tensor([token_id]), top_count)
    for row, token_id in [(0, 10), (0, -1), (1, 0)]:
        with pytest.raises(ValueError, match="outside the logits"):
            OURS.apply_edits(logits, [{row: Edit(np.array([token_id]), np.ones(1))}])


def test_edits_of_the_same_logits_apply_in_order_as_in_the_reference():
    logits = torch.randn(3, 20)[:, :9]
    logits[:, :4] = torch.tensor([-torch.inf, torch.inf, torch.nan, 3e38])
    every_token, no_token = np.arange(9), np.arange(0)
    stages = [
        {0: Edit(every_token, np.full(9, 2.0)), 2: Edit(every_token, np.full(9, -np.inf))},
        {0: Edit(every_token, np.zeros(9), 1.5), 1: Edit(every_token, np.linspace(-1, 1, 9), 1e-60)},
        {2: Edit(no_token, np.zeros(0))},
    ]
    expected = logits.clone()
    OURS.apply_edits(logits, stages)
    REFERENCE.apply_edits(expected, stages)
    torch.testing.assert_close(logits, expected, equal_nan=True)


def test_engines_on_different_threads_can_sample_at_once():
    batches = [3 * torch.randn(2, size) for size in (9000, 30_000, 20_000)] * 20
    rows = [FilterSettings(top_p=0.9, draw=0.7)] * 2
    expected = [OURS.sample(logits, rows).tolist() for logits in batches]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda logits: OURS.sample(logits, rows).tolist(), batches)) == expected
