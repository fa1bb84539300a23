"""Attention that reads the paged cache in place.

A program takes a tile: a few consecutive tokens of one span, and all the query heads that share a KV head. Narrow
tiles serve decoding and drafts, and wide ones serve prompts. In a small batch, several programs split a narrow tile's
context between them, and a second kernel merges what they found. Grids follow from shapes alone, as a graph needs.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from genq_engine.kernels.batch import AttentionLayer, Batch, LayerCache
from genq_engine.kernels.cuda.card import Card

_FEW_EXTRA_TOKENS = 128  # Beyond one for each span: all of a step's drafts, or a short prompt.
_MOST_SPLITS = 32
_PROGRAMS_PER_MULTIPROCESSOR = 4  # Splitting aims at so many.
_SMALLEST_DOT = 16
_ANY_LENGTH = 2**30
_LOG2_E = tl.constexpr(math.log2(math.e))
_FLOOR = tl.constexpr(-1e30)  # A best score to start from. With -inf, a row that has seen nothing would make NaN.


class Tile(NamedTuple):
    rows: int  # Tokens times the query heads of a group.
    keys: int  # Read at a time.
    stages: int
    warps: int


def is_narrow(batch: Batch) -> bool:
    """Whether narrow tiles serve all of it. They read a span's context once for every few tokens."""
    return len(batch.token_ids) - len(batch.block_tables) <= _FEW_EXTRA_TOKENS


