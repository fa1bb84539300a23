"""The Triton kernels against the plain torch reference, on sizes that fit no tile."""

import random

import pytest
import torch

from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import AttentionLayer, Batch, Norm, Span, StepLimits
from genq_protocol import ModelError
from tests.gpu.backends import RealCard

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
LAYERS = {
    "grouped": AttentionLayer(6, 2, 64, 0.125),
    "odd sizes": AttentionLayer(1, 1, 11, 0.3),
    "large group": AttentionLayer(19, 1, 8, 0.3),
    "window": AttentionLayer(2, 1, 24, 0.2, window=37),
    "window of one": AttentionLayer(1, 1, 24, 0.2, window=1),
    "softcap": AttentionLayer(2, 1, 80, 0.5, softcap=3.0),
    "sinks": AttentionLayer(4, 2, 16, 0.25, window=66, sinks=torch.tensor([-2.0, 0.0, 1.0, 6.0])),
}
# Each sequence's new tokens in each step: wide and narrow tiles together, then narrow ones, then a split context.
STEPS = [(67, 1, 9), (1, 5, 2), (1, 0, 0)]


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=TOLERANCES[got.dtype], rtol=TOLERANCES[got.dtype])


def both(gpu, dtype):
    return gpu.kernels(dtype), Kernels(gpu.device, dtype)


