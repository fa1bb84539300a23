"""Paged attention for prefill and decode alike, reading the cache in place.

A task is a few neighbouring tokens of one span, with all their queries that share one KV head. It walks the
context a stretch at a time and keeps a running softmax, so a stretch is read once for all of its rows.
"""

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.batch import AttentionLayer, Batch, LayerCache
from genq_engine.kernels.cpu.cache import padded
from genq_engine.kernels.cpu.compiler import kernel, routine
from genq_engine.kernels.cpu.simd import (
    LANES,
    Pointer,
    exp,
    lane_max,
    lane_sum,
    larger,
    load,
    pointer,
    read,
    scratch,
    splat,
    store,
    write,
)
from genq_engine.kernels.cpu.tensors import FLOAT32, INT64, LIKE, Like
from genq_engine.kernels.cpu.tiles import TILE_ROWS, for_each_height, load_tile, multiply, store_tile, zero_tile

_TASK_ROWS = 8 * TILE_ROWS
_STRETCH = 256
_ZERO, _ONE, _MASKED = np.float32(0), np.float32(1), np.float32(-np.inf)
_LOWEST = np.finfo(np.float32).min


def attend(query: Tensor, layer: AttentionLayer, cache: LayerCache, batch: Batch) -> Tensor:
    tokens = query.shape[0]
    out = torch.empty_like(query)
    _attend(
        tokens * layer.kv_heads, 1,
        out.data_ptr(), query.data_ptr(), LIKE[query.dtype], tokens, layer.heads, layer.kv_heads, layer.head_dim,
        cache.keys.data_ptr(), cache.values.data_ptr(), LIKE[cache.keys.dtype], cache.keys.shape[1],
        batch.positions.data_ptr(), batch.token_spans.data_ptr(), batch.span_starts.data_ptr(),
        batch.block_tables.data_ptr(), batch.block_tables.shape[1],
        layer.scale, layer.window, layer.softcap, 0 if layer.sinks is None else layer.sinks.data_ptr(),
    )  # fmt: skip
    return out


@kernel
def _attend(
    task: int,
    out: int, query: int, like: Like, tokens: int, heads: int, kv_heads: int, head_dim: int,
    keys: int, values: int, cache_like: Like, blocks: int,
    positions: int, token_spans: int, span_starts: int,
    block_tables: int, table_width: int,
    scale: float, window: int, softcap: float, sinks: int,
) -> None:  # fmt: skip
    kv_head, token = divmod(task, tokens)
    group = heads // kv_heads
    task_tokens = max(1, _TASK_ROWS // group)
    span = pointer(token_spans, INT64)[token]
    if (token - pointer(span_starts, INT64)[span]) % task_tokens:
        return  # An earlier token's task covers this one.
    rows = min(task_tokens, pointer(span_starts, INT64)[span + 1] - token) * group
    position = pointer(positions, INT64)[token]
    window = window or position + task_tokens
    table = pointer(block_tables, INT64) + span * table_width
    width = padded(head_dim)
    head_keys = pointer(keys, cache_like) + kv_head * blocks * head_dim * LANES
    head_values = pointer(values, cache_like) + kv_head * blocks * width * LANES

    # Each row's running softmax: its best score, the mass relative to that, and the weighted values.
    queries, best, mass, sums = scratch(rows * head_dim), scratch(rows), scratch(rows), scratch(rows * width)
    scores = scratch(TILE_ROWS * _STRETCH)
    for row in range(rows):
        head = kv_head * group + row % group
        source = pointer(query, like) + ((token + row // group) * heads + head) * head_dim
        for i in range(head_dim):
            queries[row * head_dim + i] = read(source + i) * np.float32(scale)
        for i in range(width):
            sums[row * width + i] = _ZERO
        best[row], mass[row] = (pointer(sinks, FLOAT32)[head], _ONE) if sinks else (_LOWEST, _ZERO)

    oldest = max(0, position + 1 - window)
    for stretch in range(oldest // _STRETCH * _STRETCH, position + rows // group, _STRETCH):
        for top in range(0, rows, TILE_ROWS):
            height = min(TILE_ROWS, rows - top)
            start = max(stretch, (position + top // group + 1 - window) // LANES * LANES)
            count = min(stretch + _STRETCH, position + (top + height - 1) // group + 1) - start
            if count <= 0:
                continue
            pages = table + start // LANES
            _score(height, scores, queries + top * head_dim, head_keys, pages, count, head_dim)
            for row in range(top, top + height):
                visible = position + row // group + 1 - start
                row_scores = scores + (row - top) * _STRETCH
                _cap_and_mask(row_scores, count, visible - window, visible, np.float32(softcap))
                _softmax(row_scores, count, best + row, mass + row, sums + row * width, width)
            _add_values(height, sums + top * width, scores, head_values, pages, count, width)

    for row in range(rows):
        head = kv_head * group + row % group
        target = pointer(out, like) + ((token + row // group) * heads + head) * head_dim
        for i in range(head_dim):
            write(target + i, sums[row * width + i] / mass[row])


@for_each_height
def _score(
    rows: int, scores: Pointer, queries: Pointer, keys: Pointer, pages: Pointer, count: int, head_dim: int
) -> None:
    last = (count - 1) // LANES
    for index in range(last + 1):
        page = keys + pages[index] * head_dim * LANES
        upcoming = keys + pages[min(index + 1, last)] * head_dim * LANES
        tile = multiply(rows, 1, zero_tile(), queries, head_dim, page, head_dim, upcoming)
        store_tile(rows, scores + index * LANES, _STRETCH, tile)


@routine
def _cap_and_mask(scores: Pointer, count: int, first: int, end: int, softcap: np.float32) -> None:
    """Overwrites the masked scores, because those of unwritten slots may be NaN."""
    if softcap:
        for i in range(padded(count)):
            scores[i] = softcap - (softcap + softcap) / (exp((scores[i] + scores[i]) / softcap) + _ONE)
    for i in range(min(first, count)):
        scores[i] = _MASKED
    for i in range(max(end, 0), padded(count)):
        scores[i] = _MASKED


@routine
def _softmax(scores: Pointer, count: int, best: Pointer, mass: Pointer, sums: Pointer, width: int) -> None:
    """Turn scores into weights, and rescale what the row has summed so far to match."""
    highest = splat(best[0])
    for i in range(0, count, LANES):
        highest = larger(load(scores + i), highest)
    new_best = lane_max(highest)
    if new_best > best[0]:
        shrink = exp(best[0] - new_best)
        best[0] = new_best
        mass[0] *= shrink
        for i in range(width):
            sums[i] *= shrink
    total = splat(_ZERO)
    for i in range(0, count, LANES):
        weights = exp(load(scores + i) + splat(-new_best))
        store(scores + i, weights)
        total = total + weights
    mass[0] += lane_sum(total)


@for_each_height
def _add_values(
    rows: int, sums: Pointer, weights: Pointer, values: Pointer, pages: Pointer, count: int, width: int
) -> None:
    last = (count - 1) // LANES
    for first in range(0, width, LANES):
        tile = load_tile(rows, sums + first, width)
        for index in range(last + 1):
            panel = values + (pages[index] * width + first) * LANES
            depth = min(LANES, count - index * LANES)
            tile = multiply(rows, 1, tile, weights + index * LANES, _STRETCH, panel, depth, panel + LANES * LANES)
        store_tile(rows, sums + first, width, tile)