def choose_tile(rows: int, layer: AttentionLayer, dtype: torch.dtype, card: Card) -> Tile:
    """At most `rows`, unless one group is larger, and shrunk until it fits in registers and shared memory."""
    row_bytes = _padded(layer.head_dim) * dtype.itemsize
    if dtype == torch.float32 or row_bytes > 256:
        rows = min(rows, 32 if dtype == torch.float32 else 64)
    rows, keys, stages = max(rows, _padded(layer.heads // layer.kv_heads)), 64 if row_bytes <= 256 else 32, 3
    if (rows + 2 * (stages - 1) * keys) * row_bytes > 0.8 * card.shared_memory:
        keys, stages = keys // 2, 2
    return Tile(rows, keys, stages, 8 if rows >= 128 or rows * row_bytes >= 2**15 else 4)


def attend(
    query: Tensor, layer: AttentionLayer, cache: LayerCache, batch: Batch, block_size: int, card: Card
) -> Tensor:
    tokens, group, out = len(query), layer.heads // layer.kv_heads, torch.empty_like(query)
    spans, table_width = batch.block_tables.shape
    wanted = _PROGRAMS_PER_MULTIPROCESSOR * card.multiprocessors // (tokens * layer.kv_heads)
    splits = min(max(wanted, 1), _MOST_SPLITS) if is_narrow(batch) else 1
    parts_shape = (tokens, layer.heads, splits) if splits > 1 else (1,)
    parts = query.new_empty((*parts_shape, layer.head_dim), dtype=torch.float32)
    log_masses = query.new_empty(parts_shape, dtype=torch.float32)

    def launch(tile: Tile, shortest: int, longest: int) -> None:
        _attend[(spans + triton.cdiv(tokens, tile.rows // group), layer.kv_heads, splits)](
            out, parts, log_masses, query, cache.keys, cache.values, parts if layer.sinks is None else layer.sinks,
            batch.positions, batch.slots, batch.token_spans, batch.span_starts, batch.block_tables,
            spans, table_width, shortest, longest, group, layer.window or _ANY_LENGTH,
            float(layer.scale), float(layer.softcap), bool(layer.softcap), layer.sinks is not None,
            layer.kv_heads, layer.head_dim, _padded(layer.head_dim), block_size, tile.rows, tile.keys,
            num_stages=tile.stages, num_warps=tile.warps,
        )  # fmt: skip

    narrow = choose_tile(_SMALLEST_DOT, layer, query.dtype, card)
    if is_narrow(batch):
        launch(narrow, 1, _ANY_LENGTH)
    else:
        launch(narrow, 1, narrow.rows // group)
        launch(choose_tile(128, layer, query.dtype, card), narrow.rows // group + 1, _ANY_LENGTH)
    if splits > 1:
        _merge[(tokens * layer.heads,)](
            out, parts, log_masses, splits, layer.head_dim, _padded(layer.head_dim), _MOST_SPLITS
        )
    return out


def _padded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), _SMALLEST_DOT)


# Triton would otherwise compile again for a number that is 1 or a multiple of 16, or an address that is not.
@triton.jit(
    do_not_specialize=["spans", "table_width", "shortest", "longest", "group", "window"],
    do_not_specialize_on_alignment=["sinks", "positions", "slots", "token_spans", "span_starts", "block_tables"],
)
def _attend(
    out: tl.tensor, parts: tl.tensor, log_masses: tl.tensor,
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, sinks: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, token_spans: tl.tensor, span_starts: tl.tensor, block_tables: tl.tensor,
    spans: tl.tensor, table_width: tl.tensor, shortest: tl.tensor, longest: tl.tensor,
    group: tl.tensor, window: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    HAS_SOFTCAP: tl.constexpr, HAS_SINKS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Serves the spans whose length is from `shortest` to `longest`. Scores are logarithms to base 2."""
    tile, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    # A tile begins at each span's first token and at each multiple of `most`, so finding one takes no search.
    most, opens_span = ROWS // group, tile < spans
    multiple = tl.maximum(tile - spans, 0) * most
    span = tl.where(opens_span, tile, tl.load(token_spans + multiple).to(tl.int32))
    span_start, span_end = tl.load(span_starts + span).to(tl.int32), tl.load(span_starts + span + 1).to(tl.int32)
    length = span_end - span_start
    if (length < shortest) | (length > longest) | ((tile >= spans) & (multiple == span_start)):
        return
    first = tl.where(opens_span, span_start, multiple)
    count = tl.minimum((first // most + 1) * most, span_end) - first
    position = tl.load(positions + first).to(tl.int32)

    # The cached tokens that any row sees, and this split's share of them.
    begin = tl.maximum(position + 1 - window, 0)
    end = tl.where(tl.load(slots + first) >= 0, position + count, begin)
    share = tl.cdiv(end - begin, splits * KEYS) * KEYS
    begin += split * share
    end = tl.minimum(begin + share, end)

    rows, dims = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
    row_tokens, row_heads = rows // group, kv_head * group + rows % group
    row_places = (first + row_tokens).to(tl.int64) * (KV_HEADS * group) + row_heads
    is_row, is_dim = row_tokens < count, dims < HEAD_DIM
    inside = is_row[:, None] & is_dim
    queries = tl.load(query + row_places[:, None] * HEAD_DIM + dims, inside, 0.0)

    best, mass = tl.full([ROWS], _FLOOR, tl.float32), tl.zeros([ROWS], tl.float32)
    if HAS_SINKS:
        best = tl.where(split == 0, tl.maximum(tl.load(sinks + row_heads) * _LOG2_E, _FLOOR), best)
        mass = tl.where(best > _FLOOR, 1.0, mass)
    total = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    table = block_tables + span.to(tl.int64) * table_width
    for start in range(begin, end, KEYS):
        seen = start + tl.arange(0, KEYS)
        is_written = seen < end  # Past it, a slot may hold anything, NaN included.
        seen_slots = tl.load(table + seen // BLOCK_SIZE, is_written, 0) * BLOCK_SIZE + seen % BLOCK_SIZE
        places, readable = (seen_slots * KV_HEADS + kv_head)[:, None] * HEAD_DIM + dims, is_written[:, None] & is_dim
        scores = tl.dot(queries, tl.trans(tl.load(keys + places, readable, 0.0)), input_precision="ieee")
        if HAS_SOFTCAP:
            scores = (2 / (1 + tl.exp(scores * (-2 * scale / softcap))) - 1) * (softcap * _LOG2_E)  # tanh
        else:
            scores *= scale * _LOG2_E
        distance = (position + row_tokens)[:, None] - seen[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        best, mass = new_best, mass * decay + tl.sum(weights, 1)
        seen_values = tl.load(values + places, readable, 0.0)
        total = tl.dot(weights.to(seen_values.dtype), seen_values, total * decay[:, None], input_precision="ieee")

    mass = tl.where(mass == 0, 1.0, mass)  # It saw nothing, so its total is 0 and its best is the floor.
    total /= mass[:, None]
    if splits == 1:
        tl.store(out + row_places[:, None] * HEAD_DIM + dims, total, inside)
    else:
        part_places = row_places * splits + split
        tl.store(parts + part_places[:, None] * HEAD_DIM + dims, total, inside)
        tl.store(log_masses + part_places, best + tl.log2(mass), is_row)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out: tl.tensor, parts: tl.tensor, log_masses: tl.tensor, splits: tl.tensor,
    HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, MOST_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    row, each, dims = tl.program_id(0).to(tl.int64), tl.arange(0, MOST_SPLITS), tl.arange(0, PADDED_DIM)
    places, is_split, is_dim = row * splits + each, each < splits, dims < HEAD_DIM
    logs = tl.load(log_masses + places, is_split, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    found = tl.load(parts + places[:, None] * HEAD_DIM + dims[None, :], is_split[:, None] & is_dim[None, :], 0.0)
    tl.store(out + row * HEAD_DIM + dims, tl.sum(found * weights[:, None], 0) / tl.sum(weights, 0), is_dim)
