"""The kernels that write the KV cache, which is [slots, kv_heads, head_dim] as in the reference."""

import triton
import triton.language as tl
from torch import Tensor

from genq_engine.kernels.batch import AttentionLayer, Batch, LayerCache, Norm

_RUN = 1024


def rotate_and_store(
    qkv: Tensor,
    rope: Tensor,
    qk_norms: tuple[Norm, Norm] | None,
    layer: AttentionLayer,
    cache: LayerCache,
    batch: Batch,
) -> Tensor:
    query = qkv.new_empty(len(qkv), layer.heads, layer.head_dim)
    q_norm, k_norm = qk_norms or (Norm(rope, 0.0),) * 2  # Without norms, these arguments are never read.
    _rotate_and_store[(len(qkv), 2)](
        query, cache.keys, cache.values, qkv, batch.slots, batch.rope_positions, rope,
        q_norm.weight, k_norm.weight, q_norm.epsilon, k_norm.epsilon, qk_norms is not None,
        layer.heads, layer.kv_heads, layer.head_dim // 2, _RUN,
        *map(triton.next_power_of_2, (layer.heads, layer.kv_heads, layer.head_dim // 2)),
    )  # fmt: skip
    return query


def store(key_value: Tensor, layer: AttentionLayer, cache: LayerCache, batch: Batch) -> None:
    """Each row is a token's keys, then its values."""
    _store[(len(key_value),)](cache.keys, cache.values, key_value, batch.slots, layer.kv_heads * layer.head_dim, _RUN)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _store(
    keys: tl.tensor, values: tl.tensor, key_value: tl.tensor, slots: tl.tensor, SIZE: tl.constexpr, RUN: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    source = key_value + 2 * token * SIZE
    if slot >= 0:  # Padding has `NO_SLOT`.
        _copy(keys + slot * SIZE, source, SIZE, RUN)
        _copy(values + slot * SIZE, source + SIZE, SIZE, RUN)


@triton.jit(do_not_specialize_on_alignment=["slots", "rope_positions"])
def _rotate_and_store(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, qkv: tl.tensor,
    slots: tl.tensor, rope_positions: tl.tensor, rope: tl.tensor,
    q_norm: tl.tensor, k_norm: tl.tensor, q_epsilon: tl.tensor, k_epsilon: tl.tensor, NORMED: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, RUN: tl.constexpr,
    PADDED_HEADS: tl.constexpr, PADDED_KV_HEADS: tl.constexpr, PADDED_HALF: tl.constexpr,
) -> None:  # fmt: skip
    """A token has one program for its queries, and one for its keys and values."""
    token = tl.program_id(0).to(tl.int64)
    q_size: tl.constexpr = HEADS * 2 * HALF
    kv_size: tl.constexpr = KV_HEADS * 2 * HALF
    source = qkv + token * (q_size + 2 * kv_size)
    slot = tl.load(slots + token)
    angles = rope + tl.load(rope_positions + token) * (2 * HALF)
    if tl.program_id(1) == 0:
        _rotate(
            query + token * q_size, source, angles, q_norm, q_epsilon, NORMED, HEADS, HALF, PADDED_HEADS, PADDED_HALF
        )
    elif slot >= 0:
        _rotate(
            keys + slot * kv_size, source + q_size, angles, k_norm, k_epsilon,
            NORMED, KV_HEADS, HALF, PADDED_KV_HEADS, PADDED_HALF,
        )  # fmt: skip
        _copy(values + slot * kv_size, source + q_size + kv_size, kv_size, RUN)


@triton.jit
def _rotate(
    out: tl.tensor, source: tl.tensor, angles: tl.tensor, norm: tl.tensor, epsilon: tl.tensor, NORMED: tl.constexpr,
    HEADS: tl.constexpr, HALF: tl.constexpr, PADDED_HEADS: tl.constexpr, PADDED_HALF: tl.constexpr,
) -> None:  # fmt: skip
    heads, dims = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    offsets = heads * (2 * HALF) + dims
    in_half = dims < HALF
    mask = (heads < HEADS) & in_half
    low = tl.load(source + offsets, mask, 0.0).to(tl.float32)
    high = tl.load(source + HALF + offsets, mask, 0.0).to(tl.float32)
    if NORMED:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low = low * scale * tl.load(norm + dims, in_half, 0.0)
        high = high * scale * tl.load(norm + HALF + dims, in_half, 0.0)
    cos, sin = tl.load(angles + dims, in_half, 0.0), tl.load(angles + HALF + dims, in_half, 0.0)
    tl.store(out + offsets, low * cos - high * sin, mask)
    tl.store(out + HALF + offsets, high * cos + low * sin, mask)


@triton.jit
def _copy(out: tl.tensor, source: tl.tensor, SIZE: tl.constexpr, RUN: tl.constexpr) -> None:
    for first in tl.static_range(0, SIZE, RUN):
        offsets = first + tl.arange(0, RUN)
        tl.store(out + offsets, tl.load(source + offsets, offsets < SIZE), offsets < SIZE)
