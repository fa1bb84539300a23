"""Compares the kernels with the reference on this card, in this model's shapes, before any job depends on them."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from genq_engine.kernels.batch import AttentionLayer, Batch, Norm, Span
from genq_engine.kernels.reference import Kernels
from genq_protocol import ModelError

Check = Callable[[Kernels], list[Tensor]]  # Runs some kernels on fixed inputs, and returns their results.

# How many new tokens each of three sequences has in each step: first two prefills and one token, then decoding
# and a draft.
_STEPS = [(150, 1, 21), (1, 6, 1)]
_BLOCKS = 10  # For each sequence.
_SHORT_WINDOW, _LOW_CAP = 37, 2.0
_VOCABULARY = 9001


def is_close(got: Tensor, expected: Tensor) -> bool:
    """Compares row by row, so that a single wrong token is noticed. A NaN always fails."""
    if not got.is_floating_point():
        return torch.equal(got, expected)
    tolerance = max(4 * torch.finfo(got.dtype).eps, 2e-3)  # The reference's products may be in TensorFloat-32.
    got, expected = got.flatten(1).float(), expected.flatten(1).float()
    return bool(((got - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all())


@torch.inference_mode()
def check_kernels(kernels: Kernels, layers: list[AttentionLayer]) -> None:
    """Raise `ModelError` if a kernel is wrong. As a side effect, this compiles every kernel that a step needs."""
    reference = Kernels(kernels.device, kernels.dtype)
    for name, check in _checks(layers):
        if not all(map(is_close, check(kernels), check(reference))):
            raise ModelError(
                f"the GPU kernel for {name} gives wrong results on this card, in {kernels.dtype}. Please report it, "
                "with the card's name and the versions of torch and Triton."
            )


def _checks(layers: list[AttentionLayer]) -> Iterator[tuple[str, Check]]:
    distinct_layers = {layer._replace(sinks=None): layer for layer in layers}
    for layer in distinct_layers.values():
        # The real window or cap would have no effect on such small inputs. Smaller ones use the same compiled kernel.
        tight = layer._replace(window=min(layer.window, _SHORT_WINDOW), softcap=min(layer.softcap, _LOW_CAP))
        yield "attention", partial(_attention, tight)
    if layers[0].head_dim % 2 == 0:
        yield "rope", partial(_rope, layers[0])
    yield "norms and gates", partial(_elementwise, layers[0].heads * layers[0].head_dim)
    yield "sampling", _sampling


def _random(kernels: Kernels) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(kernels.device, kernels.dtype)


def _batches(kernels: Kernels) -> Iterator[Batch]:
    starts = [0] * 3
    tables = [list(range(index, 3 * _BLOCKS, 3))[::-1] for index in range(3)]
    for lengths in _STEPS:
        spans = [Span([0] * n, start, table, 1) for n, start, table in zip(lengths, starts, tables, strict=True)]
        yield Batch.pack(spans, kernels.block_size, kernels.device)
        starts = [span.start + len(span.token_ids) for span in spans]


def _attention(layer: AttentionLayer, kernels: Kernels) -> list[Tensor]:
    random = _random(kernels)
    cache = kernels.new_cache(layer, 3 * _BLOCKS)
    results = []
    for part in cache:
        part.fill_(torch.nan)
    for batch in _batches(kernels):
        key, value = random(2, len(batch.slots), layer.kv_heads, layer.head_dim)
        kernels.store(key, value, layer, cache, batch)
        # The queries are scaled to give scores of about 1, because a sharper softmax would magnify rounding errors.
        query = random(len(key), layer.heads, layer.head_dim) / (layer.scale * layer.head_dim**0.5)
        results.append(kernels.attend(query, layer, cache, batch))
    return results


def _rope(layer: AttentionLayer, kernels: Kernels) -> list[Tensor]:
    random = _random(kernels)
    cache = kernels.new_cache(layer, 3 * _BLOCKS)
    results = []
    *_, batch = _batches(kernels)
    rope = random(_BLOCKS * kernels.block_size, layer.head_dim).float()
    qkv = random(len(batch.slots), (layer.heads + 2 * layer.kv_heads) * layer.head_dim)
    qk_norms = Norm(random(layer.head_dim).float(), 1e-6), Norm(random(layer.head_dim).float(), 1e-6)
    for norms in (None, qk_norms):
        query = kernels.rotate_and_store(qkv, rope, norms, layer, cache, batch)
        results += [query, cache.keys[batch.slots], cache.values[batch.slots]]
    return results


def _elementwise(size: int, kernels: Kernels) -> list[Tensor]:
    random = _random(kernels)
    residual = random(3, size).float()
    norm = Norm(random(size).float(), 1e-6)
    return [kernels.add_norm(random(3, size), residual, norm), residual, kernels.gate(random(3, 2 * size))]


def _sampling(kernels: Kernels) -> list[Tensor]:
    """A few tokens hold nearly all the mass, so that no cut or draw falls within rounding of a boundary."""
    logits = _random(kernels)(3, _VOCABULARY)
    logits[:, 500::1000] = torch.tensor([20, 21, 20, 22, 20, 19, 21, 20, 18], dtype=logits.dtype, device=logits.device)
    fractions = torch.tensor([[0.1], [0.5], [0.9]], device=logits.device)
    nucleus = logits.to(torch.float32, copy=True)
    kernels.keep_nucleus(nucleus, fractions)
    ranked = [part for each in (logits, logits.float()) for k in (1, 40) for part in kernels.top_k(each, k)]
    return [*ranked, nucleus.isfinite(), *kernels.draw(logits.float(), fractions)]
