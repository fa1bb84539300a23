"""Paged attention for prefill and decode alike, reading the cache in place.

A task is a few neighbouring tokens, with all their query heads that share one KV head. Each pair of a token and a query
head is a row. The task reads the context in stretches of 256 tokens, and keeps a running softmax for each row. Rows
that find a stretch in the same blocks read it together: the rows of one span, and those of jobs that share a prefix.
"""

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.batch import AttentionLayer, Batch, LayerCache
from genq_engine.kernels.cpu.cache import padded
from genq_engine.kernels.cpu.compiler import inlined, routine
from genq_engine.kernels.cpu.launch import kernel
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
from genq_engine.kernels.cpu.tensors import FLOAT32, INT64, LIKE, Like, empty
from genq_engine.kernels.cpu.tiles import TILE_ROWS, for_each_height, load_tile, multiply, store_tile, zero_tile

_TASK_ROWS = 8 * TILE_ROWS
_TASKS_PER_THREAD = 8
_STRETCH = 256
_NO_WINDOW = 2**31
_ZERO, _ONE, _MASKED = np.float32(0), np.float32(1), np.float32(-np.inf)
_LOWEST = np.finfo(np.float32).min


def attend(query: Tensor, layer: AttentionLayer, cache: LayerCache, batch: Batch) -> Tensor:
    tokens = query.shape[0]
    enough_tasks = _TASKS_PER_THREAD * torch.get_num_threads()
    max_task_tokens = _TASK_ROWS * layer.kv_heads // layer.heads
    task_tokens = max(1, min(max_task_tokens, tokens * layer.kv_heads // enough_tasks))
    out = empty(query.shape, query.dtype)
    _attend(
        -(-tokens // task_tokens) * layer.kv_heads, 1, task_tokens,
        out.data_ptr(), query.data_ptr(), LIKE[query.dtype], tokens, layer.heads, layer.kv_heads, layer.head_dim,
        cache.keys.data_ptr(), cache.values.data_ptr(), LIKE[cache.keys.dtype], cache.keys.shape[1],
        batch.positions.data_ptr(), batch.token_spans.data_ptr(),
        batch.block_tables.data_ptr(), batch.block_tables.shape[1],
        float(layer.scale), layer.window or _NO_WINDOW, float(layer.softcap),
        0 if layer.sinks is None else layer.sinks.data_ptr(),
    )  # fmt: skip
    return out


@kernel
def _attend(
    task: int, task_tokens: int,
    out: int, query: int, like: Like, tokens: int, heads: int, kv_heads: int, head_dim: int,
    keys: int, values: int, cache_like: Like, blocks: int,
    positions: int, token_spans: int,
    block_tables: int, table_width: int,
    scale: float, window: int, softcap: float, sinks: int,
) -> None:  # fmt: skip
    tasks_per_head = -(-tokens // task_tokens)
    kv_head, task_of_head = divmod(task, tasks_per_head)
    token = task_of_head * task_tokens  # The first token of this task.
    group = heads // kv_heads
    rows = min(task_tokens, tokens - token) * group
    position_of = pointer(positions, INT64) + token
    span_of = pointer(token_spans, INT64) + token
    width = padded(head_dim)
    head_keys = pointer(keys, cache_like) + kv_head * blocks * head_dim * LANES
    head_values = pointer(values, cache_like) + kv_head * blocks * width * LANES

    queries = scratch(rows * head_dim)
    # Each row's running softmax: its best score, the sum of its weights, and the weighted sum of its values.
    best, mass, sums = scratch(rows), scratch(rows), scratch(rows * width)
    scores = scratch(TILE_ROWS * _STRETCH)
    for row in range(rows):
        head = kv_head * group + row % group
        source = pointer(query, like) + ((token + row // group) * heads + head) * head_dim
        for i in range(head_dim):
            queries[row * head_dim + i] = read(source + i) * np.float32(scale)
        for i in range(width):
            sums[row * width + i] = _ZERO
        best[row], mass[row] = (pointer(sinks, FLOAT32)[head], _ONE) if sinks else (_LOWEST, _ZERO)

    tables = pointer(block_tables, INT64)
    earliest, latest = _min_and_max(position_of, 0, rows // group)
    first_stretch = max(0, earliest + 1 - window) // _STRETCH * _STRETCH
    for stretch in range(first_stretch, latest + 1, _STRETCH):
        end = 0
        while end < rows:
            # The next tile is the rows from `top` to `end`, which all find this stretch in the same blocks.
            top = end
            end += 1
            while end < min(top + TILE_ROWS, rows) and _share_blocks(
                top // group, end // group, stretch, position_of, span_of, tables, table_width
            ):
                end += 1
            low, high = _min_and_max(position_of, top // group, (end - 1) // group + 1)
            start = max(stretch, (low + 1 - window) // LANES * LANES)
            count = min(stretch + _STRETCH, high + 1) - start
            if count <= 0:
                continue
            pages = tables + (span_of[top // group] * table_width + start // LANES)
            _score(end - top, scores, queries + top * head_dim, head_keys, pages, count, head_dim)
            for row in range(top, end):
                visible = position_of[row // group] + 1 - start
                row_scores = scores + (row - top) * _STRETCH
                _cap_and_mask(row_scores, count, visible - window, visible, np.float32(softcap))
                _softmax(row_scores, count, best + row, mass + row, sums + row * width, width)
            _add_values(end - top, sums + top * width, scores, head_values, pages, count, width)

    for row in range(rows):
        head = kv_head * group + row % group
        target = pointer(out, like) + ((token + row // group) * heads + head) * head_dim
        for i in range(head_dim):
            write(target + i, sums[row * width + i] / mass[row])


@inlined
def _min_and_max(values: Pointer, first: int, end: int) -> tuple[int, int]:
    low = high = values[first]
    for i in range(first + 1, end):
        low, high = min(low, values[i]), max(high, values[i])
    return low, high


@inlined
def _share_blocks(
    one: int, other: int, stretch: int, position_of: Pointer, span_of: Pointer, tables: Pointer, table_width: int
) -> bool:
    """Whether two tokens find a stretch in the same blocks, because they share a span or a cached prefix."""
    if span_of[one] == span_of[other]:
        return True
    if min(position_of[one], position_of[other]) < stretch + _STRETCH - 1:
        return False
    for column in range(stretch // LANES, (stretch + _STRETCH) // LANES):
        if tables[span_of[one] * table_width + column] != tables[span_of[other] * table_width + column]:
            return False
    return True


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
    """Masked scores are overwritten and not added to, because the score of an unwritten slot may be NaN."""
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
