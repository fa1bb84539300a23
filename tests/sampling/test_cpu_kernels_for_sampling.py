"""The CPU's sampler kernels against the plain torch reference."""

import pytest
import torch

from genq_engine.kernels import Kernels
from genq_engine.kernels.cpu import CpuKernels

CPU = torch.device("cpu")
F32, BF16 = torch.float32, torch.bfloat16


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("k", [1, 2, 40, 500, 600, 1003])
def test_top_k_ranks_nan_first_and_the_lower_id_on_a_tie(dtype, k):
    logits = torch.randn(5, 1003).round(decimals=1).to(dtype)
    logits[1, [700, 3]], logits[2, 5:], logits[3] = torch.nan, -torch.inf, torch.arange(1003)
    ranked, ids = logits.float().sort(dim=1, descending=True, stable=True)
    for kernels in CpuKernels(dtype), Kernels(CPU, dtype):
        best, best_ids = kernels.top_k(logits, k)
        torch.testing.assert_close(best, ranked[:, :k], equal_nan=True, atol=0, rtol=0)
        assert torch.equal(best_ids, ids[:, :k])


@pytest.mark.parametrize("size", [1, 31, 512, 1500])
def test_passes_over_logits_match_the_reference(size):
    ours, reference = CpuKernels(torch.float32), Kernels(torch.device("cpu"), torch.float32)
    generator = torch.Generator().manual_seed(size)
    logits, draws = 3 * torch.randn(50, size, generator=generator), torch.rand(50, 1, generator=generator)
    allowed = torch.randint(256, (25, -(-size // 32) * 4), dtype=torch.uint8, generator=generator)
    allowed[:, 0] |= 1
    draws[:2, 0] = torch.tensor([0, 1 - 2**-24])
    expected, rows = logits.clone(), torch.arange(0, 50, 2)
    ours.remove_disallowed(logits, rows, allowed)
    reference.remove_disallowed(expected, rows, allowed)
    assert torch.equal(logits, expected)
    torch.testing.assert_close(ours.summarise(logits), reference.summarise(logits), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(ours.draw(logits[2:], draws[2:]), reference.draw(logits[2:], draws[2:]))
    assert (ours.draw(logits, draws)[1] > 0).all()
