"""The CPU kernels against the plain torch reference, on sizes that fit no tile, in every CPU's layout."""

import random

import pytest
import torch

from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import AttentionLayer, Batch, Norm, Span
from genq_engine.kernels.cpu import CpuKernels
from genq_engine.kernels.cpu.elementwise import copy_rows
from genq_engine.kernels.cpu.targets import HOST, TARGETS

CPU = torch.device("cpu")
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
DTYPES = [F32, BF16, F16]
BLOCKS = 80


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=TARGETS.values(), ids=TARGETS)
def target(request):
    """This machine's own target runs its real instructions. The others run in their portable form."""
    return request.param if request.param == HOST.target else request.param.portable()


def rounds_inputs(target, dtype):
    return bool(target.bfloat16_dot) and dtype == BF16


def assert_close(got, expected, rounded=False):
    tolerance = 2e-5 if got.dtype == F32 and not rounded else 2e-2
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


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(101, 77), (256, 64), (3, 1)])
def test_linear_matches_float64(target, dtype, outputs, inputs):
    weight, bias = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs).to(dtype)
    linear = CpuKernels(dtype, target).linear(weight, bias)
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 97, 200):
        x = torch.randn(rows, inputs)
        seen = x.to(BF16) if rounds_inputs(target, dtype) else x
        assert_close(linear(x), (seen.double() @ weight.double().T + bias.double()).float())


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_linear_takes_any_layout_and_keeps_the_dtype(target, dtype):
    weight, x = torch.randn(20, 33).to(dtype).T, torch.randn(1, 20, 5).to(dtype).transpose(1, 2)
    assert_close(CpuKernels(dtype, target).linear(weight, None)(x), (x.float() @ weight.float().T).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_rows_product_does_not_depend_on_its_batch(target, dtype):
    linear = CpuKernels(dtype, target).linear(torch.randn(210, 301).to(dtype), torch.randn(210))
    x = torch.randn(23, 301)
    x[5] = torch.nan  # With an odd width, it shares a word with its neighbour.
    others = torch.arange(23) != 5
    for rows in (1, 2, 3, 7):
        assert torch.equal(linear(x)[others], torch.cat([linear(part) for part in x.split(rows)])[others])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_are_the_rows_of_the_weight(target, dtype, tied):
    kernels, weight, ids = CpuKernels(dtype, target), torch.randn(131, 35).to(dtype), torch.tensor([130, 0, 64, 17, 0])
    embedding = kernels.embedding(weight, kernels.linear(weight, None) if tied else None)
    assert torch.equal(embedding(ids), weight[ids].float())


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_values_are_rounded_as_torch_rounds_them(dtype):
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11])
    extremes = torch.tensor([0, 1e-7, 65519, 65520, 3.4e38, torch.inf, torch.nan])
    x = torch.cat([ties, extremes, -extremes, torch.randn(200)])[None]
    torch.testing.assert_close(copy_rows(x, x.shape[1], dtype), x.to(dtype), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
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
    "odd head": AttentionLayer(2, 1, 33, 0.2),
    "one huge group": AttentionLayer(71, 1, 8, 0.3),
    "window": AttentionLayer(4, 2, 24, 0.2, window=37),
    "window of one": AttentionLayer(4, 4, 24, 0.2, window=1),
    "softcap": AttentionLayer(4, 1, 80, 0.5, softcap=3.0),
    "sinks": AttentionLayer(4, 2, 16, 0.25, window=9, sinks=torch.tensor([-2.0, 0.0, 1.0, 6.0])),
}


@pytest.mark.parametrize(("weights", "activations"), [(F32, F32), (BF16, F32), (BF16, BF16), (F16, F32)])
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_attention_over_ragged_steps_with_nan_in_unused_slots(target, layer, weights, activations):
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

    assert_close(run(CpuKernels(weights, target)), run(Kernels(CPU, weights)), rounds_inputs(target, weights))


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("normed", [False, True])
def test_rope_with_the_cache_write(target, dtype, normed):
    layer, angles = AttentionLayer(4, 2, 22, 0.2), torch.randn(64, 11)
    rope = torch.cat([angles.cos(), angles.sin()], dim=1)
    norms = (Norm(torch.randn(22), 1e-6), Norm(torch.randn(22), 1e-6)) if normed else None
    qkv = torch.randn(45, 8 * 22).to(dtype)

    def run(kernels):
        cache, (batch,) = poisoned_cache(kernels, layer), batches(kernels, [(40, 5)])
        query = kernels.rotate_and_store(qkv, rope, norms, layer, cache, batch)
        return torch.stack([query, kernels.attend(query, layer, cache, batch)])

    assert_close(run(CpuKernels(dtype, target)), run(Kernels(CPU, dtype)))


def test_a_cache_takes_memory_in_proportion_to_its_blocks(target):
    """The engine measures one block, and from that works out how many it can afford."""
    kernels, layer = CpuKernels(BF16, target), AttentionLayer(4, 2, 8, 0.3)
    sizes = {blocks: sum(part.nbytes for part in kernels.new_cache(layer, blocks)) for blocks in (1, 5, 33)}
    assert sizes == {blocks: blocks * sizes[1] for blocks in sizes}


@pytest.mark.parametrize("layer", [*LAYERS.values(), AttentionLayer(2, 2, 8, 0.3, window=300)], ids=[*LAYERS, "wide"])
def test_jobs_that_share_a_prefix_attend_exactly_as_they_would_alone(target, layer):
    kernels = CpuKernels(BF16, target)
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


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_attention_does_not_depend_on_where_a_prompt_is_cut(target, layer, dtype):
    kernels = CpuKernels(dtype, target)
    query, key, value = (torch.randn(301, heads, layer.head_dim) for heads in (layer.heads, *2 * [layer.kv_heads]))

    def run(lengths):
        cache, outputs = poisoned_cache(kernels, layer), []
        for batch in batches(kernels, [(length,) for length in lengths]):
            kernels.store(key[batch.positions], value[batch.positions], layer, cache, batch)
            outputs.append(kernels.attend(query[batch.positions], layer, cache, batch))
        return torch.cat(outputs)

    assert torch.equal(run([301]), run([1, 1, 1, 2, 44, 1, 205, 1, 1, 3, 41]))