def batches(kernels, steps, first_block=0):
    """Blocks are handed out in shuffled order."""
    needed = [-(-sum(lengths) // kernels.block_size) for lengths in zip(*steps, strict=True)]
    free = random.Random(0).sample(range(first_block, first_block + sum(needed)), sum(needed))
    tables, done = [[free.pop() for _ in range(count)] for count in needed], [0] * len(needed)
    for lengths in steps:
        spans = [Span([0] * n, start, table, 1) for n, start, table in zip(lengths, done, tables, strict=True) if n]
        yield Batch.pack(spans, kernels.block_size, kernels.device)
        done = [start + n for start, n in zip(done, lengths, strict=True)]


def poisoned_cache(kernels, layer, blocks=16, first_block=0):
    cache = kernels.new_cache(layer, first_block + blocks)
    for part in cache:
        part[first_block * kernels.block_size :] = torch.nan
    return cache


def attend_in_steps(kernels, layer, steps, blocks=16):
    torch.manual_seed(1)
    layer = layer._replace(sinks=None if layer.sinks is None else layer.sinks.to(kernels.device))
    cache, outputs = poisoned_cache(kernels, layer, blocks), []
    for batch in batches(kernels, steps):
        query, key, value = (
            torch.randn(heads, len(batch.slots), layer.head_dim).to(kernels.device, kernels.dtype).transpose(0, 1)
            for heads in (layer.heads, layer.kv_heads, layer.kv_heads)
        )
        kernels.store(key, value, layer, cache, batch)
        outputs.append(kernels.attend(query, layer, cache, batch))
    return torch.cat(outputs)


@pytest.mark.parametrize("name", LAYERS)
def test_attention_over_ragged_steps_with_nan_in_unused_slots(gpu, name, monkeypatch):
    monkeypatch.setattr("genq_engine.kernels.cuda.attention._FEW_EXTRA_TOKENS", 8)
    # Each layer takes one dtype, since the interpreter is slow and a card compiles for each.
    dtype = gpu.dtypes[list(LAYERS).index(name) % len(gpu.dtypes)]
    steps = [(11, 1, 3), (2, 1, 0)] if name == "large group" else STEPS
    assert_close(*(attend_in_steps(kernels, LAYERS[name], steps) for kernels in both(gpu, dtype)))


@pytest.mark.cuda
@pytest.mark.parametrize("layer", [AttentionLayer(32, 8, 128, 0.088), AttentionLayer(8, 4, 256, 0.06, 1024, 50.0)])
def test_attention_at_full_size(layer):
    steps = [(2048, 700, *[3] * 200), (2048, *[1] * 201), (1,) * 202, (1, *[0] * 201), (40, 1, *[0] * 200)]
    assert_close(*(attend_in_steps(kernels, layer, steps, 512) for kernels in both(RealCard(), torch.bfloat16)))


@pytest.mark.parametrize("normed", [False, True])
def test_rope_with_the_cache_write(gpu, normed):
    layer, angles, dtype = AttentionLayer(6, 3, 22, 0.2), torch.randn(64, 11, device=gpu.device), gpu.dtypes[-normed]
    rope, weights = torch.cat([angles.cos(), angles.sin()], dim=1), torch.randn(2, 22, device=gpu.device)
    norms = (Norm(weights[0].clone(), 1e-6), Norm(weights[1].clone(), 0.5)) if normed else None
    qkv = torch.randn(7, 12 * 22).to(gpu.device, dtype)

    def run(kernels):
        cache = poisoned_cache(kernels, layer)
        *_, batch = batches(kernels, [(30, 0), (5, 2)])
        batch = batch._replace(rope_positions=63 - batch.positions)  # Rope must not read the cache positions.
        query = kernels.rotate_and_store(qkv, rope, norms, layer, cache, batch)
        return torch.cat([part.flatten() for part in (query, *cache)]).nan_to_num(99)

    assert_close(*map(run, both(gpu, dtype)))


def test_slots_past_two_billion_elements(gpu):
    """On the host, the pages before them are never touched."""
    layer, first_block, dtype = AttentionLayer(2, 1, 64, 0.2), 2**31 // (16 * 64), torch.float16
    rope, steps = torch.randn(32, 64, device=gpu.device), [(18,), (1,)]
    qkv, key, value = (torch.randn(size).to(gpu.device, dtype) for size in [(1, 256), (18, 1, 64), (18, 1, 64)])

    def run(kernels, first_block):
        cache, (first, second) = poisoned_cache(kernels, layer, 2, first_block), batches(kernels, steps, first_block)
        kernels.store(key, value, layer, cache, first)
        return kernels.attend(kernels.rotate_and_store(qkv, rope, None, layer, cache, second), layer, cache, second)

    assert_close(run(gpu.kernels(dtype), first_block), run(Kernels(gpu.device, dtype), 0))


def test_a_nan_in_a_jobs_own_keys_reaches_its_result_alone(gpu):
    kernels, layer = gpu.kernels(torch.float32), AttentionLayer(1, 1, 16, 0.2)
    cache, (*_, batch) = kernels.new_cache(layer, 16), batches(kernels, [(100, 100), (1, 1)])
    for part in cache:
        part.normal_()
    cache.keys[batch.block_tables[1, 0] * kernels.block_size] = torch.nan
    out = kernels.attend(torch.randn(2, 1, 16, device=gpu.device), layer, cache, batch)
    assert out[0].isfinite().all() and out[1].isnan().all()


@pytest.mark.parametrize("rows", [0, 3])
def test_add_norm_and_gate(gpu, rows):
    for dtype in gpu.dtypes:
        (fast, reference), norm = both(gpu, dtype), Norm(torch.randn(2122, device=gpu.device), 1e-5)
        x, residual = torch.randn(rows, 2122).to(gpu.device, dtype), torch.randn(rows, 2122, device=gpu.device)
        ours, theirs = residual.clone(), residual.clone()
        assert_close(fast.add_norm(x, ours, norm), reference.add_norm(x, theirs, norm))
        assert_close(ours, theirs)
        assert_close(fast.gate(x), reference.gate(x))


def test_gate_at_extremes(gpu):
    x = torch.tensor([[-1e30, -200, -88, 0, 88, 200, 1e30, torch.nan] + [1.0] * 8], device=gpu.device)
    torch.testing.assert_close(*(kernels.gate(x) for kernels in both(gpu, torch.float32)), equal_nan=True)


@pytest.mark.parametrize("k", [1, 2, 40, 46, 500])
def test_top_k_ranks_nan_first_and_the_lower_id_on_a_tie(gpu, k):
    for dtype in gpu.dtypes:
        logits = torch.randn(5, 3010).round(decimals=1).to(dtype)[:, :3003]
        logits[1, [700, 3]], logits[2, 5:], logits[3], logits[4] = torch.nan, -torch.inf, torch.arange(3003), 0
        logits[4, ::2] = -0.0
        ranked, ids = logits.float().sort(dim=1, descending=True, stable=True)
        best, best_ids = gpu.kernels(dtype).top_k(logits.to(gpu.device), k)
        torch.testing.assert_close(best.cpu(), ranked[:, :k], equal_nan=True, atol=0, rtol=0)
        assert torch.equal(best_ids.cpu(), ids[:, :k])


@pytest.mark.parametrize("size", [1, 40, 9000])
def test_draws_match_the_reference_and_never_take_a_removed_token(gpu, size):
    (fast, reference), draws = both(gpu, torch.float32), torch.rand(12, 3).to(gpu.device)[:, 1:2]
    logits = 5 * torch.randn(12, size).to(gpu.device)
    logits[:, 1::2] = -torch.inf
    draws[:2, 0] = torch.tensor([0, 1 - 2**-24])
    logits[2, 0], logits[3], logits[4, 0] = torch.nan, -torch.inf, torch.inf
    places, probabilities = fast.draw(logits, draws)
    torch.testing.assert_close((places[5:], probabilities[5:]), reference.draw(logits[5:], draws[5:]))
    assert (probabilities[:2] > 0).all() and probabilities[2:5].isnan().all()
    assert ((places >= 0) & (places < size)).all()


@pytest.mark.parametrize("size", [1, 40, 5000])
def test_the_nucleus_is_that_of_a_sort(gpu, size):
    top_p = torch.tensor([0, 0.3, 0.9, 1, 0.5, 0.77, 0.6, 0.9, 0.5])[:, None]
    logits = 4 * torch.randn(9, size)
    logits[4], logits[5], logits[6, 1::2] = logits[4].round() - 40, 3e38, -torch.inf
    logits[7, 0], logits[8] = torch.nan, -torch.inf
    top_p[5] += 0.3 / size  # Off the boundary between two of its equal tokens.
    got, expected = logits.to(gpu.device, copy=True), logits.clone()
    gpu.kernels(torch.float32).keep_nucleus(got, top_p.to(gpu.device))
    Kernels(logits.device, torch.float32).keep_nucleus(expected, top_p)
    torch.testing.assert_close(got.cpu(), expected, equal_nan=True, atol=0, rtol=0)


def test_the_start_up_check_passes_and_names_a_kernel_that_is_wrong(gpu, monkeypatch):
    kernels, layers = gpu.kernels(gpu.dtypes[-1]), [AttentionLayer(2, 1, 16, 0.25, window=4096)]
    monkeypatch.setattr(kernels, "store", Kernels(gpu.device, kernels.dtype).store)  # It is the slowest to interpret.
    kernels.prepare(layers, StepLimits(64, 0))
    attend = kernels.attend
    monkeypatch.setattr(kernels, "attend", lambda query, layer, *rest: attend(query, layer._replace(window=0), *rest))
    with pytest.raises(ModelError, match="kernel for attention gives wrong results"):
        kernels.prepare(layers, StepLimits(64, 0))
