"""The KV cache's layout, and the kernel that applies rope and writes keys and values to the cache.

A block holds LANES tokens, laid out as the right-hand matrix of `tiles.multiply`. Keys are [kv_heads, blocks, head_dim,
LANES], so one vector has an element for each token of a block. Values are [kv_heads, blocks, panels, LANES, LANES],
where a panel is LANES dimensions of each of the block's tokens. A page is one head of one block.
"""

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.batch import AttentionLayer, Batch, LayerCache, Norm
from genq_engine.kernels.cpu.compiler import inlined
from genq_engine.kernels.cpu.elementwise import rms_norm
from genq_engine.kernels.cpu.launch import kernel
from genq_engine.kernels.cpu.simd import LANES, Pointer, lane_offset, pointer, read, scratch, write
from genq_engine.kernels.cpu.tensors import FLOAT32, INT64, LIKE, ROW_GRAIN, Like, empty, large_empty


def new_cache(layer: AttentionLayer, blocks: int, dtype: torch.dtype) -> LayerCache:
    return LayerCache(
        large_empty((layer.kv_heads, blocks, layer.head_dim, LANES), dtype),
        large_empty((layer.kv_heads, blocks, -(-layer.head_dim // LANES), LANES, LANES), dtype),
    )


def rotate_and_store(
    qkv: Tensor,
    heads: int,
    rope: Tensor | None,
    qk_norms: tuple[Norm, Norm] | None,
    cache: LayerCache,
    batch: Batch,
) -> Tensor:
    """Each row of `qkv` is `heads` queries, then the keys, then the values."""
    tokens = qkv.shape[0]
    kv_heads, blocks, head_dim, _ = cache.keys.shape
    query = empty((tokens, heads, head_dim), qkv.dtype)
    norms = (0, 0, 0.0)
    if qk_norms:
        norms = qk_norms[0].weight.data_ptr(), qk_norms[1].weight.data_ptr(), qk_norms[0].epsilon
    _rotate_and_store(
        tokens, ROW_GRAIN,
        query.data_ptr(), qkv.data_ptr(), LIKE[qkv.dtype], heads, kv_heads, head_dim,
        cache.keys.data_ptr(), cache.values.data_ptr(), LIKE[cache.keys.dtype], blocks,
        batch.slots.data_ptr(), batch.rope_positions.data_ptr(), 0 if rope is None else rope.data_ptr(), *norms,
    )  # fmt: skip
    return query


@inlined
def padded(head_dim: int) -> int:
    return (head_dim + LANES - 1) // LANES * LANES


@kernel
def _rotate_and_store(
    token: int,
    query: int, qkv: int, like: Like, heads: int, kv_heads: int, head_dim: int,
    keys: int, values: int, cache_like: Like, blocks: int,
    slots: int, rope_positions: int, rope: int, q_norm: int, k_norm: int, epsilon: float,
) -> None:  # fmt: skip
    block, offset = divmod(pointer(slots, INT64)[token], LANES)
    angles = pointer(rope, FLOAT32) + pointer(rope_positions, INT64)[token] * head_dim
    source = pointer(qkv, like) + token * (heads + 2 * kv_heads) * head_dim
    head = scratch(padded(head_dim))
    for i in range(head_dim, padded(head_dim)):
        head[i] = np.float32(0)

    for index in range(heads + 2 * kv_heads):
        for i in range(head_dim):
            head[i] = read(source + (index * head_dim + i))
        if index >= heads + kv_heads:
            page = (index - heads - kv_heads) * blocks + block
            _store_value(pointer(values, cache_like) + page * padded(head_dim) * LANES, offset, head, head_dim)
            continue
        if q_norm:
            rms_norm(head, head, pointer(q_norm if index < heads else k_norm, FLOAT32), epsilon, head_dim)
        if rope:
            _rotate(head, angles, head_dim // 2)
        if index < heads:
            target = pointer(query, like) + (token * heads + index) * head_dim
            for i in range(head_dim):
                write(target + i, head[i])
        else:
            page = (index - heads) * blocks + block
            _store_key(pointer(keys, cache_like) + page * head_dim * LANES, offset, head, head_dim)


@inlined
def _rotate(head: Pointer, angles: Pointer, half: int) -> None:
    for i in range(half):
        low, high, cos, sin = head[i], head[half + i], angles[i], angles[half + i]
        head[i] = low * cos - high * sin
        head[half + i] = high * cos + low * sin


@inlined
def _store_key(page: Pointer, offset: int, key: Pointer, head_dim: int) -> None:
    for i in range(head_dim):
        write(page + (i * LANES + lane_offset(page, offset)), key[i])


@inlined
def _store_value(page: Pointer, offset: int, value: Pointer, head_dim: int) -> None:
    for first in range(0, head_dim, LANES):
        for lane in range(LANES):
            write(page + ((first + offset) * LANES + lane_offset(page, lane)), value[first + lane])
