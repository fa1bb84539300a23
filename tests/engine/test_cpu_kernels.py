"""The CPU kernels against the plain torch reference, on sizes that fit no tile."""

import random

import pytest
import torch

from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import AttentionLayer, Batch, Norm, Span
from genq_engine.kernels.cpu import CpuKernels, onednn
from genq_engine.kernels.cpu.linear import PackedLinear

CPU = torch.device("cpu")
F32, BF16 = torch.float32, torch.bfloat16
BLOCKS = 80


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_close(got, expected):
    tolerance = 2e-5 if got.dtype == F32 else 2e-2
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)


def poisoned_cache(kernels, layer):
    cache = kernels.new_cache(layer, BLOCKS)
    for part in cache:
        part.fill_(torch.nan)
    return cache


def batches(kernels, steps):
    """`steps` gives each sequence's new tokens in each step. Blocks are handed out in shuffled order."""
    free = random.Random(0).sample(range(BLOCKS), BLOCKS)
    totals = [sum(lengths) for lengths in zip(*steps, strict=True)]
    tables = [[free.pop() for _ in range(-(-total // kernels.block_size))] for total in totals]
    done = [0] * len(totals)
    for lengths in steps:
        spans = [Span([0] * n, start, table, 1) for n, start, table in zip(lengths, done, tables, strict=True)]
        yield Batch.pack(spans, kernels.block_size, CPU)
        done = [start + n for start, n in zip(done, lengths, strict=True)]


@pytest.mark.parametrize("weights", [F32, BF16])
@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 6, 7, 97, 200])
def test_linear_matches_float64(weights, rows):
    weight, bias, x = torch.randn(101, 77).to(weights), torch.randn(101).to(weights), torch.randn(rows, 77)
    expected = x.double() @ weight.double().T + bias.double()
    assert_close(PackedLinear(weight, bias)(x), expected.float())


def test_linear_takes_any_layout_and_keeps_the_dtype():
    weight, x = torch.randn(20, 33).to(BF16).T, torch.randn(1, 20, 5).to(BF16).transpose(1, 2)
    assert_close(PackedLinear(weight, None)(x), (x.float() @ weight.float().T).to(BF16))


def test_a_rows_product_does_not_depend_on_its_batch():
    linear, x = PackedLinear(torch.randn(210, 300).to(BF16), torch.randn(210)), torch.randn(23, 300)
    for rows in (1, 2, 3, 7):
        assert torch.equal(linear(x), torch.cat([linear(part) for part in x.split(rows)]))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
@pytest.mark.parametrize("shape", [(0, 64), (1, 64), (1, 70, 64)])
def test_onednn_linear_matches_torch(shape):
    dtype = BF16 if onednn.has_bfloat16_instructions() else F32
    weight, bias, x = (torch.randn(size).to(dtype) for size in [(50, 64), 50, shape])
    assert_close(onednn.OneDnnLinear(weight, bias)(x), torch.nn.functional.linear(x, weight, bias))


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("rows", [0, 1, 50])
def test_add_norm_and_gate(dtype, rows):
    fast, reference = CpuKernels(dtype), Kernels(CPU, dtype)
    x, residual, norm = torch.randn(rows, 74).to(dtype), torch.randn(rows, 74), Norm(torch.randn(74), 1e-5)
    ours, theirs = residual.clone(), residual.clone()
    assert_close(fast.add_norm(x, ours, norm), reference.add_norm(x, theirs, norm))
    assert_close(ours, theirs)
    assert_close(fast.gate(x), reference.gate(x))


def test_gate_at_extremes():
    x = torch.tensor([[-1e30, -200, -88, 0, 88, 200, 1e30, torch.nan] + [1.0] * 8])
    expected = Kernels(CPU, F32).gate(x)
    torch.testing.assert_close(CpuKernels(F32).gate(x), expected, equal_nan=True)


LAYERS = {
    "grouped": AttentionLayer(9, 3, 64, 0.125),
    "odd sizes": AttentionLayer(2, 2, 10, 0.3),
    "one huge group": AttentionLayer(71, 1, 8, 0.3),
    "window": AttentionLayer(4, 2, 24, 0.2, window=37),
    "window of one": AttentionLayer(4, 4, 24, 0.2, window=1),
    "softcap": AttentionLayer(4, 1, 80, 0.5, softcap=3.0),
    "sinks": AttentionLayer(4, 2, 16, 0.25, window=9, sinks=torch.tensor([-2.0, 0.0, 1.0, 6.0])),
}


@pytest.mark.parametrize(("weights", "activations"), [(F32, F32), (BF16, F32), (BF16, BF16)])
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_attention_over_ragged_steps_with_nan_in_unused_slots(layer, weights, activations):
    steps = [(300, 1, 17), (1, 1, 64), (250, 40, 1), (1, 1, 1)]

    def run(kernels):
        torch.manual_seed(1)
        cache, outputs = poisoned_cache(kernels, layer), []
        for batch in batches(kernels, steps):
            query, key, value = (
                torch.randn(heads, len(batch.slots), layer.head_dim).to(activations).transpose(0, 1)
                for heads in (layer.heads, layer.kv_heads, layer.kv_heads)
            )
            kernels.store(key, value, layer, cache, batch)
            outputs.append(kernels.attend(query, layer, cache, batch))
        return torch.cat(outputs)

    assert_close(run(CpuKernels(weights)), run(Kernels(CPU, weights)))


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("normed", [False, True])
def test_rope_with_the_cache_write(dtype, normed):
    layer, angles = AttentionLayer(4, 2, 22, 0.2), torch.randn(64, 11)
    rope = torch.cat([angles.cos(), angles.sin()], dim=1)
    norms = (Norm(torch.randn(22), 1e-6), Norm(torch.randn(22), 1e-6)) if normed else None
    qkv = torch.randn(45, 8 * 22).to(dtype)

    def run(kernels):
        cache, (batch,) = poisoned_cache(kernels, layer), batches(kernels, [(40, 5)])
        query = kernels.rotate_and_store(qkv, rope, norms, layer, cache, batch)
        return torch.stack([query, kernels.attend(query, layer, cache, batch)])

    assert_close(run(CpuKernels(dtype)), run(Kernels(CPU, dtype)))


@pytest.mark.parametrize("layer", [*LAYERS.values(), AttentionLayer(2, 2, 8, 0.3, window=300)], ids=[*LAYERS, "wide"])
def test_jobs_that_share_a_prefix_attend_exactly_as_they_would_alone(layer):
    kernels = CpuKernels(BF16)
    size, cache = kernels.block_size, kernels.new_cache(layer, 700)
    prefix, own = list(range(600 // size)), iter(range(100, 700))
    rng, spans = random.Random(0), []
    for _ in range(60):
        shared = prefix[: rng.choice([0, 250, 256, 512, 600, 600, 600]) // size]
        start = len(shared) * size + rng.choice([0, 1, 20])
        spans.append(Span([0] * rng.choice([1, 1, 1, 3]), start, [*shared, next(own), next(own)], 1))
    for part in cache:
        part.fill_(torch.nan)
    for span in spans:
        whole = Batch.pack([Span([0] * (span.start + len(span.token_ids)), 0, span.blocks, 1)], size, CPU)
        kernels.store(*torch.randn(2, len(whole.slots), layer.kv_heads, layer.head_dim), layer, cache, whole)
    queries = [torch.randn(len(span.token_ids), layer.heads, layer.head_dim) for span in spans]
    alone = [kernels.attend(q, layer, cache, Batch.pack([s], size, CPU)) for q, s in zip(queries, spans, strict=True)]
    assert torch.equal(kernels.attend(torch.cat(queries), layer, cache, Batch.pack(spans, size, CPU)), torch.cat(alone))
