"""Paged attention for prefill and decode alike, reading the cache in place.

A task is a few neighbouring tokens, with all their query heads that share one KV head. Each pair of a token and a query
head is a row. The task reads the context in stretches of 256 tokens, and keeps a running softmax for each row. Rows
that find a stretch in the same blocks read it together: the rows of one span, and those of jobs that share a prefix.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from genq_engine.kernels.batch import AttentionLayer, Batch, LayerCache
from genq_engine.kernels.cpu.cache import page_index, round_up
from genq_engine.kernels.cpu.compiler import inlined, routine
from genq_engine.kernels.cpu.inner_loop import Layout
from genq_engine.kernels.cpu.launch import row_kernel
from genq_engine.kernels.cpu.simd import (
    LANES,
    Pointer,
    address_of,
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
from genq_engine.kernels.cpu.tiles import TILE_ROWS, compiled_tiles, most_panels, multiply, padded_depth

_TASK_ROWS = 8 * TILE_ROWS
_TASKS_PER_THREAD = 8
_STRETCH = 256
_ALIGNMENT = 32  # A window's first score is rounded down to this, which is a multiple of every block size and of LANES.
_NO_WINDOW = 2**31
_ZERO, _ONE, _MASKED = np.float32(0), np.float32(1), np.float32(-np.inf)
_LOWEST = np.finfo(np.float32).min


@dataclass(frozen=True)
class _Split:
    heads: int
    kv_heads: int

    def __call__(self, tokens: int) -> tuple[int, ...]:
        enough_tasks = _TASKS_PER_THREAD * torch.get_num_threads()
        max_task_tokens = _TASK_ROWS * self.kv_heads // self.heads
        task_tokens = max(1, min(max_task_tokens, tokens * self.kv_heads // enough_tasks))
        return -(-tokens // task_tokens) * self.kv_heads, 1, tokens, task_tokens


def attend(query: Tensor, layer: AttentionLayer, cache: LayerCache, layout: Layout, batch: Batch) -> Tensor:
    out = empty(query.shape, query.dtype)
    cache_blocks = len(cache.keys) // layer.kv_heads
    _attend(
        _Split(layer.heads, layer.kv_heads), len(query),
        out.data_ptr(), query.data_ptr(), LIKE[query.dtype], layer.heads, layer.kv_heads, layer.head_dim,
        compiled_tiles(layout, scattered=True).address, LIKE[layout.left_dtype],
        cache.keys.data_ptr(), cache.values.data_ptr(), LIKE[layout.dtype], cache_blocks, layout.panel_width,
        batch.positions.data_ptr(), batch.token_spans.data_ptr(),
        batch.block_tables.data_ptr(), batch.block_tables.shape[1],
        float(layer.scale), layer.window or _NO_WINDOW, float(layer.softcap),
        0 if layer.sinks is None else layer.sinks.data_ptr(),
    )  # fmt: skip
    return out


@row_kernel
def _attend(
    task: int, tokens: int, task_tokens: int,
    out: int, query: int, like: Like, heads: int, kv_heads: int, head_dim: int,
    tiles: int, left_like: Like,
    keys: int, values: int, cache_like: Like, cache_blocks: int, block_size: int,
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
    width = round_up(head_dim, block_size)
    key_pages, value_pages = pointer(keys, cache_like), pointer(values, cache_like)
    pages = pointer(address_of(scratch(2 * _STRETCH // block_size)), INT64)  # Those of one stretch.

    # The left-hand matrices of the two products have the type that the inner loop takes.
    queries = pointer(address_of(scratch(rows * head_dim)), left_like)
    weights = pointer(address_of(scratch(TILE_ROWS * _STRETCH)), left_like)
    # Each row's running softmax: its best score, the sum of its weights, and the weighted sum of its values.
    best, mass, sums = scratch(rows), scratch(rows), scratch(rows * width)
    scores, zeros = scratch(TILE_ROWS * _STRETCH), scratch(block_size)
    for i in range(block_size):
        zeros[i] = _ZERO
    for row in range(rows):
        head = kv_head * group + row % group
        source = pointer(query, like) + ((token + row // group) * heads + head) * head_dim
        for i in range(head_dim):
            write(queries + (row * head_dim + i), read(source + i) * np.float32(scale))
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
                top // group, end // group, stretch, position_of, span_of, tables, table_width, block_size
            ):
                end += 1
            low, high = _min_and_max(position_of, top // group, (end - 1) // group + 1)
            start = max(stretch, (low + 1 - window) // _ALIGNMENT * _ALIGNMENT)
            count = min(stretch + _STRETCH, high + 1) - start
            if count <= 0:
                continue
            blocks = tables + (span_of[top // group] * table_width + start // block_size)
            for i in range(-(-count // block_size)):
                pages[i] = page_index(blocks[i], kv_head, kv_heads, cache_blocks)
            tile_queries = queries + top * head_dim
            _score(tiles, end - top, scores, zeros, tile_queries, key_pages, pages, count, head_dim, block_size)
            for row in range(top, end):
                visible = position_of[row // group] + 1 - start
                row_scores = scores + (row - top) * _STRETCH
                _cap_and_mask(row_scores, count, visible - window, visible, np.float32(softcap))
                row_weights = weights + (row - top) * _STRETCH
                _softmax(row_weights, row_scores, count, best + row, mass + row, sums + row * width, width)
            _add_values(tiles, end - top, sums + top * width, weights, value_pages, pages, count, width, block_size)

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
    one: int, other: int, stretch: int,
    position_of: Pointer, span_of: Pointer, tables: Pointer, table_width: int, block_size: int,
) -> bool:  # fmt: skip
    """Whether two tokens find a stretch in the same blocks, because they share a span or a cached prefix."""
    if span_of[one] == span_of[other]:
        return True
    if min(position_of[one], position_of[other]) < stretch + _STRETCH - 1:
        return False
    for column in range(stretch // block_size, (stretch + _STRETCH) // block_size):
        if tables[span_of[one] * table_width + column] != tables[span_of[other] * table_width + column]:
            return False
    return True


@inlined
def _score(
    tiles: int, rows: int, scores: Pointer, zeros: Pointer, queries: Pointer,
    keys: Pointer, pages: Pointer, count: int, head_dim: int, block_size: int,
) -> None:  # fmt: skip
    page_size = padded_depth(keys, head_dim) * block_size
    last = (count - 1) // block_size
    for index in range(last + 1):
        page = keys + pages[index] * page_size
        upcoming = keys + pages[min(index + 1, last)] * page_size
        out = scores + index * block_size
        multiply(tiles, rows, 1, out, _STRETCH, zeros, 0, queries, head_dim, page, 0, head_dim, upcoming)


@routine
def _cap_and_mask(scores: Pointer, count: int, first: int, end: int, softcap: np.float32) -> None:
    """Masked scores are overwritten and not added to, because the score of an unwritten slot may be NaN."""
    if softcap:
        for i in range(round_up(count, LANES)):
            scores[i] = softcap - (softcap + softcap) / (exp((scores[i] + scores[i]) / softcap) + _ONE)
    for i in range(min(first, count)):
        scores[i] = _MASKED
    for i in range(max(end, 0), round_up(count, LANES)):
        scores[i] = _MASKED


@routine
def _softmax(
    weights: Pointer, scores: Pointer, count: int, best: Pointer, mass: Pointer, sums: Pointer, width: int
) -> None:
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
        vector = exp(load(scores + i) + splat(-new_best))
        store(weights + i, vector)
        total = total + vector
    mass[0] += lane_sum(total)


@inlined
def _add_values(
    tiles: int, rows: int, sums: Pointer, weights: Pointer,
    values: Pointer, pages: Pointer, count: int, width: int, block_size: int,
) -> None:  # fmt: skip
    panel_size = block_size * block_size
    page_panels = width // block_size
    tile_panels = most_panels(tiles, rows)
    last = (count - 1) // block_size
    for index in range(last + 1):
        page = values + pages[index] * page_panels * panel_size
        upcoming = values + pages[min(index + 1, last)] * page_panels * panel_size
        depth = min(block_size, count - index * block_size)
        for panel in range(0, page_panels, tile_panels):
            out = sums + panel * block_size
            multiply(
                tiles, rows, min(tile_panels, page_panels - panel),
                out, width, out, width, weights + index * block_size, _STRETCH,
                page + panel * panel_size, panel_size, depth, upcoming + panel * panel_size,
            )  # fmt: skip
