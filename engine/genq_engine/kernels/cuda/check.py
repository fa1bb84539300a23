"""Compares the kernels with the reference on this card, in this model's shapes, before any job depends on them."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from genq_engine.kernels.batch import AttentionLayer, Batch, Norm, Span
from genq_engine.kernels.reference import Kernels
from genq_protocol import ModelError

Quarantine = Callable[[Kernels], list[Tensor]]

# Each sequence's new tokens in each step: prompts beside a lone token, then decoding beside a draft.
_STEPS = [(150, 1, 21), (1, 6, 1)]
_BLOCKS = 10  # For each sequence.
_SHORT_WINDOW, _LOW_CAP = 37, 2.0
_VOCABULARY = 9001


def is_close(got: Tensor, expected: Tensor) -> bool:
    """Row by row, so that one wrong token shows. NaN is close to nothing."""
    if not got.is_floating_point():
        return torch.equal(got, expected)
    tolerance = max(4 * torch.finfo(got.dtype).eps, 2e-3)  # The reference's products may be in TensorFloat-32.
    got, expected = got.flatten(1).float(), expected.flatten(1).float()
    return bool(((got - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all())


@torch.inference_mode()
def check_kernels(kernels: Kernels, layers: list[AttentionLayer]) -> None:
    """Raises `ModelError`. It also compiles whatever a step of these layers needs."""
    reference = Kernels(kernels.device, kernels.dtype)
    for name, trial in _trials(layers):
        if not all(map(is_close, trial(kernels), trial(reference))):
            raise ModelError(
                f"the GPU kernel for {name} gives wrong results on this card, in {kernels.dtype}. Please report it, "
                "with the card's name and the versions of torch and Triton."
            )


def _trials(layers: list[AttentionLayer]) -> Iterator[tuple[str, Quarantine]]:
    for layer in {layer._replace(sinks=None): layer for layer in layers}.values():
        # A real window or cap would change nothing in so small a trial. The compiled kernel is the same.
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
    random, cache, results = _random(kernels), kernels.new_cache(layer, 3 * _BLOCKS), []
    for part in cache:
        part.fill_(torch.nan)
    for batch in _batches(kernels):
        key, value = random(2, len(batch.slots), layer.kv_heads, layer.head_dim)
        kernels.store(key, value, layer, cache, batch)
        # Scores of about 1, whatever the scale: a sharper softmax would magnify rounding.
        query = random(len(key), layer.heads, layer.head_dim) / (layer.scale * layer.head_dim**0.5)
        results.append(kernels.attend(query, layer, cache, batch))
    return results


def _rope(layer: AttentionLayer, kernels: Kernels) -> list[Tensor]:
    random, cache, results = _random(kernels), kernels.new_cache(layer, 3 * _BLOCKS), []
    batch, rope = list(_batches(kernels))[-1], random(_BLOCKS * kernels.block_size, layer.head_dim).float()
    qkv = random(len(batch.slots), (layer.heads + 2 * layer.kv_heads) * layer.head_dim)
    for norms in (None, (Norm(random(layer.head_dim).float(), 1e-6), Norm(random(layer.head_dim).float(), 1e-6))):
        query = kernels.rotate_and_store(qkv, rope, norms, layer, cache, batch)
        results += [query, cache.keys[batch.slots], cache.values[batch.slots]]
    return results


def _elementwise(size: int, kernels: Kernels) -> list[Tensor]:
    random = _random(kernels)
    residual, norm = random(3, size).float(), Norm(random(size).float(), 1e-6)
    return [kernels.add_norm(random(3, size), residual, norm), residual, kernels.gate(random(3, 2 * size))]


def _sampling(kernels: Kernels) -> list[Tensor]:
    """A few tokens hold nearly all the mass, so that no cut or draw falls within rounding of a boundary."""
    logits = _random(kernels)(3, _VOCABULARY)
    logits[:, 500::1000] = torch.tensor([20, 21, 20, 22, 20, 19, 21, 20, 18], dtype=logits.dtype, device=logits.device)
    fractions, nucleus = torch.tensor([[0.1], [0.5], [0.9]], device=logits.device), logits.to(torch.float32, copy=True)
    kernels.keep_nucleus(nucleus, fractions)
    ranked = [part for each in (logits, logits.float()) for k in (1, 40) for part in kernels.top_k(each, k)]
    return [*ranked, nucleus.isfinite(), *kernels.draw(logits.float(), fractions)]
