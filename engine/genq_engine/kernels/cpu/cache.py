"""The KV cache's layout, and the kernel that applies rope and writes keys and values to the cache.

A page is one head of one block. It is stored as a right-hand matrix of `inner_loop.py`, whose panels are as wide as a
block is long. A page of keys is one panel, with a row for each dimension and a column for each token. A page of values
has a row for each token and a column for each dimension, and so may need several panels.

Blocks are stored in groups, of which the last may be smaller. Within a group, one head's pages are next to each other,
which is the order in which attention reads them. And a nearly empty cache touches only its first few huge pages.
"""

import numpy as np
from torch import Tensor

from genq_engine.kernels.batch import AttentionLayer, Batch, LayerCache, Norm
from genq_engine.kernels.cpu.compiler import inlined
from genq_engine.kernels.cpu.elementwise import rms_norm
from genq_engine.kernels.cpu.inner_loop import Layout
from genq_engine.kernels.cpu.launch import each_row, row_kernel
from genq_engine.kernels.cpu.simd import Pointer, pointer, read, scratch, write
from genq_engine.kernels.cpu.tensors import FLOAT32, INT64, LIKE, Like, empty, large_empty
from genq_engine.kernels.cpu.tiles import packed_index, padded_depth

_GROUP_BLOCKS = 32  # A power of two, so that finding a page needs no division.


def new_cache(layer: AttentionLayer, blocks: int, layout: Layout) -> LayerCache:
    block_size = layout.panel_width
    key_rows = -(-layer.head_dim // layout.packing) * layout.packing
    value_panels = -(-layer.head_dim // block_size)
    pages = blocks * layer.kv_heads
    return LayerCache(
        large_empty((pages, key_rows, block_size), layout.dtype),
        large_empty((pages, value_panels, block_size, block_size), layout.dtype),
    )


def rotate_and_store(
    qkv: Tensor,
    heads: int,
    layer: AttentionLayer,
    rope: Tensor | None,
    qk_norms: tuple[Norm, Norm] | None,
    cache: LayerCache,
    batch: Batch,
) -> Tensor:
    """Each row of `qkv` is `heads` queries, then the keys, then the values."""
    tokens, kv_heads, head_dim = len(qkv), layer.kv_heads, layer.head_dim
    pages, _, block_size = cache.keys.shape
    query = empty((tokens, heads, head_dim), qkv.dtype)
    norms = (0, 0, 0.0)
    if qk_norms:
        norms = qk_norms[0].weight.data_ptr(), qk_norms[1].weight.data_ptr(), qk_norms[0].epsilon
    _rotate_and_store(
        each_row, tokens,
        query.data_ptr(), qkv.data_ptr(), LIKE[qkv.dtype], heads, kv_heads, head_dim,
        cache.keys.data_ptr(), cache.values.data_ptr(), LIKE[cache.keys.dtype], pages // kv_heads, block_size,
        batch.slots.data_ptr(), batch.rope_positions.data_ptr(), 0 if rope is None else rope.data_ptr(), *norms,
    )  # fmt: skip
    return query


@inlined
def page_index(block: int, kv_head: int, kv_heads: int, cache_blocks: int) -> int:
    within_group = block & (_GROUP_BLOCKS - 1)
    group_start = block - within_group
    group_size = min(_GROUP_BLOCKS, cache_blocks - group_start)
    return group_start * kv_heads + kv_head * group_size + within_group


@inlined
def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


@row_kernel
def _rotate_and_store(
    token: int,
    query: int, qkv: int, like: Like, heads: int, kv_heads: int, head_dim: int,
    keys: int, values: int, cache_like: Like, cache_blocks: int, block_size: int,
    slots: int, rope_positions: int, rope: int, q_norm: int, k_norm: int, epsilon: float,
) -> None:  # fmt: skip
    block, offset = divmod(pointer(slots, INT64)[token], block_size)
    angles = pointer(rope, FLOAT32) + pointer(rope_positions, INT64)[token] * head_dim
    source = pointer(qkv, like) + token * (heads + 2 * kv_heads) * head_dim
    key_page_size = padded_depth(pointer(keys, cache_like), head_dim) * block_size
    width = round_up(head_dim, block_size)
    head = scratch(width)
    for i in range(head_dim, width):
        head[i] = np.float32(0)

    for index in range(heads + 2 * kv_heads):
        for i in range(head_dim):
            head[i] = read(source + (index * head_dim + i))
        if index >= heads + kv_heads:
            page = page_index(block, index - heads - kv_heads, kv_heads, cache_blocks)
            _store_value(pointer(values, cache_like) + page * width * block_size, offset, head, width, block_size)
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
            page = page_index(block, index - heads, kv_heads, cache_blocks)
            _store_key(pointer(keys, cache_like) + page * key_page_size, offset, head, head_dim, block_size)


@inlined
def _rotate(head: Pointer, angles: Pointer, half: int) -> None:
    for i in range(half):
        low, high, cos, sin = head[i], head[half + i], angles[i], angles[half + i]
        head[i] = low * cos - high * sin
        head[half + i] = high * cos + low * sin


@inlined
def _store_key(page: Pointer, offset: int, key: Pointer, head_dim: int, block_size: int) -> None:
    for i in range(head_dim):
        write(page + packed_index(page, i, offset, block_size), key[i])


@inlined
def _store_value(page: Pointer, offset: int, value: Pointer, width: int, block_size: int) -> None:
    for first in range(0, width, block_size):
        panel = page + first * block_size
        for column in range(block_size):
            write(panel + packed_index(panel, offset, column, block_size), value[first + column])
